"""Convolutions and pools of any rank, as a sum over the kernel's taps. Padding is never made."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...graph import Layer, Shape, Window
from ..layerwise import Workload
from .kernel import Array, Kernels, always, widened

_Index = tuple[Any, ...]


def _taps(window: Window, counts: Shape, sizes: Shape) -> Iterator[tuple[_Index, _Index, _Index]]:
    """Yield, for each kernel tap that meets the image, its index, windows and image positions.

    There are `counts` windows over an image of `sizes`.
    """

    def along(axis: int) -> Iterator[tuple[int, slice, slice]]:
        stride, count, size = window.strides[axis], counts[axis], sizes[axis]
        for tap in range(min(window.kernel[axis], window.before[axis] + size)):
            at = tap * window.dilations[axis] - window.before[axis]
            first, end = max(0, -(at // stride)), min(count, -((at - size) // stride))
            if first < end:
                yield tap, slice(first, end), slice(at + first * stride, at + end * stride, stride)

    if 0 not in (*counts, *sizes):
        for meeting in itertools.product(*map(along, range(len(sizes)))):
            tap, windows, places = ((..., *index) for index in zip(*meeting, strict=True))
            yield tap, windows, places


def pooled(x: Array, window: Window, combine: np.ufunc, initial: Any) -> Array:
    """Reduce each window with `combine`, starting from `initial` and skipping the padding."""
    y = np.full((*x.shape[:2], *window.output), initial, x.dtype)
    for _, windows, places in _taps(window, window.output, x.shape[2:]):
        combine(y[windows], x[places], out=y[windows])
    return y


def tap_counts(window: Window, sizes: Shape, with_padding: bool = False) -> Array:
    """How many values each window covers. What `ceil_mode` adds is never counted."""
    counts = np.ones((), np.int64)
    for axis, size in enumerate(sizes):
        before, dilation = window.before[axis], window.dilations[axis]
        low, high = (-before, size + window.after[axis]) if with_padding else (0, size)
        starts = np.arange(window.output[axis]) * window.strides[axis] - before
        first, end = (
            np.clip(-((starts - x) // dilation), 0, window.kernel[axis]) for x in (low, high)
        )
        counts = np.multiply.outer(counts, end - first)
    return counts


def _apply_tap(weights: Array, x: Array) -> Array:
    """Apply one tap's weights [groups, outputs, inputs] to the channels of `x`."""
    (groups, outputs, inputs), positions = weights.shape, math.prod(x.shape[2:])
    columns = x.reshape(len(x), groups, inputs, positions)
    y = weights * columns if inputs == 1 else np.ascontiguousarray(weights) @ columns
    return y.reshape(len(x), groups * outputs, *x.shape[2:])


def _convolution(layer: Layer) -> Workload:
    """The kernel of Conv and ConvTranspose. It accumulates in float32 or wider."""
    group, is_transposed = layer.attributes.get("group", 1), layer.op.endswith("Transpose")

    def run(x: Array, w: Array, bias: Array | None = None) -> Array:
        spatial, dtype = x.shape[2:], np.promote_types(x.dtype, np.float32)
        grouped = w.astype(dtype, copy=False).reshape(group, len(w) // group, *w.shape[1:])
        taps: Iterator[tuple[_Index, _Index, _Index]]
        if is_transposed:
            window = Window.of_transposed(layer, spatial, w.shape[2:])
            taps = ((tap, to, at) for tap, at, to in _taps(window, spatial, window.output))
            grouped = grouped.swapaxes(1, 2)
        else:
            window = Window.of(layer, spatial, w.shape[2:])
            taps = _taps(window, window.output, spatial)
        y = np.zeros((len(x), group * grouped.shape[1], *window.output), dtype)
        for tap, to, at in taps if w.size else ():
            y[to] += _apply_tap(grouped[tap], x[at].astype(dtype, copy=False))
        return np.asarray(y if bias is None else y + bias.reshape(-1, *[1] * len(spatial)), x.dtype)

    return run


def _max_pool(layer: Layer) -> Workload:
    def run(x: Array) -> Array:
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
        return pooled(x, Window.of(layer, x.shape[2:]), np.maximum, lowest)

    def with_indices(x: Array) -> tuple[Array, Array]:
        window, largest, spatial = Window.of(layer, x.shape[2:]), run(x), x.shape[2:]
        indices, found = np.arange(x.size).reshape(x.shape), np.full(largest.shape, -1)
        if layer.attributes.get("storage_order"):
            indices = indices.reshape(*x.shape[:2], *spatial[::-1])
            indices = indices.transpose(0, 1, *range(x.ndim - 1, 1, -1))
        for _, windows, places in _taps(window, window.output, spatial):
            is_first = (found[windows] < 0) & (x[places] == largest[windows])
            np.copyto(found[windows], indices[places], where=is_first)
        return largest, found

    return run if len(layer.writes) == 1 else with_indices


def _average_pool(layer: Layer) -> Workload:
    with_padding = bool(layer.attributes.get("count_include_pad"))

    def run(x: Array) -> Array:
        window = Window.of(layer, x.shape[2:])
        total = pooled(
            x.astype(np.promote_types(x.dtype, np.float32), copy=False), window, np.add, 0
        )
        total /= tap_counts(window, x.shape[2:], with_padding).astype(total.dtype)
        return np.asarray(total, x.dtype)

    return run


def _lp_pool(layer: Layer) -> Workload:
    p = layer.attributes.get("p", 2)

    def run(x: Array) -> Array:
        total = pooled(abs(widened(x)) ** p, Window.of(layer, x.shape[2:]), np.add, 0)
        return np.asarray(total ** (1 / p), x.dtype)

    return run


def _max_unpool(layer: Layer) -> Workload:
    def run(x: Array, indices: Array, shape: Array | None = None) -> Array:
        sizes = Window.of_transposed(layer, x.shape[2:], tuple(layer.attributes["kernel_shape"]))
        y = np.zeros((*x.shape[:2], *sizes.output) if shape is None else shape.tolist(), x.dtype)
        y.reshape(-1)[indices.ravel()] = x.ravel()
        return y

    return run


def _columns_to_image(layer: Layer) -> Workload:
    def run(x: Array, image_shape: Array, block_shape: Array) -> Array:
        sizes, block = tuple(image_shape.tolist()), tuple(block_shape.tolist())
        window, front = Window.of(layer, sizes, block), (len(x), x.shape[1] // math.prod(block))
        blocks = widened(x).reshape(*front, *block, *window.output)
        blocks = np.moveaxis(blocks, range(2, 2 + len(block)), range(-len(block), 0))
        y = np.zeros((*front, *sizes), blocks.dtype)
        for tap, windows, places in _taps(window, window.output, sizes):
            y[places] += blocks[tap][windows]
        return y.astype(x.dtype, copy=False)

    return run


def _global_average(x: Array) -> Array:
    total = x.sum(tuple(range(2, x.ndim)), np.promote_types(x.dtype, np.float32), keepdims=True)
    return np.asarray(total / math.prod(x.shape[2:]), x.dtype)


KERNELS: Kernels = {
    "AveragePool": _average_pool,
    "Col2Im": _columns_to_image,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "GlobalAveragePool": always(_global_average),
    "GlobalMaxPool": always(lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True)),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}
