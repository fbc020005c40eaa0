"""What lowerings write to: a segment's tensors as views, and its steps as kernel calls."""

import math
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...graph import Layer, Shape, Tensors, operands
from ..interface import Segment
from ..strides import merged_axes
from .jit import FLOAT32, Float, InstructionSet, Kernel
from .view import Buffer, Order, View
from .weights import Weights, aligned, aligned_zeros

CYCLES_A_CHUNK = 6_000
"""Less work than this is done sooner than another core could hear of it."""
CHUNKS_A_THREAD = 4
MOST_ROWS = 1 << 26
"""Of one product. Each takes 8 bytes in a table."""
_DEEPEST_CONCAT = 8
"""One within so many others gets memory of its own, which bounds the recursion."""


@dataclass(frozen=True, slots=True)
class Tuning:
    """The backend's choices that shape a program."""

    isa: InstructionSet
    threads: int
    winograd: bool
    slice_batches: bool


class Step(NamedTuple):
    """One call of a kernel."""

    kernel: int
    arguments: int
    """Where its arguments start among the program's words."""
    tasks: int
    chunks: int
    """Into how many pieces the tasks are cut for the pool."""


class Place(NamedTuple):
    """Where a tensor lies in the result of a Concat."""

    whole: str
    axis: int
    span: range


class Scope(NamedTuple):
    """What the names of tensors stand for."""

    tensors: Tensors
    views: dict[str, View]
    places: dict[str, Place]


def places_in_concats(layers: Sequence[Layer], tensors: Tensors) -> dict[str, Place]:
    """For each tensor that goes into a Concat, its first such place."""
    places: dict[str, Place] = {}
    for concat in (layer for layer in layers if layer.op == "Concat"):
        whole, end = concat.outputs[0], 0
        axis = operands.axis_of(concat.attributes["axis"], len(tensors[whole].dims))
        for name in concat.inputs:
            start, end = end, end + tensors[name].dims[axis]
            places.setdefault(name, Place(whole, axis, range(start, end)))
    return places


