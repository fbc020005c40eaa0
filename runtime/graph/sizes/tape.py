"""A plan's sizes and guards as instructions, which native code runs for each new shape."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from .size import Size
from .symbols import LARGEST, SMALLEST, Op, Symbols
from .terms import Monomial

INSTRUCTION_WORDS = 5
"""The `Op`, the register that it writes, and the three that it reads."""


class Tape:
    """Compiles sizes to instructions over registers. The first registers are the symbols."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.instructions = array("q")
        self.registers = array("q", [-1] * len(symbols.names))
        """What the registers hold before the first run: the constants, and otherwise -1."""
        self._found: dict[Any, int] = {}
        self._products: dict[Monomial, int] = {(i,): i for i in range(len(symbols.names))}

    def register(self, size: Any) -> int:
        """The register that will hold a size."""
        if (found := self._found.get(size)) is None:
            if type(size) is Size:
                found = self.register(0 if size.terms[0][0] else size.terms[0][1])
                for monomial, factor in size.terms:
                    if monomial:
                        operands = self._product(monomial), self.register(factor), found
                        found = self._emit(Op.MULTIPLY_ADD, *operands)
            else:
                found = len(self.registers)
                self.registers.append(size)
            self._found[size] = found
        return found

    def block(self, sizes: Iterable[Any]) -> slice:
        """Consecutive registers of their own that will hold these sizes."""
        sources = [(size, self.register(size)) for size in sizes]
        one, zero, start = self.register(1), self.register(0), len(self.registers)
        for size, source in sources:
            if type(size) is Size:
                self._emit(Op.MULTIPLY_ADD, source, one, zero)
            else:
                self.registers.append(size)
        return slice(start, len(self.registers))

    def seal(self, sizes: Sequence[Any]) -> None:
        """Add the guards. `sizes` say what each symbol must equal: itself, if it is free."""
        symbols, zero = self.symbols, self.register(0)
        for index, size in enumerate(sizes):
            if type(size) is Size and size.terms == (((index,), 1),):
                self._emit(Op.NOT_NEGATIVE, self.register(size - SMALLEST), zero, zero)
                self._emit(Op.NOT_NEGATIVE, self.register(LARGEST - size), zero, zero)
            else:
                self._emit(Op.EQUAL, index, self.register(size), zero)
        for op, size in symbols.guards:
            self._emit(op, self.register(size), zero, zero)
        symbols.sealed = True

    def _product(self, monomial: Monomial) -> int:
        if (found := self._products.get(monomial)) is None:
            if len(monomial) > 1:
                op = Op.MULTIPLY_ADD
                operands = self._product(monomial[:-1]), self._product(monomial[-1:])
            else:
                op, left, right, *_ = self.symbols.atoms[monomial[0]]
                operands = self.register(left), self.register(right)
            found = self._products[monomial] = self._emit(op, *operands, self.register(0))
        return found

    def _emit(self, op: Op, *operands: int) -> int:
        self.instructions.extend((op, len(self.registers), *operands))
        self.registers.append(-1)
        return len(self.registers) - 1
