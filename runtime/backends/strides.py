"""Arithmetic on strides, for backends that treat tensors as views."""

import math
from collections.abc import Sequence

from ..graph import Shape
from ..graph.sizes import same


class Shaped:
    """A mixin that derives `rank` and `size` from `shape`."""

    __slots__ = ()
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """Merge axes into the fewest loops that walk several views together.

    Each loop is a size, and a stride for each view.
    """
    loops: list[tuple[int, Shape]] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if same(size, 1):
            continue
        if loops and all(map(same, loops[-1][1], [step * size for step in steps])):
            size *= loops.pop()[0]
        loops.append((size, steps))
    return loops


def reshape_strides(shape: Shape, strides: Shape, wanted: Shape, unit: int = 1) -> Shape | None:
    """The strides that view a non-empty tensor in another shape; None if that needs a copy.

    `unit` is the stride of neighbouring elements.
    """
    if math.prod(wanted) != math.prod(shape):
        raise ValueError(f"{shape} cannot be reshaped to {wanted}")
    runs = merged_axes(shape, [strides])
    found, left, stride = [], 1, unit
    for size in reversed(wanted):
        while not same(size, 1) and runs and left == 1 and size != 1:
            left, (stride,) = runs.pop()
        if left % size:
            return None
        found.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(found))
