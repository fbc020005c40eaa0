"""Import rules for convolutions and matrix products."""

from dataclasses import replace
from typing import Any

import numpy as np

from ...graph import Quantization
from .node import Node, Rule
from .spatial import padding, strides
from .translation import CHANNELS_FIRST, FILE_ORDER, Order


def _convolution(node: Node) -> None:
    group = node.size(0, 3) // node.size(1, 3) if isinstance(node.shape(0)[3], int) else 1
    if _is_hybrid(node, 0) and (group, *node.shape(1)[1:3], *strides(node)) == (1,) * 5:
        # LiteRT makes a matrix product of it, and so gives each pixel a scale of its own.
        weights = node.input(1)
        w = node.helper("Reshape", node.stored(1, (1, 2, 3, 0)), [node.size(1, 3), -1])
        steps = weights.quantization
        steps = replace(steps, axis=1) if steps and steps.axis is not None else steps
        _multiply(node, node.stored(0), node.dequantised(w, steps, weights.dtype), node.size(1, 0))
    else:
        _convolve(node, CHANNELS_FIRST, group)


def _depthwise(node: Node) -> None:
    channels = node.shape(0)[3]  # converters often got DepthMultiplier wrong, so it comes second
    if not isinstance(channels, int):
        channels = node.size(1, 3) // node.option("DepthMultiplier", 1)
    _convolve(node, (3, 0, 1, 2), channels)


def _convolve(node: Node, weights: Order, group: int) -> None:
    dilations = [node.option(f"Dilation{axis}Factor", 1) for axis in "HW"]
    attributes = {"strides": strides(node), "dilations": dilations, "auto_pad": padding(node)}
    x, w = _image(node, 0), node.real(1, weights)
    node.finish(
        node.main("Conv", x, w, *_bias(node, 2, 0), group=group, **attributes), CHANNELS_FIRST
    )


def _transposed(node: Node) -> None:
    """Import TRANSPOSE_CONV, whose inputs are the output shape, weights, image and bias."""
    wanted = node.outputs[0].shape if node.value(0) is None else node.integers(0)
    attributes: dict[str, Any] = {"strides": strides(node), "auto_pad": padding(node)}
    sizes = [*node.shape(2)[1:3], *wanted[1:3]]
    if len(sizes) == 4 and all(isinstance(size, int) for size in sizes):
        (top, bottom), (left, right) = (
            _cropping(node, sizes[i], sizes[2 + i], node.size(1, 1 + i), strides(node)[i])
            for i in range(2)
        )
        attributes = {
            "strides": strides(node),
            "pads": [top, left, max(bottom, 0), max(right, 0)],
            "output_padding": [max(-bottom, 0), max(-right, 0)],
        }
    x, w = _image(node, 2), node.real(1, (3, 0, 1, 2))
    node.finish(node.main("ConvTranspose", x, w, *_bias(node, 3, 2), **attributes), CHANNELS_FIRST)


