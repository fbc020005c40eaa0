"""The symbols of one plan: makes its sizes, simplifies them, and collects its guards."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from .size import NumberNeeded, Size, terms_of
from .terms import Terms, collected, exact_quotient

SMALLEST, LARGEST = 2, 1 << 40
"""The range of a symbol. Sizes 0 and 1 broadcast and vanish, so they get plans of their own."""


class Op(IntEnum):
    """What an atom is, what a guard asks, and so what an instruction of a `Tape` does."""

    SYMBOL, MULTIPLY_ADD, DIVIDE, MINIMUM, MAXIMUM, NOT_NEGATIVE, EQUAL, UNEQUAL = range(8)


class Atom(NamedTuple):
    """A variable of the polynomials: a symbol, or a function of two sizes that is no polynomial."""

    op: Op
    left: Any
    right: Any
    example: int
    low: int
    high: int


class Symbols:
    """Makes the sizes of one plan, and collects its guards.

    There is a symbol for each of `examples`, which are the sizes that the plan is being made from.
    """

    def __init__(self, examples: Sequence[int], names: Sequence[str]) -> None:
        self.names = names
        self.atoms = [Atom(Op.SYMBOL, None, None, n, SMALLEST, LARGEST) for n in examples]
        self.guards: dict[tuple[Op, Size], None] = {}
        self.sealed = False
        """Whether the guards have been compiled, so that no more can be added."""
        self._sizes: dict[Terms, Size] = {}
        self._functions: dict[tuple[Op, Any, Any], Any] = {}

    def symbol(self, index: int) -> Any:
        """The size that is one atom alone."""
        return self.size((((index,), 1),))

    def size(self, terms: Terms) -> Any:
        """The size with these terms."""
        if not terms or not terms[-1][0]:
            return terms[0][1] if terms else 0
        if (found := self._sizes.get(terms)) is None:
            example = low = high = 0
            for monomial, factor in terms:
                value = least = most = factor
                for index in monomial:
                    atom = self.atoms[index]
                    ends = least * atom.low, least * atom.high, most * atom.low, most * atom.high
                    value, least, most = value * atom.example, min(ends), max(ends)
                example, low, high = example + value, low + least, high + most
            found = self._sizes[terms] = Size(self, terms, example, low, high)
        return found

    def is_not_negative(self, size: Size) -> bool:
        """Whether the size is 0 or more in the example. A guard holds the plan to that answer."""
        self._guard(Op.NOT_NEGATIVE, size if size.example >= 0 else -1 - size)
        return size.example >= 0

    def is_zero(self, size: Size) -> bool:
        """Whether the size is 0 in the example. A guard holds the plan to that answer."""
        self._guard(Op.UNEQUAL if size.example else Op.EQUAL, size)
        return not size.example

    def _guard(self, op: Op, size: Size) -> None:
        if self.sealed and (op, size) not in self.guards:
            raise NumberNeeded(f"the size {size} is compared after its plan was made")
        self.guards[op, size] = None

    def quotient(self, dividend: Any, divisor: Any) -> Any:
        """The quotient, rounded down."""
        if not divisor:
            raise ZeroDivisionError("a size is divided by 0")
        if divisor < 0:
            return -dividend // -divisor
        if type(divisor) is int:
            return self._over_constant(dividend, divisor)
        if type(dividend) is int and not dividend:
            return 0
        if (exact := exact_quotient(terms_of(dividend), divisor.terms)) is not None:
            return self.size(exact)
        value, low, high = _bounds(dividend)
        bounds = value // divisor.example, min(low, 0), max(high, 0)
        return self._function(Op.DIVIDE, dividend, divisor, *bounds)

    def _over_constant(self, dividend: Size, divisor: int) -> Any:
        """Divide the terms that allow it, and make an atom of the rest, in lowest terms."""
        whole = self.size(tuple((x, n // divisor) for x, n in dividend.terms if not n % divisor))
        rest = tuple(term for term in dividend.terms if term[0] and term[1] % divisor)
        constant = dict(dividend.terms).get((), 0)
        constant *= bool(constant % divisor)
        if not rest:
            return whole + constant // divisor
        if rest[-1][1] < 0:
            return whole - (divisor - 1 - constant - self.size(rest)) // divisor
        common = math.gcd(divisor, *(factor for _, factor in rest))
        carried, constant = divmod(constant // common, divisor := divisor // common)
        left = self.size(tuple((x, n // common) for x, n in rest)) + constant
        bounds = (n // divisor for n in _bounds(left))
        return whole + carried + self._function(Op.DIVIDE, left, divisor, *bounds)

    def extreme(self, op: Op, left: Any, right: Any) -> Any:
        """The minimum or the maximum, without a guard."""
        _, low, high = _bounds(left - right)
        if low >= 0 or high <= 0:
            return left if (low >= 0) == (op is Op.MAXIMUM) else right
        bounds = map(max if op is Op.MAXIMUM else min, _bounds(left), _bounds(right))
        return self._function(op, left, right, *bounds)

    def _function(self, op: Op, left: Any, right: Any, *bounds: int) -> Any:
        if (key := (op, left, right)) not in self._functions:
            self.atoms.append(Atom(op, left, right, *bounds))
            self._functions[key] = self.symbol(len(self.atoms) - 1)
        return self._functions[key]

    def solve(self, sizes: Sequence[Any]) -> list[Any] | None:
        """Rewrite sizes in fewer symbols, by the guards that are equations; None if none helps.

        Only then is a mask's length known to be the cache's plus the input's, in every expression.
        """
        solved: dict[int, Any] = {}

        def rewritten(size: Any) -> Any:
            return sum(
                math.prod(
                    [rewritten(solved[i]) if i in solved else self.symbol(i) for i in monomial],
                    start=factor,
                )
                for monomial, factor in terms_of(size)
            )

        for op, size in self.guards:
            terms = terms_of(rewritten(size)) if op is Op.EQUAL else ()
            used = [index for monomial, _ in terms for index in monomial]
            if not used or max(used) >= len(self.names):
                continue
            lone = [(x, n) for x, n in terms if len(x) == 1 == used.count(x[0])]
            lone = [(x, n) for x, n in lone if not any(m % n for _, m in terms)]
            if lone:  # the largest, so that it becomes a sum and not a difference
                variable, scale = max(lone, key=lambda x: (self.atoms[x[0][0]].example, x[0]))
                others = ((x, -n // scale) for x, n in terms if x != variable)
                solved[variable[0]] = self.size(collected(others))
        return list(map(rewritten, sizes)) if solved else None

    def spell(self, size: Any) -> str:
        """A size as a formula, for messages."""
        products = (
            "*".join([str(factor)] * (factor != 1 or not x) + [self._spell_atom(i) for i in x])
            for x, factor in reversed(terms_of(size))
        )
        return " + ".join(products).replace("+ -", "- ")

    def _spell_atom(self, index: int) -> str:
        op, left, right, *_ = self.atoms[index]
        return self.names[index] if op is Op.SYMBOL else f"{op.name.lower()}({left}, {right})"


def _bounds(size: Any) -> tuple[int, int, int]:
    """The example, the least value and the greatest."""
    return (size.example, size.low, size.high) if type(size) is Size else (size, size, size)
