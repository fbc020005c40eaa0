"""Lowers convolutions and pooling over one or two spatial axes. Results are channels-last."""

import math
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....graph import Activation, Layer, Shape, Tensors, Window
from ....graph.sizes import example
from ..builder import Builder, narrowed, padded
from ..devices import Device
from ..launch import Launch
from ..product import POINTWISE_WINDOW, Product
from ..programs import Program, curved, type_macros
from ..views import FLOAT, View, round_up
from .rule import Rule, constant, largest, one_output, padded_size

_MAX_REACH = 1 << 24
_SPECIALISED_DEPTHWISE = {(3, 1), (3, 2), (5, 1), (5, 2)}
"""The (side, stride) pairs of depthwise windows whose taps a kernel keeps in registers."""
_MAX_STRIP_SIDE = 15
_MANY_QUADS = 1 << 17
"""With this many outputs a GPU is still full when each work-item takes four."""


class _Operands(NamedTuple):
    """A convolution's operands, channels-last."""

    x: View
    window: Window
    residual: View | None


def _as_2d(window: Window) -> Window:
    """Return the window in 2-D. A 1-D window slides over an image of one row."""
    if len(window.kernel) == 2:
        return window
    pairs = ((getattr(POINTWISE_WINDOW, x.name), getattr(window, x.name)) for x in fields(window))
    return Window(*((first[0], *second) for first, second in pairs))


def _channels_last(x: View) -> View:
    """View an NCHW or NCW tensor as [images, height, width, channels]."""
    return x.viewed(*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1]).transposed((0, 2, 3, 1))


def _channels_first(out: View, shape: Shape) -> View:
    """View a channels-last result as `shape`, dropping any padding channels."""
    return out.first(3, shape[1]).transposed((0, 3, 1, 2)).viewed(*shape)


def _sweep(x: View, w: Window) -> Shape:
    """Return the geometry that fills the `Sweep` struct of windows.cl."""
    images, height, width, channels = x.shape
    geometry = *w.output, *w.kernel, *w.strides, *w.dilations, *w.before, *w.after
    return images, channels, height, width, *geometry, *x.strides[:3]


def _convolution(builder: Builder, layer: Layer) -> View:
    x, weights = builder.view(layer.inputs[0]), builder.tensors[layer.inputs[1]].dims
    window = _as_2d(Window.of(layer, x.shape[2:], weights[2:]))
    groups, shape = layer.attributes.get("group", 1), builder.output_shape(layer)
    residual = builder.optional(layer, 3)
    lower = _depthwise if 1 < groups == x.shape[1] == shape[1] else _implicit_gemm
    operands = _Operands(_channels_last(x), window, residual and _channels_last(residual))
    return _channels_first(lower(builder, layer, operands), shape)


def _has_thin_patches(x: View, w: Window, lanes: int) -> bool:
    """Whether windows tile an image of so few channels that most of each vector would be padding.

    Vision transformers begin so.
    """
    channels, taps = x.shape[3], math.prod(w.kernel)
    tiles = w.kernel == w.strides and w.dilations == (1, 1) and taps > 1
    return (
        tiles and channels < lanes and not channels * taps % lanes and w.before == w.after == (0, 0)
    )


def _patches(x: View, w: Window) -> View:
    """View such windows as [images, down, across, channels, height, width]."""
    (images, *_, channels), (image, down, across, channel) = x.shape, x.strides
    strides = image, down * w.kernel[0], across * w.kernel[1], channel, down, across
    return replace(x, shape=(images, *w.output, channels, *w.kernel), strides=strides)