def _cropping(node: Node, size: int, output: int, kernel: int, stride: int) -> tuple[int, int]:
    """What is cut from each end of the full result: the padding of the opposite convolution."""
    spanned = (-(-output // stride) - 1) * stride + kernel
    before = 0 if padding(node) == "VALID" else max(0, spanned - output) // 2
    return before, stride * (size - 1) + kernel - before - output


def _fully_connected(node: Node) -> None:
    if node.option("WeightsFormat"):
        raise NotImplementedError("shuffled weights")
    x, depth = node.stored(0), node.size(1, 1)
    if not node.option("KeepNumDims") and node.shape(0)[1:] != (depth,):
        x = node.helper("Reshape", x, [-1, depth])
    _multiply(node, x, node.real(1, (1, 0)), node.size(1, 0))


def _batch_matmul(node: Node) -> None:
    def order(slot: int, swapped: bool) -> Order:
        rank = len(node.shape(slot))
        return (*range(rank - 2), rank - 1, rank - 2) if swapped else FILE_ORDER

    x, swapped = node.stored(0, order(0, node.option("AdjX"))), node.option("AdjY")
    w = node.real(1, order(1, swapped))
    if _is_hybrid(node, 0) and len(node.shape(1)) == 2:
        _multiply(node, x, w, node.size(1, 0 if swapped else 1))
    else:
        node.finish(node.main("MatMul", _dequantised(node, x), w))


def _multiply(node: Node, stored: str, matrix: str, columns: int) -> None:
    """Append a matrix product with its bias and activation, and make it the output."""
    hybrid, shape = _is_hybrid(node, 0), node.shape_of(stored)
    flattened = hybrid and len(shape) != 2
    x = node.helper("Flatten", stored, axis=len(shape) - 1) if flattened else stored
    y = node.main(
        "MatMul", _fake_quantised(node, x, 2) if hybrid else _dequantised(node, x), matrix
    )
    for bias in _bias(node, 2, 0):
        y = node.helper("Add", y, bias)
    y = node.activated(y)
    if flattened and all(isinstance(size, int) for size in shape):
        y = node.helper("Reshape", y, [*shape[:-1], columns])
    elif flattened:
        sizes = node.helper("Concat", node.helper("Shape", stored, end=-1), [columns], axis=0)
        y = node.helper("Reshape", y, sizes)
    node.set_output(node.quantised(y))


def _dequantised(node: Node, stored: str) -> str:
    return node.dequantised(stored, node.input(0).quantization, node.input(0).dtype)


def _is_hybrid(node: Node, slot: int) -> bool:
    """Whether the operator has float activations and quantised weights."""
    return node.input(slot).dtype == np.float32 and node.input(1).quantization is not None


def _image(node: Node, slot: int) -> str:
    """A convolution's input as real numbers in NCHW; dynamically quantised, if hybrid."""
    x = node.real(slot, CHANNELS_FIRST)
    return _fake_quantised(node, x, 4) if _is_hybrid(node, slot) else x


def _fake_quantised(node: Node, x: str, rank: int) -> str:
    """Quantise each image or row to 8 bits and back, as LiteRT's hybrid kernels do."""
    axes = node.constant(np.arange(1, rank))
    low = node.helper("Min", node.helper("ReduceMin", x, axes, keepdims=0), 0.0)
    high = node.helper("Max", node.helper("ReduceMax", x, axes, keepdims=0), 0.0)
    span = node.helper("Sub", high, low)
    scale = node.helper("Div", span, 255.0)
    scale = node.helper("Where", node.helper("Greater", span, 0.0), scale, 1.0)
    zero_point = node.helper("QuantizeLinear", node.helper("Neg", low), scale, axis=0)
    stored = node.helper("QuantizeLinear", x, scale, zero_point, axis=0)
    return node.helper("DequantizeLinear", stored, scale, zero_point, axis=0)


def _bias(node: Node, slot: int, image: int) -> list[str]:
    """The bias as real numbers, in a list that is empty if there is none.

    An integer bias has the accumulator's scale, whatever scale the file gives it.
    """
    if not node.has(slot):
        return []
    x, w, bias = node.input(image).quantization, node.input(1).quantization, node.input(slot)
    if x is None or w is None or bias.dtype.kind == "f":
        return [node.real(slot)]
    scales = np.array(x.scale, np.float32) * np.array(w.scale, np.float32)
    if bias.dtype != np.int32:  # 16-bit activations have 64-bit sums
        return [node.helper("Mul", node.cast(node.stored(slot), np.float32), scales)]
    steps = Quantization(scales.item(), 0) if w.axis is None else None
    steps = steps or Quantization(tuple(scales.tolist()), (0,) * len(scales), 0)
    return [node.dequantised(node.stored(slot), steps, bias.dtype)]


RULES: dict[str, Rule] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_matmul,
}
