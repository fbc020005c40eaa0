"""Strided views of memory whose address is not known until a runner is made."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Shape
from ...graph.sizes import Indices, NumberNeeded, example, is_symbolic, length, same
from ..strides import Shaped, reshape_strides

Order = Sequence[int]
"""Axes from the outermost in memory to the innermost."""


@dataclass(eq=False, slots=True)
class Buffer:
    """A constant's bytes, an array of the caller's, or else a part of the arena."""

    size: int
    array: NDArray[Any] | None = None
    slot: int | None = None
    """The place of the caller's array among the inputs followed by the outputs."""
    first_step: int = -1
    last_step: int = -1
    is_balanced: bool | None = None
    """For packed weights, once it has been asked: whether Strassen's method is accurate on them."""
    is_moderate: bool | None = None
    """Likewise: whether all are numbers small enough to be multiplied in bfloat16 pieces."""


@dataclass(frozen=True, slots=True)
class View(Shaped):
    """A strided view of a buffer, like a numpy array. The offset and the strides count bytes."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]

    @classmethod
    def dense(cls, shape: Shape, dtype: np.dtype[Any], order: Order | None = None) -> "View":
        """A view of all of a new buffer, with its axes in `order` (C order by default)."""
        strides, size = [0] * len(shape), dtype.itemsize
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = size
            size *= shape[axis]
        return cls(Buffer(size), 0, shape, tuple(strides), dtype)

    @classmethod
    def of(cls, array: NDArray[Any]) -> "View":
        """A view of a constant array, which is copied only if it is not in C order."""
        if array.dtype.kind == "O":
            raise NumberNeeded("a table is made of symbolic sizes")
        view = cls.dense(array.shape, array.dtype)
        view.buffer.array = np.asarray(array, order="C")
        return view

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost.

        An axis of size 1 has no place of its own, so it follows the axis before it.
        """
        keys, key = [], math.inf
        for size, stride in zip(map(example, self.shape), map(example, self.strides), strict=True):
            key = abs(stride) if size > 1 and stride else key
            keys.append(-key)
        return sorted(range(self.rank), key=keys.__getitem__)

    def is_dense(self, order: Order | None = None) -> bool:
        """Whether the axes of `order` (C order by default) cover memory without a gap."""
        expected = self.dtype.itemsize
        for axis in reversed(range(self.rank) if order is None else order):
            if not same(self.strides[axis], expected) and not same(self.shape[axis], 1):
                return False
            expected *= self.shape[axis]
        return True

    def strided(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> "View":
        """A view of the same buffer with another shape and strides, `skip` bytes further on."""
        return View(self.buffer, self.offset + skip, tuple(shape), tuple(strides), self.dtype)

    def transposed(self, order: Order) -> "View":
        """A view with the given axes alone, in that order."""
        return self.strided([self.shape[i] for i in order], [self.strides[i] for i in order])

    def sliced(self, axis: int, kept: Indices | range) -> "View":
        start, count, size = kept.start, length(kept), self.shape[axis]
        if count and not (0 <= start < size and 0 <= start + (count - 1) * kept.step < size):
            raise ValueError(f"{kept} is outside axis {axis} of {self.shape}")
        shape, strides = list(self.shape), list(self.strides)
        step = kept.step if is_symbolic([count]) or count > 1 else 1
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.strided(shape, strides, start * self.strides[axis] if count else 0)

    def broadcast(self, shape: Shape) -> "View":
        added = len(shape) - self.rank
        if not added and all(map(same, shape, self.shape)):
            return self
        strides = [0] * added
        for size, wanted, stride in zip(self.shape, shape[added:], self.strides, strict=True):
            if same(size, 1) or (size != wanted and size == 1):
                stride = 0
            elif size != wanted:
                raise ValueError(f"{self.shape} does not broadcast to {shape}")
            strides.append(stride)
        return self.strided(shape, strides)

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape; None if that needs a copy."""
        if self.is_dense() and math.prod(shape) == self.size:
            return self.strided(shape, View.dense(shape, self.dtype).strides)
        strides = reshape_strides(self.shape, self.strides, shape, self.dtype.itemsize)
        return None if strides is None else self.strided(shape, strides)


def channels_last(rank: int) -> Order:
    """The memory order of an NCHW-like tensor that puts its channels innermost."""
    return (0, *range(2, rank), 1)
