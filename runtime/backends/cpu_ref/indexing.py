"""The operators that read or write at places which another tensor gives."""

import math
from typing import Any

import numpy as np

from ...graph import Layer, Shape
from ...graph.operands import axis_of
from ..layerwise import Workload
from .kernel import Array, Kernels, widened

_COMBINE = {"add": np.add, "mean": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def _wrapped(indices: Array, size: int) -> Array:
    """The indices with negative ones counted from the end. Raises IndexError for one outside."""
    least, most = (indices.min(), indices.max()) if indices.size else (0, -1)
    if least < -size or most >= size:
        wrong = most if most >= size else least
        raise IndexError(f"index {wrong} is out of range for a size of {size}")
    indices = indices.astype(np.intp, copy=False)
    return indices + size * (indices < 0) if least < 0 else indices


def _element_places(shape: Shape, indices: Array, axis: int) -> Any:
    """Where GatherElements' or ScatterElements' indices point in flat data of `shape`."""
    axis = axis_of(axis, len(shape))
    sizes = enumerate(zip(indices.shape, shape, strict=False))
    if indices.ndim != len(shape) or any(n > size and i != axis for i, (n, size) in sizes):
        raise ValueError(f"indices of {indices.shape} do not suit data of {shape}")
    grids: Any = enumerate(np.indices(indices.shape, sparse=True))
    others = sum(grid * math.prod(shape[i + 1 :]) for i, grid in grids if i != axis)
    return _wrapped(indices, shape[axis]) * math.prod(shape[axis + 1 :]) + others


def _slice_places(shape: Shape, indices: Array, batch_axes: int = 0) -> tuple[Array, int]:
    """Which slices GatherND's or ScatterND's indices choose, and how many axes they use up."""
    end = batch_axes + indices.shape[-1]
    if end > len(shape) or shape[:batch_axes] != indices.shape[:-1][:batch_axes]:
        raise ValueError(f"indices of {indices.shape} do not suit data of {shape}")
    batches = np.arange(math.prod(shape[:batch_axes]))
    places = batches.reshape((*shape[:batch_axes], *[1] * (indices.ndim - 1 - batch_axes)))
    for i, size in enumerate(shape[batch_axes:end]):
        places = places * size + _wrapped(indices[..., i], size)
    return np.broadcast_to(places, indices.shape[:-1]), end


def _gather_elements(layer: Layer) -> Workload:
    axis = layer.attributes.get("axis", 0)
    return lambda x, indices: x.take(_element_places(x.shape, indices, axis))


def _gather_nd(layer: Layer) -> Workload:
    def run(x: Array, indices: Array) -> Any:
        places, end = _slice_places(x.shape, indices, layer.attributes.get("batch_dims", 0))
        return np.asarray(x.reshape(math.prod(x.shape[:end]), *x.shape[end:]).take(places, 0))

    return run


def _scattered(layer: Layer, rows: Array, places: Array, updates: Array) -> Array:
    """A copy of the matrix `rows`, with the rows `updates` combined into it at `places`."""
    how = layer.attributes.get("reduction", "none")
    if how == "none":
        y = rows.copy()
        y[places] = updates
        return y
    if how not in _COMBINE:
        raise ValueError(f"there is no reduction {how!r}")
    y, width = widened(rows).copy(), rows.shape[1]
    if y.dtype == bool:  # numpy's fast case is for numbers
        y, how = y.view(np.uint8), {"add": "max", "mul": "min"}.get(how, how)
    if how == "mean" and y.dtype.kind in "iu":
        y = y.astype(object)  # the sum may not fit the type, although the mean does
    flat = (places[:, None] * width + np.arange(width)).ravel()  # numpy's fast case has one axis
    _COMBINE[how].at(y.reshape(-1), flat, updates.astype(y.dtype).ravel())
    if how == "mean":
        counts = 1 + np.bincount(places, minlength=len(y))[:, None]
        y = y // counts.astype(object) if y.dtype == object else y / counts
    return y.astype(rows.dtype, copy=False)


def _scatter_elements(layer: Layer) -> Workload:
    def run(x: Array, indices: Array, updates: Array) -> Array:
        if updates.shape != indices.shape:
            raise ValueError(f"updates of {updates.shape} do not suit indices of {indices.shape}")
        places = _element_places(x.shape, indices, layer.attributes.get("axis", 0)).ravel()
        return _scattered(layer, x.reshape(-1, 1), places, updates.reshape(-1, 1)).reshape(x.shape)

    return run


def _scatter_nd(layer: Layer) -> Workload:
    def run(x: Array, indices: Array, updates: Array) -> Array:
        places, end = _slice_places(x.shape, indices)
        rows = x.reshape(math.prod(x.shape[:end]), math.prod(x.shape[end:]))
        updates = updates.reshape(places.size, rows.shape[1])
        return _scattered(layer, rows, places.ravel(), updates).reshape(x.shape)

    return run


def _tensor_scatter(layer: Layer) -> Workload:
    def run(cache: Array, update: Array, starts: Array | None = None) -> Array:
        y, axis = cache.copy(), axis_of(layer.attributes.get("axis", -2), cache.ndim)
        starts = np.zeros(len(cache), np.int64) if starts is None else starts
        places = starts[:, None] + np.arange(update.shape[axis])
        if layer.attributes.get("mode") == "circular":
            places %= cache.shape[axis]
        np.moveaxis(y, axis, 1)[np.arange(len(y))[:, None], places] = np.moveaxis(update, axis, 1)
        return y

    return run


def _one_hot(layer: Layer) -> Workload:
    def run(indices: Array, depth: Array, values: Array) -> Array:
        size, axis = int(depth.item()), axis_of(layer.attributes.get("axis", -1), indices.ndim + 1)
        front, back = indices.shape[:axis], indices.shape[axis:]
        hot = indices.astype(np.int64).reshape(math.prod(front), math.prod(back))
        y = np.full((len(hot), size, hot.shape[1]), values[0], values.dtype)
        outer, inner = np.nonzero((-size <= hot) & (hot < size))
        y[outer, hot[outer, inner], inner] = values[1]
        return y.reshape(*front, size, *back)

    return run


def _reverse_sequence(layer: Layer) -> Workload:
    axes = layer.attributes.get("batch_axis", 1), layer.attributes.get("time_axis", 0)

    def run(x: Array, lengths: Array) -> Array:
        rows, ends = np.moveaxis(x, axes, (0, 1)), lengths.reshape(x.shape[axes[0]], 1)
        steps = np.arange(rows.shape[1])
        if ((ends < 0) | (ends > len(steps))).any():
            raise ValueError(f"a length is outside 0 to {len(steps)}")
        picks = np.where(steps < ends, ends - 1 - steps, steps)
        return np.moveaxis(rows[np.arange(len(rows))[:, None], picks], (0, 1), axes)

    return run


KERNELS: Kernels = {
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
}
