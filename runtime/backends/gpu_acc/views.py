"""Tensors as the kernels see them: strided views of blocks of device memory."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ...graph import Shape
from ...graph.sizes import Indices, example, length, same
from ..strides import Shaped, merged_axes, reshape_strides

if TYPE_CHECKING:
    from .memory import Allocation

MAX_RANK = 6
MAX_ELEMENTS = 2**29 - 2**12
"""The largest tensor. Kernels index with 32 bits, and padding to quads may quadruple a size."""

FLOAT, HALF = np.dtype(np.float32), np.dtype(np.float16)


def round_up(count: int, lanes: int = 4) -> int:
    """Round `count` up to whole vectors: by default to quads, the kernels' vectors of four."""
    return -(-count // lanes) * lanes


@dataclass(eq=False)
class Block:
    """Memory that one or more views share. Without an `allocation`, it is part of the arena."""

    nbytes: int
    allocation: "Allocation | None" = None
    lasting: bool = False
    """Whether it keeps its content between inferences. If its size is fixed, it starts as zeros."""


@dataclass(frozen=True, slots=True)
class View(Shaped):
    """A strided view of a block. Strides and offset count elements, not bytes."""

    block: Block
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def dense(
        cls, shape: Sequence[int], dtype: np.dtype[Any] = FLOAT, block: Block | None = None
    ) -> Self:
        """A C-ordered view, by default of a new block."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(block or Block(math.prod(shape) * dtype.itemsize), dtype, tuple(shape), strides)

    @classmethod
    def ordered(cls, shape: Shape, order: Sequence[int], dtype: np.dtype[Any] = FLOAT) -> Self:
        """A view of a new block, in which the axes lie in `order`, outermost first."""
        stored = cls.dense([shape[axis] for axis in order], dtype)
        return stored.transposed(order.index(axis) for axis in range(len(shape)))

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory, outermost first."""
        if any(example(size) > 1 and same(stride, 0) for size, stride in self._axes):
            return list(range(self.rank))
        return sorted(range(self.rank), key=lambda axis: -abs(example(self.strides[axis])))

    @property
    def is_dense(self) -> bool:
        flat = self.reshaped((self.size,))
        return self.size < 2 or (flat is not None and flat.strides == (1,))

    def is_aligned(self, lanes: int = 4) -> bool:
        """Whether the last axis can be read as aligned vectors of `lanes` elements."""
        steps = [stride for size, stride in self._axes[:-1] if size > 1]
        aligned = not any(n % lanes for n in (self.offset, self.shape[-1], *steps))
        return aligned and self.strides[-1] == 1

    @property
    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def transposed(self, order: Iterable[int]) -> Self:
        """Permute the axes. An axis that `order` leaves out is dropped, at index 0."""
        order = tuple(order)
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in order),
            strides=tuple(self.strides[axis] for axis in order),
        )

    def broadcast(self, shape: Sequence[int]) -> Self:
        strides = [stride if size > 1 else 0 for size, stride in self._axes]
        return replace(
            self, shape=tuple(shape), strides=(*[0] * (len(shape) - self.rank), *strides)
        )

    def sliced(self, axis: int, indices: Indices | range) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + (indices.start * strides[axis] if indices else 0)
        shape[axis] = length(indices)
        strides[axis] *= indices.step if indices.step != 1 and shape[axis] > 1 else 1
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def first(self, axis: int, count: int) -> Self:
        """Keep the first `count` indices of an axis."""
        return self.sliced(axis, Indices(0, count))

    def reshaped(self, shape: Sequence[int]) -> Self | None:
        """Reshape without copying, or return None if the strides do not allow it."""
        if not self.size:
            return replace(self, shape=tuple(shape), strides=(0,) * len(shape))
        strides = reshape_strides(self.shape, self.strides, tuple(shape))
        return None if strides is None else replace(self, shape=tuple(shape), strides=strides)

    def before_copy(self, original: Self) -> Self | None:
        """Given that its block is a dense copy of `original`, return the same elements of that.

        It returns None if an axis runs across several of the original's.
        """
        strides, offset, unit = [0] * self.rank, original.offset, 1
        if not self.size or any(stride < 0 for stride in self.strides):
            return None
        for count, (step,) in reversed(merged_axes(original.shape, [original.strides])):
            reach = self.offset // unit % count
            offset += reach * step
            for axis, (size, stride) in enumerate(self._axes):
                if size > 1 and unit <= stride < unit * count:
                    if stride % unit:
                        return None
                    strides[axis] = stride // unit * step
                    reach += stride // unit * (size - 1)
            if reach >= count:
                return None
            unit *= count
        return replace(original, shape=self.shape, strides=tuple(strides), offset=offset)

    def viewed(self, *shape: int) -> Self:
        """Reshape where the caller knows that no copy is needed."""
        view = self.reshaped(shape)
        assert view is not None, (self, shape)
        return view


def walk(*views: View | None) -> Shape:
    """Return the sizes and strides with which a kernel iterates over views of one shape.

    They fill the `Walk` struct of strided.cl. Axes follow the first view's memory order, and are
    merged where possible.
    """
    first = views[0]
    assert first is not None
    order = first.order
    strides = [view.transposed(order).strides if view else (0,) * len(order) for view in views]
    runs = merged_axes(first.transposed(order).shape, strides)[::-1]
    rows = [(size, *steps, 0, 0, 0)[:5] for size, steps in runs]
    rows += [(0,) * 5] * (MAX_RANK - len(rows))
    return (first.size, len(runs), *itertools.chain(*zip(*rows, strict=True)))
