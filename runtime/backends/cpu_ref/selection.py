"""The operators that choose among their input's values: TopK, NonMaxSuppression and the like."""

from typing import Any

import numpy as np

from ...graph import Layer
from ...graph.operands import axis_of
from ..cpu_acc.suppression import suppressor
from ..layerwise import Workload
from .kernel import Array, Kernels, always, widened


def _ranks(x: Array) -> Array:
    """Integers in the order of the values, with NaN above all."""
    if x.dtype.kind in "iu":
        return x
    bits = np.where(x == x, widened(x) + 0, np.nan).view(f"i{widened(x).itemsize}")
    ranks: Array = bits ^ ((bits >> 8 * bits.itemsize - 1) & np.iinfo(bits.dtype).max)
    return ranks


def _least(keys: Array, k: int) -> Array:
    """The places of each row's k least keys, in order. Of equal keys the earlier comes first."""
    if not 0 < 4 * k < keys.shape[-1]:
        return keys.argsort(-1, kind="stable")[..., :k]
    last = np.partition(keys, k - 1, -1)[..., k - 1 : k]
    chosen = keys <= last
    if np.count_nonzero(chosen) > k * last.size:
        ties = keys == last
        chosen ^= ties & (ties.cumsum(-1) > k - (keys < last).sum(-1, keepdims=True))
    places = (np.flatnonzero(chosen) % keys.shape[-1]).reshape(*keys.shape[:-1], k)
    order = np.take_along_axis(keys, places, -1).argsort(-1, kind="stable")
    return np.take_along_axis(places, order, -1)


def _top_k(layer: Layer) -> Workload:
    def run(x: Array, k: Array) -> tuple[Array, Array]:
        axis = axis_of(layer.attributes.get("axis", -1), x.ndim)
        if not 0 <= k.item() <= x.shape[axis]:
            raise ValueError(f"k is {k.item()}, but there are {x.shape[axis]} values")
        keys = _ranks(np.moveaxis(x, axis, -1))
        places = _least(~keys if layer.attributes.get("largest", 1) else keys, k.item())
        places = np.moveaxis(places, -1, axis)
        return np.take_along_axis(x, places, axis), places

    return run


def _unique(layer: Layer) -> Workload:
    axis = layer.attributes.get("axis")

    def run(x: Array) -> tuple[Array, ...]:
        keys = x.astype(str) if x.dtype == object else widened(x)
        _, first, inverse, counts = np.unique(keys, True, True, True, axis)
        inverse = inverse.ravel()
        if not layer.attributes.get("sorted", 1):
            order = first.argsort()
            first, inverse, counts = first[order], order.argsort()[inverse], counts[order]
        return x.take(first, axis), first, inverse, counts

    return run


def _compress(layer: Layer) -> Workload:
    return lambda x, condition: np.compress(condition, x, layer.attributes.get("axis"))


def _non_zero(x: Array) -> Array:
    places = np.flatnonzero(x != ("" if x.dtype.kind in "OU" else 0))
    coordinates = np.unravel_index(places, x.shape) if x.ndim else ()
    return np.array(coordinates, np.int64).reshape(x.ndim, len(places))


def _suppression(layer: Layer) -> Workload:
    suppress = suppressor(bool(layer.attributes.get("center_point_box")))

    def run(boxes: Array, scores: Array, *options: Array | None) -> Any:
        given = (*options, None, None, None)[:3]
        most, overlap, floor = (None if x is None or not x.size else x.item() for x in given)
        if not 0 <= (overlap or 0) <= 1:
            raise ValueError(f"iou_threshold is {overlap}, and must be from 0 to 1")
        return suppress(boxes, scores, most or 0, overlap or 0, floor)

    return run


KERNELS: Kernels = {
    "Compress": _compress,
    "NonMaxSuppression": _suppression,
    "NonZero": always(_non_zero),
    "TopK": _top_k,
    "Unique": _unique,
}