class Program:
    """A segment as it is being lowered."""

    def __init__(self, segment: Segment, tuning: Tuning, weights: Weights) -> None:
        self.tensors, self.tuning, self.isa = segment.tensors, tuning, tuning.isa
        self.steps: list[Step] = []
        self.faults: dict[int, str] = {}
        """What it means when a step fails."""
        self.words: list[int] = []
        self.addresses: list[tuple[int, Buffer]] = []
        """The words that are offsets into a buffer."""
        self.links: list[int] = []
        """The words that are offsets into the words themselves."""
        self.scratch_bytes = 0
        self._shared, self._own = weights, Weights()
        self._views: dict[str, View] = {}
        self._places = places_in_concats(segment.layers, segment.tensors)
        for slot, name in enumerate(segment.inputs):
            self.output(name, dense=True).buffer.slot = slot

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        outer = self.tensors, self._views, self._places
        self.tensors, self._views, self._places = scope
        try:
            yield
        finally:
            self.tensors, self._views, self._places = outer

    def view(self, name: str) -> View:
        """Where a tensor is."""
        if name not in self._views:
            value = self.value(name)
            as_it_is = value.flags.c_contiguous
            self.bind(name, View.of(value) if as_it_is else self.packed("C", [name], lambda: value))
        return self._views[name]

    def value(self, name: str) -> NDArray[Any]:
        """A tensor that is known to be a constant."""
        value = self.tensors[name].value
        if value is None:
            raise ValueError(f"{name!r} is not a constant")
        return value

    def bind(self, name: str, view: View) -> None:
        """Say that a tensor is a view of memory that exists already."""
        if view.shape != self.tensors[name].dims:
            raise ValueError(f"{name!r} would be {view.shape}, not {self.tensors[name].dims}")
        self._views[name] = view

    def output(self, name: str, order: Order | None = None, dense: bool = False) -> View:
        """Memory for a tensor, with its axes in `order`.

        Unless `dense`, it may be part of a later Concat's result. Even then, its innermost axis
        has no gaps.
        """
        if name not in self._views:
            tensor = self.tensors[name]
            part = None if dense else self._part_of_concat(name, order)
            self.bind(name, part or View.dense(tensor.dims, np.dtype(tensor.dtype), order))
        return self._views[name]

    def _part_of_concat(self, name: str, order: Order | None) -> View | None:
        place = self._places.get(name)
        if place is None or not self.tensors[name].size:
            return None
        whole = self.output(place.whole, order, dense=self._lies_deep(place.whole))
        part = whole.sliced(place.axis, place.span)
        return part if part.is_dense([order[-1] if order else whole.rank - 1]) else None

    def _lies_deep(self, name: str) -> bool:
        for _ in range(_DEEPEST_CONCAT):
            if name not in self._places:
                return False
            name = self._places[name].whole
        return True

    def packed(self, how: Hashable, names: Iterable[str], make: Callable[[], NDArray[Any]]) -> View:
        """An array that depends only on `how` and on the named constants, made once."""
        names = tuple(names)
        per_plan = any(self.tensors[name].per_plan for name in names if name)
        return (self._own if per_plan else self._shared).get((how, names), make)

    def scalar(self, number: float, dtype: np.dtype[Any] = FLOAT32) -> View:
        return self._own.get((repr(number), dtype), lambda: np.array(number, dtype))

    def zeros(self, count: int) -> View:
        """That many float32 zeros, for a kernel to read in place of what is absent."""
        return self._own.get(("zeros", count), lambda: aligned_zeros((count,)))

    def offsets(self, shape: Shape, *strides: Shape) -> View:
        """A table of every index into `shape`, in C order, as an offset by each of `strides`."""
        loops = tuple(merged_axes(shape, strides))

        def tabulate() -> NDArray[np.int64]:
            if math.prod(shape) * len(strides) > MOST_ROWS:
                raise ValueError(f"it has {math.prod(shape):,} rows; the limit is {MOST_ROWS:,}")
            table = np.zeros((1, len(strides)), np.int64)
            for size, steps in loops:
                table = table.reshape(-1, 1, len(strides)) + np.outer(np.arange(size), steps)
            return table

        return self._own.get((len(strides), loops), tabulate)

    def table(self, array: NDArray[Any]) -> View:
        """A constant of this plan alone."""
        return View.of(aligned(array))

    def need_scratch(self, size: int) -> None:
        """Have at least so many bytes at each thread's `Code.scratch`."""
        self.scratch_bytes = max(self.scratch_bytes, size)

    def address(self, function: Kernel, /, **variant: Any) -> int:
        """The machine code of a routine, for a kernel to call."""
        from .jit.compiler import address_of

        return address_of(function, self.isa, variant)

    def bound(self, kernel: Kernel, /, **arguments: Any) -> list[Any]:
        """A kernel's address followed by its arguments, for another kernel to call."""
        variant = {name: arguments.pop(name) for name in kernel.variant_names}
        words: list[Any] = [self.address(kernel, **variant)]
        for name, kind in kernel.parameters.items():
            given = arguments.pop(name)
            words.append(float(given) if kind is Float else given)
        if arguments:
            raise TypeError(f"{kernel.body.__name__} takes no {sorted(arguments)}")
        return words

    def call(self, kernel: Kernel, tasks: int, cycles: float, /, **arguments: Any) -> None:
        """Add a step of `tasks` independent tasks, which take roughly `cycles` in all.

        An argument is a number, a view (its address), None (0), or a list of any of these (the
        address of a table). A buffer lives from the first step that names it to the last.
        """
        address, *words = self.bound(kernel, **arguments)
        threads = self.tuning.threads
        chunks = min(tasks, int(cycles / CYCLES_A_CHUNK), threads * CHUNKS_A_THREAD)
        chunks = 1 if threads == 1 or chunks < 2 else chunks - chunks % min(threads, chunks)
        self.steps.append(Step(address, self._write(words), tasks, chunks))

    def may_fail(self, reason: str) -> None:
        """Say what it means if the step just added fails."""
        self.faults[len(self.steps) - 1] = reason

    def _write(self, arguments: Sequence[Any]) -> int:
        words, start = self.words, len(self.words)
        words.extend(arguments)
        for index, argument in enumerate(arguments, start):
            kind = type(argument)
            if kind is View:
                words[index], buffer = argument.offset, argument.buffer
                self.addresses.append((index, buffer))
                if buffer.array is None:
                    buffer.last_step = len(self.steps)
                    if buffer.first_step < 0:
                        buffer.first_step = buffer.last_step
            elif kind is list:
                words[index] = 8 * self._write(argument)
                self.links.append(index)
            elif kind is float:
                words[index] = _float_bits(argument)
            elif argument is None:
                words[index] = 0
        return start


def _float_bits(number: float) -> int:
    largest = float(np.finfo(np.float32).max)
    number = number * np.inf if abs(number) > largest else number
    return int.from_bytes(struct.pack("<f", number), "little")
