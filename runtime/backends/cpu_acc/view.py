"""Strided views of memory whose address is not known until a runner is made."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Shape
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
        view = cls.dense(array.shape, array.dtype)
        view.buffer.array = np.asarray(array, order="C")
        return view

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost.

        An axis of size 1 has no place of its own, so it follows the axis before it.
        """
        keys, key = [], math.inf
        for size, stride in zip(self.shape, self.strides, strict=True):
            key = abs(stride) if size > 1 and stride else key
            keys.append(-key)
        return sorted(range(self.rank), key=keys.__getitem__)

    def is_dense(self, order: Order | None = None) -> bool:
        """Whether the axes of `order` (C order by default) cover memory without a gap."""
        expected = self.dtype.itemsize
        for axis in reversed(range(self.rank) if order is None else order):
            if self.shape[axis] != 1 and self.strides[axis] != expected:
                return False
            expected *= self.shape[axis]
        return True

    def strided(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> "View":
        """A view of the same buffer with another shape and strides, `skip` bytes further on."""
        return View(self.buffer, self.offset + skip, tuple(shape), tuple(strides), self.dtype)

    def transposed(self, order: Order) -> "View":
        """A view with the given axes alone, in that order."""
        return self.strided([self.shape[i] for i in order], [self.strides[i] for i in order])

    def sliced(self, axis: int, kept: range) -> "View":
        if kept and not (0 <= kept[0] < self.shape[axis] and 0 <= kept[-1] < self.shape[axis]):
            raise ValueError(f"{kept} is outside axis {axis} of {self.shape}")
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = len(kept), strides[axis] * (kept.step if len(kept) > 1 else 1)
        return self.strided(shape, strides, kept.start * self.strides[axis] if kept else 0)

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        added = len(shape) - self.rank
        sizes = zip(self.shape, shape[added:], strict=True)
        if any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(f"{self.shape} does not broadcast to {shape}")
        kept = (0 if n == 1 else step for n, step in zip(self.shape, self.strides, strict=True))
        return self.strided(shape, (*[0] * added, *kept))

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape; None if that needs a copy."""
        strides = reshape_strides(self.shape, self.strides, shape, self.dtype.itemsize)
        return None if strides is None else self.strided(shape, strides)


def channels_last(rank: int) -> Order:
    """The memory order of an NCHW-like tensor that puts its channels innermost."""
    return (0, *range(2, rank), 1)
