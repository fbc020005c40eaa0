"""Which input shapes a plan over symbols admits, and what its sizes then are."""

import ctypes
import functools
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

from ..backends.cpu_acc.jit import host_instruction_set
from ..backends.cpu_acc.jit.compiler import address_of
from ..backends.cpu_acc.kernels.sizes import evaluate
from ..backends.resizable import Registers
from ..graph import Shape, TensorInfo
from ..graph.sizes import Symbols, Tape, is_symbolic
from ..graph.sizes.symbols import LARGEST, SMALLEST
from ..graph.sizes.tape import INSTRUCTION_WORDS

InputShapes = tuple[Shape | None, ...]
"""A shape for each input, in the graph's order; None for an input that is not a tensor."""

_MAX_NAME = 180


class PlanSizes:
    """The symbols of one plan, and the tape that checks new shapes and works out its sizes.

    The inputs' sizes, laid end to end, are the tape's first registers. `shapes` has a symbol for
    each free size above 1. Sizes that have one name in the model, and are equal in the example,
    share a symbol.
    """

    def __init__(self, inputs: Sequence[TensorInfo], example: InputShapes) -> None:
        self.ranks = _ranks(example)
        axes = [
            (axis_name(info.name, axis), info.shape[axis] if info.shape else None, size)
            for info, shape in zip(inputs, example, strict=True)
            for axis, size in enumerate(shape or ())
        ]
        first: dict[str, int] = {}
        names: list[str] = []
        self.symbols = Symbols([size for *_, size in axes], names)
        self._sizes: list[Any] = []
        for index, (place, declared, size) in enumerate(axes):
            name = declared[:_MAX_NAME] if isinstance(declared, str) and declared else place
            twin = first.setdefault(name, index)
            names.append(name if twin == index else place)
            if isinstance(declared, int) or not SMALLEST <= size <= LARGEST:
                self._sizes.append(size)
            else:
                is_shared = axes[twin][2] == size
                self._sizes.append(self.symbols.symbol(twin if is_shared else index))
        self.tape = Tape(self.symbols)

    @property
    def shapes(self) -> InputShapes:
        sizes = iter(self._sizes)
        return tuple(
            None if n is None else tuple([next(sizes) for _ in range(n)]) for n in self.ranks
        )

    @property
    def pattern(self) -> tuple[bool, ...]:
        """Which of the sizes are symbolic."""
        return tuple(is_symbolic([size]) for size in self._sizes)

    def simplify(self) -> bool:
        """Drop the symbols that the guards so far determine, and start afresh. False if none is."""
        solved = self.symbols.solve(self._sizes)
        if solved is not None:
            self._sizes = solved
            self.symbols.guards.clear()
        return solved is not None

    def seal(self) -> None:
        """Compile the guards. Planning is over."""
        self.tape.seal(self._sizes)

    def new_registers(self) -> Registers:
        return self.tape.registers[:]

    def admits(self, shapes: InputShapes, registers: Registers) -> bool:
        """Whether the plan holds for these shapes. If so, the registers then have their sizes."""
        if _ranks(shapes) != self.ranks:
            return False
        registers[: len(self._sizes)] = array("q", chain.from_iterable(filter(None, shapes)))
        _, instructions, count = self.native_call()
        return not _evaluator()(instructions, count, registers.buffer_info()[0])

    def native_call(self) -> tuple[int, int, int]:
        """The routine that runs the tape, and the two arguments that come before the registers."""
        address, words = self.tape.instructions.buffer_info()
        return _evaluator_address(), address, words // INSTRUCTION_WORDS


def axis_name(tensor: str, axis: int) -> str:
    """The name of a symbol that the model does not name."""
    return f"{tensor[-_MAX_NAME:]}[{axis}]"


def _ranks(shapes: InputShapes) -> list[int | None]:
    return [None if shape is None else len(shape) for shape in shapes]


@functools.cache
def _evaluator_address() -> int:
    return address_of(evaluate, host_instruction_set(), {})


@functools.cache
def _evaluator() -> Any:
    """The routine as a function that keeps the GIL, which it would be slow to get back."""
    return ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 4)(_evaluator_address())
