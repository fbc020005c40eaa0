"""Tables that depend on sizes. Over symbols they lie in the arena, and each resize fills them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...graph import Shape
from ...graph.sizes import Size, is_symbolic
from ..strides import merged_axes
from .jit import FLOAT32, INT64
from .view import View
from .weights import WeightCache, aligned, aligned_zeros

MAX_ROWS = 1 << 26
"""The most rows of one product. Each takes 8 bytes in a table of offsets."""


class ComputedTable(NamedTuple):
    """A table that Python fills with `make(*operands)`."""

    view: View
    make: Callable[..., NDArray[Any]]
    operands: tuple[Any, ...]


class Tables:
    """The tables of one program, each made once."""

    def __init__(self) -> None:
        self.native: list[list[Any]] = []
        """For each table that `kernels.sizes.resize` fills, its words."""
        self.computed: list[ComputedTable] = []
        self._fixed = WeightCache()
        self._symbolic: dict[Hashable, View] = {}

    def zeros(self, count: int) -> View:
        if not is_symbolic([count]):
            return self._fixed.get(count, lambda: aligned_zeros((count,)))
        buffer = self.offsets((-(-count // 2),), ((0,),)).buffer
        return View(buffer, 0, (count,), (4,), FLOAT32)

    def offsets(self, shape: Shape, strides: tuple[Shape, ...]) -> View:
        loops, rows, columns = tuple(merged_axes(shape, strides)), math.prod(shape), len(strides)
        if rows * columns > MAX_ROWS:
            raise ValueError(f"it has {rows:,} rows; the limit is {MAX_ROWS:,}")
        words = [word for size, steps in loops[::-1] for word in (size, *steps)]
        if not is_symbolic(words):
            return self._fixed.get((columns, loops), lambda: offset_table(shape, *strides))
        if (key := (columns, loops)) not in self._symbolic:
            view = self._symbolic[key] = _lasting((rows, columns), INT64)
            if rows:
                self.native.append([view, columns, len(loops), *words])
        return self._symbolic[key]

    def compute(
        self, shape: Shape, dtype: Any, make: Callable[..., NDArray[Any]], *operands: Any
    ) -> View:
        sizes: list[Size] = []
        with_numbers(operands, sizes.append)
        if not sizes:
            return View.of(aligned(np.asarray(make(*operands), dtype).reshape(shape)))
        key = make, *sizes, repr(with_numbers(operands, lambda _: None))
        if key not in self._symbolic:
            self._symbolic[key] = _lasting(shape, np.dtype(dtype))
            self.computed.append(ComputedTable(self._symbolic[key], make, operands))
        return self._symbolic[key]


def offset_table(shape: Shape, *strides: Shape) -> NDArray[np.int64]:
    """Every index into `shape`, in C order, as an offset by each of `strides`."""
    table = np.zeros((1, len(strides)), np.int64)
    for size, steps in merged_axes(shape, strides):
        table = table.reshape(-1, 1, len(strides)) + np.outer(np.arange(size), steps)
    return table.reshape(-1, len(strides))


def _lasting(shape: Shape, dtype: np.dtype[Any]) -> View:
    """A part of the arena that no step may reuse."""
    view = View.dense(shape, dtype)
    view.buffer.first_step, view.buffer.last_step = 0, 1 << 62
    return view


def with_numbers(value: Any, number_of: Callable[[Size], Any]) -> Any:
    """Replace the symbolic sizes in a value, or in its tuples, lists and slotted dataclasses."""
    if type(value) is Size:
        return number_of(value)
    if type(value) in (tuple, list):
        return type(value)([with_numbers(item, number_of) for item in value])
    if is_dataclass(value) and hasattr(value, "__slots__") and not isinstance(value, type):
        parts = {x.name: with_numbers(getattr(value, x.name), number_of) for x in fields(value)}
        return replace(value, **parts)
    return value
