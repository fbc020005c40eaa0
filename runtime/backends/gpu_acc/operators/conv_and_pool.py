"""Convolutions and pools, over one or two spatial axes. Their results lie channels-last."""

import math
from dataclasses import astuple
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ....graph import Activation, Layer, Shape, Tensors, Window
from ..builder import Builder, padded
from ..product import POINT, Product
from ..programs import Program
from ..views import MAX_ELEMENTS, View, quads
from .rule import Rule, constant, one_output

_FARTHEST = 1 << 24
_PATCHED = {(3, 1), (3, 2), (5, 1), (5, 2)}
"""The sides and strides of depthwise kernels that have a program of their own."""
_MANY_QUADS = 1 << 17
"""With this many outputs a GPU is still full when each work-item takes four."""


class _Operands(NamedTuple):
    """Of a convolution, channels-last."""

    x: View
    window: Window
    bias: View | None
    residual: View | None


def _planar(window: Window) -> Window:
    """A window along one axis becomes one over an image of one row."""
    if len(window.kernel) == 2:
        return window
    pairs = zip(astuple(POINT), astuple(window), strict=True)
    return Window(*((first[0], *second) for first, second in pairs))


def _channels_last(x: View) -> View:
    """[images, height, width, channels]"""
    return x.viewed(*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1]).transposed((0, 2, 3, 1))


def _channels_first(out: View, shape: Shape) -> View:
    """The inverse, less any padding."""
    return out.sliced(3, range(shape[1])).transposed((0, 3, 1, 2)).viewed(*shape)


def _sweep(x: View, w: Window) -> Shape:
    """The `Sweep` of windows.cl."""
    images, height, width, channels = x.shape
    geometry = *w.output, *w.kernel, *w.strides, *w.dilations, *w.before, *w.after
    return images, channels, height, width, *geometry, *x.strides[:3]


def _convolution(builder: Builder, layer: Layer) -> View:
    x, weights = builder.view(layer.inputs[0]), builder.tensors[layer.inputs[1]].dims
    window = _planar(Window.of(layer, x.shape[2:], weights[2:]))
    groups, shape = layer.attributes.get("group", 1), builder.output_shape(layer)
    bias = layer.input(2)
    residual = builder.optional(layer, 3)
    per_group = 1 < groups == x.shape[1] == shape[1]
    lower = _depthwise if per_group else _implicit_gemm

    def pack_bias(value: NDArray[Any]) -> NDArray[Any]:
        return padded(value.reshape(1 if per_group else groups, -1), -1).ravel()

    packed = builder.packed(bias, ("bias", groups, per_group), pack_bias) if bias else None
    operands = _Operands(_channels_last(x), window, packed, residual and _channels_last(residual))
    return _channels_first(lower(builder, layer, operands), shape)


def _implicit_gemm(builder: Builder, layer: Layer, operands: _Operands) -> View:
    x, window, bias, residual = operands
    groups, filters = layer.attributes.get("group", 1), builder.output_shape(layer)[1]
    images, height, width, channels = x.shape
    m, n = images * math.prod(window.output), filters // groups

    def pack(weights: NDArray[Any]) -> NDArray[Any]:
        taps_last = weights.reshape(groups, n, channels // groups, -1)
        return padded(taps_last.transpose(0, 3, 2, 1), -2, -1).reshape(1, groups, -1, quads(n))

    def by_group(rows: View) -> View:
        return builder.reshaped(rows, (1, m, groups, n)).transposed((0, 2, 1, 3))

    split = x.viewed(1, images, height, width, groups, channels // groups)
    a = builder.in_quads(split).transposed((0, 4, 1, 2, 3, 5))
    seen, matrix = window, a.reshaped((1, groups, images * height * width, 1, 1, a.shape[5]))
    if matrix and window.kernel == window.strides == (1, 1) and window.output == (height, width):
        a, seen = matrix, POINT
    out = View.ordered((1, groups, m, quads(n)), (0, 2, 1, 3))
    b = builder.packed(layer.inputs[1], ("filters", groups), pack)
    residual = residual and builder.in_quads(by_group(residual))
    builder.multiply(Product(a, b, out, seen, bias, residual, Activation.after(layer)))
    pixels = out.sliced(3, range(n)).transposed((2, 1, 3))
    return builder.reshaped(pixels, (images, *window.output, filters))


def _depthwise(builder: Builder, layer: Layer, operands: _Operands) -> View:
    x, window, bias, residual = operands
    x, activation = builder.in_quads(x), Activation.after(layer)
    taps = builder.packed(layer.inputs[1], "taps", lambda w: padded(w.reshape(len(w), -1).T, -1))
    out = View.dense((x.shape[0], *window.output, x.shape[3]))
    residual = residual and builder.dense(builder.in_quads(residual))
    arguments = x, taps, bias, residual, out, _sweep(x, window), activation
    macros = {"CURVED": int(activation.kind != "clip")}
    side, stride = window.kernel[0], window.strides[0]
    square = (window.kernel, window.strides) == ((side, side), (stride, stride))
    if square and window.dilations == (1, 1) and (side, stride) in _PATCHED:
        patch = 2 if out.size // 4 >= _MANY_QUADS else 1
        items = x.shape[0] * math.prod(-(-n // patch) for n in window.output) * x.shape[3] // 4
        program = Program.of("windows", SIDE=side, STRIDE=stride, PATCH=patch, **macros)
        builder.launch(program, "depthwise_patch", items, *arguments)
    else:
        builder.launch(Program.of("windows", **macros), "depthwise", out.size // 4, *arguments)
    return out


def _pool(builder: Builder, layer: Layer) -> View:
    x = builder.view(layer.inputs[0])
    window, x = _planar(Window.of(layer, x.shape[2:])), builder.in_quads(_channels_last(x))
    out = View.dense((x.shape[0], *window.output, x.shape[3]))
    how = int(layer.op == "AveragePool"), layer.attributes.get("count_include_pad", 0)
    builder.launch(
        Program.of("windows", CURVED=0), "pool", out.size // 4, x, out, _sweep(x, window), *how
    )
    return _channels_first(out, builder.output_shape(layer))


def _packed_weights_fit(layer: Layer, tensors: Tensors) -> str | None:
    """Filters and channels are both padded, and together by more than MAX_ELEMENTS allows for."""
    weights, groups = tensors[layer.inputs[1]], max(1, layer.attributes.get("group", 1))
    if not weights.is_static or len(weights.dims) < 3:
        return None
    filters, channels, *taps = weights.dims
    size = groups * quads(filters // groups) * quads(channels) * math.prod(taps)
    return None if size <= 4 * MAX_ELEMENTS else "its weights are too large"


def _flat_window(layer: Layer, tensors: Tensors) -> str | None:
    if (tensors[layer.inputs[0]].rank or 0) > 4:
        return "it has kernels for one and two spatial axes"
    names = "kernel_shape", "strides", "dilations", "pads"
    kernel, strides, dilations, pads = (max(layer.attributes.get(name) or [1]) for name in names)
    weights = tensors[layer.inputs[1]] if layer.input(1) else None
    kernel = max(weights.dims[2:], default=1) if weights and weights.is_static else kernel
    reach = max(kernel * dilations, strides, pads)
    return None if reach <= _FARTHEST else f"its window reaches farther than {_FARTHEST:,}"


RULES = {
    **dict.fromkeys(
        ("Conv", "FusedConv"),
        Rule(_convolution, (_flat_window, _packed_weights_fit, constant("weights", 1, 2))),
    ),
    **dict.fromkeys(("MaxPool", "AveragePool"), Rule(_pool, (_flat_window, one_output))),
}
