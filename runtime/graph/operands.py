"""Reads the constant operands of the operators that move data, with defaults and signs resolved.

Each function needs static input shapes, gives None when an operand is not a constant, and raises
ValueError for one that makes no sense.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .layer import Layer
from .sizes import Indices, indices, is_symbolic
from .sizes.symbols import LARGEST
from .tensor import Shape, Tensor, Tensors


def known_elements(tensor: Tensor) -> NDArray[Any] | None:
    """A tensor's value or, if it follows from symbolic sizes, its formula; else None."""
    return tensor._formula if tensor.value is None else tensor.value


def integers(layer: Layer, slot: int, tensors: Tensors) -> list[int] | None:
    """The flattened constant at an input slot; an empty list if the input is left out.

    In a plan over symbols it may hold symbolic sizes.
    """
    if not layer.input(slot):
        return []
    tensor = tensors[layer.inputs[slot]]
    value = known_elements(tensor)
    if value is not None and np.dtype(tensor.dtype).kind not in "iu":
        raise ValueError(f"input {slot} must hold integers, not {tensor.dtype}")
    return None if value is None else list(value.ravel().tolist())


def range_bounds(layer: Layer, tensors: Tensors) -> list[int] | None:
    """Range's start, limit and step; None unless all are known and whole, and the step is not 0."""
    bounds = []
    for name in layer.inputs:
        value = known_elements(tensors[name])
        if value is None or value.ndim:
            return None
        bound = value.item()
        if isinstance(bound, float) and bound.is_integer() and abs(bound) < 1 << 23:
            bound = int(bound)
        if not (isinstance(bound, int) or is_symbolic([bound])):
            return None
        bounds.append(bound)
    return bounds if len(bounds) == 3 and bounds[2] else None


def axis_of(axis: int, rank: int) -> int:
    """Check an axis and make it non-negative."""
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    """Check that the axes are valid and distinct, and make them non-negative."""
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ValueError(f"an axis is given twice in {found}")
    return found


def permutation(layer: Layer, rank: int) -> Shape:
    """Transpose's order of axes."""
    order = tuple(layer.attributes.get("perm") or range(rank)[::-1])
    if sorted(order) != list(range(rank)):
        raise ValueError(f"perm {order} does not suit a tensor of rank {rank}")
    return order


def reduced_axes(layer: Layer, tensors: Tensors) -> Shape | None:
    """The axes that a Reduce operator takes away, in rising order."""
    axes, rank = integers(layer, 1, tensors), len(tensors[layer.inputs[0]].dims)
    if axes is None:
        return None
    if axes or layer.attributes.get("noop_with_empty_axes"):
        return tuple(sorted({axis_of(axis, rank) for axis in axes}))
    return tuple(range(rank))


def slice_ranges(layer: Layer, tensors: Tensors) -> list[Any] | None:
    """The indices that Slice keeps, along every axis."""
    starts, ends, axes, steps = (integers(layer, slot, tensors) for slot in range(1, 5))
    if starts is None or ends is None or axes is None or steps is None:
        return None
    return ranges_of(tensors[layer.inputs[0]].dims, starts, ends, axes, steps)


def ranges_of(
    shape: Shape, starts: list[int], ends: list[int], axes: list[int], steps: list[int]
) -> list[Any]:
    """The indices that Slice's operands select along every axis: ranges, or `Indices` if symbolic.

    Its clamping differs from Python's for a negative step that starts before the first index.
    """
    ranges: list[Any] = [Indices(0, n) if is_symbolic([n]) else range(n) for n in shape]
    axes = axes_of(axes or range(len(starts)), len(shape))
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        if is_symbolic((shape[axis], start, end, step)):
            ranges[axis] = _clamped(shape[axis], start, end, step)
        else:
            ranges[axis] = ranges[axis][max(start, -shape[axis]) : end : step]
    return ranges


def _clamped(size: int, start: int, end: int, step: int) -> Indices:
    def place(index: int, low: int, high: int) -> int:
        if not is_symbolic([index]) and abs(index) >= LARGEST:
            return high if index > 0 else low
        return min(max(index + size if index < 0 else index, low), high)

    if step == 0:
        raise ValueError("a slice's step cannot be 0")
    if step > 0:
        return indices(place(start, 0, size), place(end, 0, size), step)
    return indices(place(start, 0, size - 1), place(end, -1, size - 1), step)


def split_sizes(layer: Layer, tensors: Tensors) -> list[int] | None:
    """The size of each of Split's outputs along its axis."""
    shape, count = tensors[layer.inputs[0]].dims, len(layer.outputs)
    total = shape[axis_of(layer.attributes.get("axis", 0), len(shape))]
    sizes = integers(layer, 1, tensors)
    if sizes == []:
        each = -(-total // count)
        sizes = [max(0, min(each, total - i * each)) for i in range(count)]
    if sizes is not None and (len(sizes) != count or sum(sizes) != total or min(sizes) < 0):
        raise ValueError(f"a size of {total} cannot be split into {sizes}")
    return sizes


def pad_widths(layer: Layer, tensors: Tensors) -> list[tuple[int, int]] | None:
    """What Pad adds before and after, along every axis. A negative width cuts."""
    pads, axes = integers(layer, 1, tensors), integers(layer, 3, tensors)
    if pads is None or axes is None:
        return None
    return widths_of(len(tensors[layer.inputs[0]].dims), pads, axes)


def widths_of(rank: int, pads: list[int], axes: list[int]) -> list[tuple[int, int]]:
    """Turn Pad's flat list into a (before, after) pair for every axis."""
    axes = axes_of(axes or range(rank), rank)
    if len(pads) != 2 * len(axes):
        raise ValueError(f"{len(pads)} pads do not suit {len(axes)} axes")
    widths = [(0, 0)] * rank
    for i, axis in enumerate(axes):
        widths[axis] = pads[i], pads[i + len(axes)]
    return widths
