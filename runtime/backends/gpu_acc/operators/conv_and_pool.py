"""Lowers convolutions and pooling over one or two spatial axes. Results are channels-last."""

import math
from dataclasses import astuple
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ....graph import Activation, Layer, Shape, Tensors, Window
from ..builder import Builder, pad_to_quads
from ..product import POINTWISE_WINDOW, Product
from ..programs import Program
from ..views import MAX_ELEMENTS, View, round_up_to_quad
from .rule import Rule, constant, one_output

_MAX_REACH = 1 << 24
_SPECIALISED_DEPTHWISE = {(3, 1), (3, 2), (5, 1), (5, 2)}
"""The (side, stride) pairs of depthwise windows that have a specialised kernel."""
_MANY_QUADS = 1 << 17
"""With this many outputs a GPU is still full when each work-item takes four."""


class _Operands(NamedTuple):
    """A convolution's operands, channels-last."""

    x: View
    window: Window
    bias: View | None
    residual: View | None


def _as_2d(window: Window) -> Window:
    """Return the window in 2-D. A 1-D window slides over an image of one row."""
    if len(window.kernel) == 2:
        return window
    pairs = zip(astuple(POINTWISE_WINDOW), astuple(window), strict=True)
    return Window(*((first[0], *second) for first, second in pairs))


def _channels_last(x: View) -> View:
    """View an NCHW or NCW tensor as [images, height, width, channels]."""
    return x.viewed(*x.shape[:2], math.prod(x.shape[2:-1]), x.shape[-1]).transposed((0, 2, 3, 1))


def _channels_first(out: View, shape: Shape) -> View:
    """View a channels-last result as `shape`, dropping any padding channels."""
    return out.sliced(3, range(shape[1])).transposed((0, 3, 1, 2)).viewed(*shape)


def _sweep(x: View, w: Window) -> Shape:
    """Return the geometry that fills the `Sweep` struct of windows.cl."""
    images, height, width, channels = x.shape
    geometry = *w.output, *w.kernel, *w.strides, *w.dilations, *w.before, *w.after
    return images, channels, height, width, *geometry, *x.strides[:3]


def _convolution(builder: Builder, layer: Layer) -> View:
    x, weights = builder.view(layer.inputs[0]), builder.tensors[layer.inputs[1]].dims
    window = _as_2d(Window.of(layer, x.shape[2:], weights[2:]))
    groups, shape = layer.attributes.get("group", 1), builder.output_shape(layer)
    bias = layer.input(2)
    residual = builder.optional(layer, 3)
    per_group = 1 < groups == x.shape[1] == shape[1]
    lower = _depthwise if per_group else _implicit_gemm

    def pack_bias(value: NDArray[Any]) -> NDArray[Any]:
        return pad_to_quads(value.reshape(1 if per_group else groups, -1), -1).ravel()

    packed = builder.packed(bias, ("bias", groups, per_group), pack_bias) if bias else None
    operands = _Operands(_channels_last(x), window, packed, residual and _channels_last(residual))
    return _channels_first(lower(builder, layer, operands), shape)


