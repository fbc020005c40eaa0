"""What lowerings write to: a segment's tensors as views, and its steps as kernel calls."""

import struct
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...graph import Layer, Shape, Tensors, operands
from ...graph.sizes import Indices, NumberNeeded, is_symbolic, larger, same, smaller
from ..interface import Segment
from .jit import FLOAT32, INT64, Float, InstructionSet, Kernel
from .jit.compiler import address_of
from .kernels.tables import offsets
from .tables import Tables
from .view import Buffer, Order, View
from .weights import WeightCache, aligned

MIN_CYCLES_PER_CHUNK = 6_000
"""The least work worth handing to another thread."""
CHUNKS_PER_THREAD = 4
_MAX_CONCAT_NESTING = 8
"""A Concat nested this deep in others gets memory of its own, which bounds the recursion."""


@dataclass(frozen=True, slots=True)
class CpuConfig:
    """The backend's options, resolved for this machine."""

    isa: InstructionSet
    threads: int
    winograd: bool
    slice_batches: bool
    fast_math: bool
    split_products: bool


class Step(NamedTuple):
    """One call of a kernel."""

    kernel: int
    arguments: int
    """Where its arguments start among the program's words."""
    tasks: int
    chunks: int
    """Into how many pieces the tasks are cut for the pool."""


class ConcatRegion(NamedTuple):
    """The part of a Concat's output that one of its inputs occupies."""

    whole: str
    axis: int
    span: Indices


class TensorBindings(NamedTuple):
    """For each tensor's name: its type and shape, its view, and its region of a Concat."""

    tensors: Tensors
    views: dict[str, View]
    regions: dict[str, ConcatRegion]


def concat_regions(layers: Sequence[Layer], tensors: Tensors) -> dict[str, ConcatRegion]:
    """For each input of a Concat, its region in the first Concat that reads it."""
    regions: dict[str, ConcatRegion] = {}
    for concat in (layer for layer in layers if layer.op == "Concat"):
        whole, end = concat.outputs[0], 0
        axis = operands.axis_of(concat.attributes["axis"], len(tensors[whole].dims))
        for name in concat.inputs:
            start, end = end, end + tensors[name].dims[axis]
            regions.setdefault(name, ConcatRegion(whole, axis, Indices(start, end - start)))
    return regions


def sole_readers(segment: Segment) -> dict[str, Layer]:
    """For each tensor that is read only once, the layer that reads it."""
    counts = Counter([*segment.outputs, *(x for layer in segment.layers for x in layer.reads)])
    return {name: layer for layer in segment.layers for name in layer.reads if counts[name] == 1}