def _implicit_gemm(builder: Builder, layer: Layer, operands: _Operands) -> View:
    """Lower a convolution to one product, batched over its groups, with no im2col copy."""
    x, window, residual = operands
    groups, filters = layer.attributes.get("group", 1), builder.output_shape(layer)[1]
    dtype, tensor = precision = builder.precision(layer)
    lanes = precision.lanes
    if in_patches := groups == 1 and _has_thin_patches(x, window, lanes):
        patches = builder.dense(_patches(x, window), dtype)
        x = patches.viewed(*patches.shape[:3], math.prod(patches.shape[3:]))
        window = replace(POINTWISE_WINDOW, output=window.output)
    images, height, width, channels = x.shape
    m, n = images * math.prod(window.output), filters // groups

    names = [name for name in layer.inputs[1:3] if name]

    def pack() -> list[NDArray[Any]]:
        weights, *bias = (np.asarray(builder.tensors[name].value) for name in names)
        taps_last = narrowed(weights, dtype).reshape(groups, n, channels // groups, -1)
        filters = padded(taps_last.transpose(0, 1, 3, 2), lanes, -3, -1)
        filters = filters.reshape(1, groups, round_up(n, lanes), -1)
        bias = [padded(x.astype(FLOAT).reshape(groups, -1), lanes, -1).ravel() for x in bias]
        return [filters if tensor else filters.swapaxes(2, 3), *bias]

    def by_group(rows: View) -> View:
        return builder.reshaped(rows, (1, m, groups, n)).transposed((0, 2, 1, 3))

    split = x.viewed(1, images, height, width, groups, channels // groups)
    a = builder.aligned(split, dtype, lanes).transposed((0, 4, 1, 2, 3, 5))
    seen, matrix = window, a.reshaped((1, groups, images * height * width, 1, 1, a.shape[5]))
    if matrix and window.kernel == window.strides == (1, 1) and window.output == (height, width):
        a, seen = matrix, POINTWISE_WINDOW
    out = View.ordered((1, groups, m, round_up(n, lanes)), (0, 2, 1, 3), dtype)
    b, *rest = builder.derived_together(names, ("filters", groups, precision, in_patches), pack)
    b = b.transposed((0, 1, 3, 2)) if tensor else b
    bias = rest[0] if rest else None
    residual = residual and builder.aligned(by_group(residual), dtype, lanes)
    activation = Activation.after(layer)
    builder.steps.append(Product(a, b, out, seen, bias, residual, activation, tensor=tensor))
    pixels = out.sliced(3, range(n)).transposed((2, 1, 3))
    return builder.reshaped(pixels, (images, *window.output, filters))


def _depthwise(builder: Builder, layer: Layer, operands: _Operands) -> View:
    """Lower a depthwise convolution, with a specialised kernel for common square windows."""
    x, window, residual = operands
    dtype, activation = builder.output_type(layer, narrow=True), Activation.after(layer)
    x = builder.aligned(x, dtype)
    names = [name for name in layer.inputs[1:3] if name]

    def taps_then_bias() -> NDArray[Any]:
        weights, *bias = (np.asarray(builder.tensors[name].value, FLOAT) for name in names)
        last = bias[0] if bias else np.zeros(len(weights), FLOAT)
        return padded(np.vstack([weights.reshape(len(weights), -1).T, last.ravel()]), 4, -1)

    taps = builder.derived(names, "taps", taps_then_bias)
    out = View.dense((x.shape[0], *window.output, x.shape[3]), dtype)
    residual = residual and builder.dense(builder.aligned(residual, dtype))
    many = example(out.size) // 4 >= _MANY_QUADS
    kernel, (tall, wide), macros = _depthwise_kernel(window, many, builder.device)
    program = Program.of("windows", CURVED=curved(activation), **macros, **type_macros(T=dtype))
    images, height, width, channels = out.shape
    items = images * -(-height // tall) * -(-width // wide) * channels // 4
    if sharers := macros.get("SHARERS"):
        items = round_up(items, 32) * sharers
    arguments = x, taps, residual, out, _sweep(x, window), activation
    builder.steps.append(Launch(program, kernel, items, arguments, beside=((0, 3),)))
    return out


def _depthwise_kernel(
    window: Window, many: bool, device: Device
) -> tuple[str, tuple[int, int], dict[str, int]]:
    """Return a window's kernel, the rows and columns that a work-item takes, and the macros."""
    side, stride = window.kernel[0], window.strides[0]
    square = window.kernel, window.strides, window.dilations
    if square != ((side, side), (stride, stride), (1, 1)):
        return "depthwise", (1, 1), {}
    macros = {"SIDE": side, "STRIDE": stride}
    if (side, stride) in _SPECIALISED_DEPTHWISE:
        patch = 2 if many else 1
        return "depthwise_patch", (patch, patch), macros | {"PATCH": patch}
    if 5 < side <= _MAX_STRIP_SIDE and stride <= 2:
        strip, sharers = (7, 1) if many else (2, 4 if device.ampere else 1)
        return "depthwise_strip", (1, strip), macros | {"STRIP": strip, "SHARERS": sharers}
    return "depthwise", (1, 1), {}


def _pool(builder: Builder, layer: Layer) -> View:
    x = builder.view(layer.inputs[0])
    window, x = _as_2d(Window.of(layer, x.shape[2:])), builder.aligned(_channels_last(x), x.dtype)
    out = View.dense((x.shape[0], *window.output, x.shape[3]), x.dtype)
    how = int(layer.op == "AveragePool"), layer.attributes.get("count_include_pad", 0)
    program = Program.of("windows", CURVED=0, **type_macros(T=x.dtype))
    builder.launch(program, "pool", out.size // 4, x, out, _sweep(x, window), *how)
    return _channels_first(out, builder.output_shape(layer))


def _largest_padded(layer: Layer, tensors: Tensors) -> int:
    """Bound the images and the packed weights, whose channels are padded within each group."""
    x, out = tensors[layer.inputs[0]].dims, tensors[layer.outputs[0]].dims
    groups = max(1, layer.attributes.get("group", 1))
    if groups == x[1] == out[1] or not layer.input(1):
        return largest(padded_size(shape, 1) for shape in (x, out))
    filters, *rest = tensors[layer.inputs[1]].dims
    images = (padded_size((s[0], s[1] // groups, *s[2:]), 1) for s in (x, out))
    return groups * largest([*images, padded_size((filters // groups, *rest), 0, 1)])


def _window_supported(layer: Layer, tensors: Tensors) -> str | None:
    """Decline a window with more than two spatial axes, or with too long a reach."""
    if (tensors[layer.inputs[0]].rank or 0) > 4:
        return "it has kernels for one and two spatial axes"
    names = "kernel_shape", "strides", "dilations", "pads"
    kernel, strides, dilations, pads = (max(layer.attributes.get(name) or [1]) for name in names)
    weights = tensors[layer.inputs[1]] if layer.input(1) else None
    kernel = max(weights.dims[2:], default=1) if weights and weights.is_static else kernel
    reach = max(kernel * dilations, strides, pads)
    return None if reach <= _MAX_REACH else f"its window reaches farther than {_MAX_REACH:,}"


_rule = partial(Rule, temporary=_largest_padded)

RULES = {
    **dict.fromkeys(
        ("Conv", "FusedConv"), _rule(_convolution, (_window_supported, constant("weights", 1, 2)))
    ),
    **dict.fromkeys(("MaxPool", "AveragePool"), _rule(_pool, (_window_supported, one_output))),
}