def _implicit_gemm(builder: Builder, layer: Layer, operands: _Operands) -> View:
    """Lower a convolution to one product, batched over its groups, with no im2col copy."""
    x, window, bias, residual = operands
    groups, filters = layer.attributes.get("group", 1), builder.output_shape(layer)[1]
    images, height, width, channels = x.shape
    m, n = images * math.prod(window.output), filters // groups

    def pack(weights: NDArray[Any]) -> NDArray[Any]:
        taps_last = weights.reshape(groups, n, channels // groups, -1)
        return pad_to_quads(taps_last.transpose(0, 3, 2, 1), -2, -1).reshape(
            1, groups, -1, round_up_to_quad(n)
        )

    def by_group(rows: View) -> View:
        return builder.reshaped(rows, (1, m, groups, n)).transposed((0, 2, 1, 3))

    split = x.viewed(1, images, height, width, groups, channels // groups)
    a = builder.in_quads(split).transposed((0, 4, 1, 2, 3, 5))
    seen, matrix = window, a.reshaped((1, groups, images * height * width, 1, 1, a.shape[5]))
    if matrix and window.kernel == window.strides == (1, 1) and window.output == (height, width):
        a, seen = matrix, POINTWISE_WINDOW
    out = View.ordered((1, groups, m, round_up_to_quad(n)), (0, 2, 1, 3))
    b = builder.packed(layer.inputs[1], ("filters", groups), pack)
    residual = residual and builder.in_quads(by_group(residual))
    builder.multiply(Product(a, b, out, seen, bias, residual, Activation.after(layer)))
    pixels = out.sliced(3, range(n)).transposed((2, 1, 3))
    return builder.reshaped(pixels, (images, *window.output, filters))


def _depthwise(builder: Builder, layer: Layer, operands: _Operands) -> View:
    """Lower a depthwise convolution, with a specialised kernel for common square windows."""
    x, window, bias, residual = operands
    x, activation = builder.in_quads(x), Activation.after(layer)
    taps = builder.packed(
        layer.inputs[1], "taps", lambda w: pad_to_quads(w.reshape(len(w), -1).T, -1)
    )
    out = View.dense((x.shape[0], *window.output, x.shape[3]))
    residual = residual and builder.dense(builder.in_quads(residual))
    arguments = x, taps, bias, residual, out, _sweep(x, window), activation
    macros = {"CURVED": int(activation.kind != "clip")}
    side, stride = window.kernel[0], window.strides[0]
    square = (window.kernel, window.strides) == ((side, side), (stride, stride))
    if square and window.dilations == (1, 1) and (side, stride) in _SPECIALISED_DEPTHWISE:
        patch = 2 if out.size // 4 >= _MANY_QUADS else 1
        items = x.shape[0] * math.prod(-(-n // patch) for n in window.output) * x.shape[3] // 4
        program = Program.of("windows", SIDE=side, STRIDE=stride, PATCH=patch, **macros)
        builder.launch(program, "depthwise_patch", items, *arguments)
    else:
        builder.launch(Program.of("windows", **macros), "depthwise", out.size // 4, *arguments)
    return out


def _pool(builder: Builder, layer: Layer) -> View:
    x = builder.view(layer.inputs[0])
    window, x = _as_2d(Window.of(layer, x.shape[2:])), builder.in_quads(_channels_last(x))
    out = View.dense((x.shape[0], *window.output, x.shape[3]))
    how = int(layer.op == "AveragePool"), layer.attributes.get("count_include_pad", 0)
    builder.launch(
        Program.of("windows", CURVED=0), "pool", out.size // 4, x, out, _sweep(x, window), *how
    )
    return _channels_first(out, builder.output_shape(layer))


def _packed_weights_fit(layer: Layer, tensors: Tensors) -> str | None:
    """Decline a convolution whose packed weights are too large for 32-bit indices.

    Packing pads both filters and channels, and MAX_ELEMENTS allows for one padded axis only.
    """
    weights, groups = tensors[layer.inputs[1]], max(1, layer.attributes.get("group", 1))
    if not weights.is_static or len(weights.dims) < 3:
        return None
    filters, channels, *taps = weights.dims
    size = (
        groups * round_up_to_quad(filters // groups) * round_up_to_quad(channels) * math.prod(taps)
    )
    return None if size <= 4 * MAX_ELEMENTS else "its weights are too large"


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


RULES = {
    **dict.fromkeys(
        ("Conv", "FusedConv"),
        Rule(_convolution, (_window_supported, _packed_weights_fit, constant("weights", 1, 2))),
    ),
    **dict.fromkeys(("MaxPool", "AveragePool"), Rule(_pool, (_window_supported, one_output))),
}