class Program:
    """A segment as it is being lowered."""

    def __init__(self, segment: Segment, config: CpuConfig, weights: WeightCache) -> None:
        self.tensors, self.config, self.isa = segment.tensors, config, config.isa
        self.steps: list[Step] = []
        self.faults: dict[int, str] = {}
        """The error message of each step that may fail, by its index."""
        self.words: list[int] = []
        self.addresses: list[tuple[int, Buffer]] = []
        """The words that are offsets into a buffer."""
        self.links: list[int] = []
        """The words that are offsets into the words themselves."""
        self.scratch_bytes, self.tables = 0, Tables(partial(address_of, offsets, config.isa, {}))
        self._own_words, self._runs = Buffer(0, np.empty(0)), 1
        self._shared, self._own = weights, WeightCache()
        self._views: dict[str, View] = {}
        self.sole_readers = sole_readers(segment)
        self._following: int | None = None
        self._overwrites: list[tuple[int, Buffer, Buffer]] = []
        self._regions = concat_regions(segment.layers, segment.tensors)
        for slot, name in enumerate(segment.inputs):
            self.output(name, dense=True).buffer.slot = slot

    @contextmanager
    def using_bindings(self, bindings: TensorBindings) -> Iterator[None]:
        """Resolve tensor names by other bindings for a while, as for one slice of a batch."""
        outer = self.tensors, self._views, self._regions
        self.tensors, self._views, self._regions = bindings
        try:
            yield
        finally:
            self.tensors, self._views, self._regions = outer

    def view(self, name: str) -> View:
        """The view of a tensor. A constant gets one on first use."""
        if name in self._views:
            pass
        elif (formula := self.tensors[name]._formula) is not None:
            self.bind(name, self.integers(formula, np.dtype(self.tensors[name].dtype)))
        else:
            value = self.value(name)
            as_it_is = value.flags.c_contiguous
            self.bind(name, View.of(value) if as_it_is else self.packed("C", [name], lambda: value))
        return self._views[name]

    def value(self, name: str) -> NDArray[Any]:
        """The value of a constant. Raises ValueError for any other tensor."""
        value = self.tensors[name].value
        if value is None:
            raise ValueError(f"{name!r} is not a constant")
        return value

    def bind(self, name: str, view: View) -> None:
        """Make a tensor a view of memory that exists already."""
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
        """The tensor's region of a Concat's output, if its producer can write there."""
        region = self._regions.get(name)
        if region is None or not self.tensors[name].size:
            return None
        whole = self.output(region.whole, order, dense=self._is_nested_too_deep(region.whole))
        part = whole.sliced(region.axis, region.span)
        return part if part.is_dense([order[-1] if order else whole.rank - 1]) else None

    def _is_nested_too_deep(self, name: str) -> bool:
        for _ in range(_MAX_CONCAT_NESTING):
            if name not in self._regions:
                return False
            name = self._regions[name].whole
        return True

    def packed(self, how: Hashable, names: Iterable[str], make: Callable[[], NDArray[Any]]) -> View:
        """An array that depends only on `how` and on the named constants, made once."""
        return self.packed_together(how, names, lambda: [make()])[0]

    def packed_together(
        self, how: Hashable, names: Iterable[str], make: Callable[[], list[NDArray[Any]]]
    ) -> list[View]:
        """The same for several arrays that are made at once."""
        names = tuple(names)
        per_plan = any(self.tensors[name].per_plan for name in names if name)
        return (self._own if per_plan else self._shared).get_together((how, names), make)

    def scalar(self, number: float, dtype: np.dtype[Any] = FLOAT32) -> View:
        """A constant of one value."""
        return self._own.get((repr(number), dtype), lambda: np.array(number, dtype))

    def integers(self, sizes: Any, dtype: np.dtype[Any] = INT64) -> View:
        """An array of sizes, or one alone, as data. They are words, so a narrower type has gaps."""
        sizes = np.array(sizes, object)
        start, dense = 8 * self.write(list(sizes.flat)), View.dense(sizes.shape, INT64)
        return View(self._own_words, start, dense.shape, dense.strides, dtype)

    def zeros(self, count: int) -> View:
        """That many float32 zeros, for a kernel to read in place of what is absent."""
        return self.tables.zeros(count)

    def offsets(self, shape: Shape, *strides: Shape) -> View:
        """A table of every index into `shape`, in C order, as an offset by each of `strides`."""
        return self.tables.offsets(shape, strides)

    def table(self, array: NDArray[Any]) -> View:
        """A view of an array that this plan alone uses as a constant."""
        return View.of(aligned(array))

    def filled_table(self, routine: Kernel, shape: Shape, *words: Any, **variant: Any) -> View:
        """A table of int64 that one of `kernels.tables` makes from `words`, for each new size."""
        given = [_float_bits(x) if isinstance(x, float) else x for x in words]
        return self.tables.filled(self.address(routine, **variant), shape, given)

    def need_scratch(self, size: int) -> None:
        """Reserve at least `size` bytes of `Code.scratch` for each thread."""
        self.scratch_bytes = larger(self.scratch_bytes, size)

    def address(self, function: Kernel, /, **variant: Any) -> int:
        """The address of a kernel's or a routine's machine code, compiled if need be."""
        if is_symbolic(variant.values()):
            raise NumberNeeded(f"a variant of {function.body.__name__} depends on a size")
        return address_of(function, self.isa, variant)

    def bind_arguments(self, kernel: Kernel, /, **arguments: Any) -> list[Any]:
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
        address, *words = self.bind_arguments(kernel, **arguments)
        threads, chunks = self.config.threads, 1
        if threads > 1:
            worth: Any = cycles // MIN_CYCLES_PER_CHUNK
            worth = int(worth) if isinstance(worth, float) else worth
            chunks = larger(1, smaller(smaller(tasks, worth), threads * CHUNKS_PER_THREAD))
            chunks = larger(chunks // threads * threads, smaller(chunks, threads))
        if "following" in kernel.parameters:
            self._following = len(self.words) + list(kernel.parameters).index("following")
        runs = self._runs
        self.steps.append(Step(address * runs, self.write(words), tasks, chunks * runs))

    @contextmanager
    def when(self, count: int) -> Iterator[None]:
        """Have the steps added meanwhile run only if `count` is positive. That needs no guard."""
        outer = self._runs
        self._runs = smaller(outer, larger(0, count))
        try:
            yield
        finally:
            self._runs = outer

    def may_overwrite(self, old: View, new: View, *others: View) -> None:
        """Say that the next step reads each value of `old` before it writes that of `new`.

        `others` are all else that it reads. If `old` is then dead, the two share their memory.
        """
        ours, theirs = ((x.buffer.size, x.offset, *x.shape, *x.strides) for x in (new, old))
        is_alike = (old.rank, old.dtype) == (new.rank, new.dtype) and all(map(same, ours, theirs))
        if is_alike and all(old.buffer is not x.buffer for x in (new, *others)):
            self._overwrites.append((len(self.steps), old.buffer, new.buffer))

    def share_overwritten_buffers(self) -> None:
        """Act on `may_overwrite`, once all steps are added."""
        merged: dict[Buffer, Buffer] = {}
        for step, old, new in self._overwrites:
            old = merged.get(old, old)
            are_in_arena = all(x.array is None and x.slot is None for x in (old, new))
            if are_in_arena and old.last_step == step == new.first_step:
                merged[new], old.last_step = old, new.last_step
        self.addresses = [(index, merged.get(x, x)) for index, x in self.addresses]

    def announce(self, table: list[Any]) -> None:
        """Make `table` the argument `following` of the last step that has one.

        So a step can prefetch what a later one reads. The table may name no part of the arena.
        """
        if self._following is not None:
            self.words[self._following] = 8 * self.write(table)

    def may_fail(self, reason: str) -> None:
        """Set the error message for a failure of the step just added."""
        self.faults[len(self.steps) - 1] = reason

    def write(self, arguments: Sequence[Any]) -> int:
        """Append arguments to the words, noting the buffers in use. Returns the first index."""
        words, start = self.words, len(self.words)
        words.extend(arguments)
        for index, argument in enumerate(arguments, start):
            kind = type(argument)
            if kind is View:
                words[index], buffer = argument.offset, argument.buffer
                if buffer is self._own_words:
                    self.links.append(index)
                    if is_symbolic([argument.offset]):
                        raise NumberNeeded("a shape is read from a place that depends on a size")
                    continue
                self.addresses.append((index, buffer))
                if buffer.array is None:
                    buffer.last_step = max(buffer.last_step, len(self.steps))
                    if buffer.first_step < 0:
                        buffer.first_step = len(self.steps)
            elif kind is list:
                words[index] = 8 * self.write(argument)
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
