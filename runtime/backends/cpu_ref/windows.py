"""Convolutions and pools of any rank, as a sum over the kernel's taps."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from ...graph import Layer, Shape, Window
from ..layerwise import Workload
from .arithmetic import Array, always


def _taps(window: Window, counts: Shape) -> Iterator[tuple[Shape, tuple[Any, ...]]]:
    """Each tap of the kernel, with the index of the padded positions that it meets."""
    for tap in np.ndindex(window.kernel):
        geometry = zip(tap, window.dilations, window.strides, counts, strict=True)
        yield tap, (..., *(slice(k * d, k * d + n * s, s) for k, d, s, n in geometry))


def _overhang(window: Window, x: Array) -> Shape:
    """How far `ceil_mode`'s last window reaches beyond the padding."""
    spans = np.multiply(np.subtract(window.kernel, 1), window.dilations) + 1
    reach = np.multiply(np.subtract(window.output, 1), window.strides) + spans
    return tuple(np.maximum(0, reach - x.shape[2:] - window.before - window.after).tolist())


def tap_views(x: Array, window: Window, fill: Any) -> Iterator[tuple[Shape, Array]]:
    widths = zip(window.before, np.add(window.after, _overhang(window, x)), strict=True)
    padded = np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill)
    return ((tap, padded[index]) for tap, index in _taps(window, window.output))


def _tap(weights: Array, tap: Shape) -> Array:
    index: Any = (..., *tap)
    return np.ascontiguousarray(weights[index])


def _finished(y: Array, bias: Array | None, dtype: np.dtype[Any]) -> Array:
    return np.asarray(y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2)), dtype)


def convolve(layer: Layer, x: Array, w: Array) -> Array:
    """A convolution without bias, summed in float32 or wider."""
    window, group = Window.of(layer, x.shape[2:], w.shape[2:]), layer.attributes.get("group", 1)
    dtype, positions = np.promote_types(x.dtype, np.float32), math.prod(window.output)
    grouped = w.astype(dtype, copy=False).reshape(group, len(w) // group, *w.shape[1:])
    y = np.zeros((len(x), *grouped.shape[:2], positions), dtype)
    for tap, view in tap_views(x.astype(dtype, copy=False), window, 0):
        columns = view.reshape(len(x), group, w.shape[1], positions)
        weights = _tap(grouped, tap)
        y += weights * columns if w.shape[1] == 1 else weights @ columns
    return y.reshape(len(x), len(w), *window.output)


def _convolution(layer: Layer) -> Workload:
    return lambda x, w, bias=None: _finished(convolve(layer, x, w), bias, x.dtype)


def _transposed(layer: Layer) -> Workload:
    group = layer.attributes.get("group", 1)

    def run(x: Array, w: Array, bias: Array | None = None) -> Array:
        window, spatial = Window.of_transposed(layer, x.shape[2:], w.shape[2:]), x.shape[2:]
        ends = np.add(window.before, window.output)
        dtype, channels = np.promote_types(x.dtype, np.float32), w.shape[1] * group
        y = np.zeros((len(x), channels, *(ends + np.maximum(window.after, 0))), dtype)
        columns = x.astype(dtype).reshape(len(x), group, len(w) // group, math.prod(spatial))
        grouped = w.astype(dtype).reshape(group, len(w) // group, *w.shape[1:]).swapaxes(1, 2)
        for tap, index in _taps(window, spatial):
            weights = _tap(grouped, tap)
            y[index] += (weights @ columns).reshape(len(x), channels, *spatial)
        return _finished(y[:, :, *map(slice, window.before, ends)], bias, x.dtype)

    return run


def _max_pool(layer: Layer) -> Workload:
    def run(x: Array) -> Array:
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
        return reduce(
            np.maximum, (v for _, v in tap_views(x, Window.of(layer, x.shape[2:]), lowest))
        )

    def with_indices(x: Array) -> tuple[Array, Array]:
        window, largest, spatial = Window.of(layer, x.shape[2:]), run(x), x.shape[2:]
        order: Any = "F" if layer.attributes.get("storage_order") else "C"
        planes = np.arange(len(x) * x.shape[1]).reshape(*x.shape[:2], *[1] * len(spatial))
        places = planes * math.prod(spatial) + np.arange(math.prod(spatial)).reshape(
            spatial, order=order
        )
        found = np.full(largest.shape, -1)
        for (_, view), (_, at) in zip(
            tap_views(x, window, 0), tap_views(places, window, -1), strict=True
        ):
            found = np.where((found < 0) & (view == largest), at, found)
        return largest, found

    return run if len(layer.writes) == 1 else with_indices


def _average_pool(layer: Layer) -> Workload:
    pad_counts = layer.attributes.get("count_include_pad", 0)

    def run(x: Array) -> Array:
        window = Window.of(layer, x.shape[2:])
        wide = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
        total = sum(view for _, view in tap_views(wide, window, 0))
        widths = list(zip(window.before, window.after, strict=True))
        counted = np.pad(np.ones(x.shape[2:], wide.dtype), widths, constant_values=pad_counts)
        counted = np.pad(counted, [(0, more) for more in _overhang(window, x)])
        counts = sum(counted[index] for _, index in _taps(window, window.output))
        return np.asarray(total / counts, x.dtype)

    return run


def _global_average(x: Array) -> Array:
    total = x.sum(tuple(range(2, x.ndim)), np.promote_types(x.dtype, np.float32), keepdims=True)
    return np.asarray(total / math.prod(x.shape[2:]), x.dtype)


KERNELS: dict[str, Callable[[Layer], Workload | None]] = {
    "AveragePool": _average_pool,
    "Conv": _convolution,
    "ConvTranspose": _transposed,
    "GlobalAveragePool": always(_global_average),
    "GlobalMaxPool": always(lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True)),
    "MaxPool": _max_pool,
}
