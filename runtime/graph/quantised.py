"""The fused operators on 8-bit tensors: their shapes, and the constants of their arithmetic.

Their parts define them to within one quantisation step. The formulas here fix the rounding, which
is that of LiteRT's default kernels. Every backend that takes them must give the same bits.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .layer import Layer
from .rounding import Grid
from .shape_rules import SHAPE_RULES
from .sizes import broadcast_shapes
from .tensor import Shape, Tensors

BIAS, RESIDUAL, SCALE, ZERO_POINT = range(2, 6)
"""The optional input slots of a product."""

CHANNEL_AXIS = {"Conv": 0, "ConvTranspose": 1, "MatMul": -1}
"""Which axis of a product's weights runs along its output channels."""

RESIZE_BITS = 11

_Rule = Callable[[Layer, Tensors], list[Shape] | None]


def _product(op: str, layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """QuantisedConv, QuantisedConvTranspose and QuantisedMatMul.

    The inputs are (x, w, bias?, residual?, scale?, zero_point?), of which the last two are x's: one
    value, or one for each row (MatMul) or image. The attributes are the plain operator's, with
    `weight_scale` and `weight_zero`, one an output channel. With

        sums = op(x - zero_point, w - weight_zero)

    the result is, in float32 arithmetic,

    - given the attribute `result`, 8 bits: round((sums + bias) * product_multipliers);
    - else given a scale, float32: activation(sums * (scale * weight_scale) + bias + residual);
    - else the int32 sums.
    """
    x, w = (tensors[name].dims for name in layer.inputs[:2])
    if op == "MatMul" and (len(w) < 2 or (len(w) > 2 and x[:-2] != w[:-2])):
        return None
    (shape,) = SHAPE_RULES[op](layer, [x, w], tensors) or [()]
    channels, items = (w[-1], math.prod(x[:-1])) if op == "MatMul" else (shape[1], x[0])
    allowed: dict[int, list[Shape]] = {
        BIAS: [(channels,)],
        RESIDUAL: [shape],
        SCALE: [(), (1,), (items,)],
        ZERO_POINT: [(), (1,), (items,)],
    }
    fits = all(not layer.input(i) or tensors[layer.inputs[i]].dims in allowed[i] for i in allowed)
    per_channel = layer.attributes["weight_scale"].size, layer.attributes["weight_zero"].size
    return [shape] if fits and {*per_channel} <= {1, channels} and 0 not in (*x, *w) else None


def product_multipliers(layer: Layer, scale: NDArray[np.float32]) -> NDArray[np.float32]:
    """The factors that requantise a product's sums to its 8-bit result, given the input scale."""
    result: Grid = layer.attributes["result"]
    return np.asarray(scale * layer.attributes["weight_scale"] / result.scale)


def _binary(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """QuantisedBinary(a, b), with the attributes `function`, `operands` (two Grids) and `result`.

    With a and b in steps from their zero points:

    - Add, Sub: (a * first + b * second + half) >> shift, from `sum_multipliers`;
    - Mul: round(a * b * (scale_a * scale_b / scale_result)), in float32;
    - PRelu: `multiply_fixed` of a, or of a * b where a is negative.
    """
    return [broadcast_shapes(*(tensors[name].dims for name in layer.inputs))]


def sum_multipliers(layer: Layer) -> tuple[int, int, int]:
    """The factors of a sum's two operands, the larger with 21 bits, and the shift to undo that."""
    ratios = [
        grid.scale / layer.attributes["result"].scale for grid in layer.attributes["operands"]
    ]
    shift = 21 - math.frexp(max(ratios))[1]
    first, second = (round(float(ratio) * 2.0**shift) for ratio in ratios)
    return first, -second if layer.attributes["function"] == "Sub" else second, shift


def scale_ratios(layer: Layer) -> tuple[np.float32, np.float32]:
    """The factors that requantise a binary layer's first operand, and the product of both."""
    (a, b), result = layer.attributes["operands"], layer.attributes["result"]
    return a.scale / result.scale, a.scale * b.scale / result.scale


def _lookup(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """QuantisedLookup(x) = table[x's byte], with the 256 values in the attribute `table`."""
    return [tensors[layer.inputs[0]].dims]


def _pool(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """QuantisedPool(x), with `function` (AveragePool or MaxPool), its attributes, and `result`.

    The input is on the result's scale. An average leaves padding out, and is taken of the stored
    values, with halves rounded away from zero.
    """
    shapes = SHAPE_RULES["MaxPool"](layer, [tensors[layer.inputs[0]].dims], tensors)
    return shapes and shapes[:1]


def _mean(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """QuantisedMean(x), with the attributes `axes`, `keepdims`, `operand` and `result`.

    It is round(sum of steps * mean_multiplier + the result's zero point), in float32.
    """
    x = tensors[layer.inputs[0]].dims
    axes, keep = layer.attributes["axes"], layer.attributes["keepdims"]
    if not 0 < math.prod(x[axis] for axis in axes) < 1 << 23:
        return None
    return [tuple(1 if i in axes else size for i, size in enumerate(x) if keep or i not in axes)]


def mean_multiplier(layer: Layer, shape: Shape) -> np.float32:
    """The factor that turns a QuantisedMean's sum into its result, for an input of `shape`."""
    count = math.prod(shape[axis] for axis in layer.attributes["axes"])
    operand, result = layer.attributes["operand"], layer.attributes["result"]
    return np.float32(operand.scale / result.scale * (np.float32(1) / np.float32(count)))


def _resize(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """QuantisedResize(x): bilinear, to the two `sizes`, with Resize's transformation `mode`.

    The stored values are mixed by the weights of `resize_taps`, and halves are rounded up.
    """
    x, sizes = tensors[layer.inputs[0]].dims, layer.attributes["sizes"]
    return [(*x[:2], *sizes)] if len(x) == 4 and min(*x, *sizes) > 0 else None


def resize_taps(mode: str, size: int, wanted: int) -> NDArray[np.int64]:
    """The bilinear taps along one axis, as three rows: lower index, upper index, upper weight."""
    less, half = mode == "align_corners" and wanted > 1, np.float32(0.5)
    step = np.float32(size - less) / np.float32(wanted - less)
    places: NDArray[Any] = np.arange(wanted, dtype=np.float32) * step
    if mode == "half_pixel":
        places += half * step - half
    places = np.clip(places.astype(float), 0, size - 1)  # float32 could round the bound up
    lower = np.floor(places)
    weights = np.rint((places - lower) * (1 << RESIZE_BITS))
    return np.array([lower, np.minimum(lower + 1, size - 1), weights], np.int64)


def _per_item(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """QuantisedRanges(x) is DynamicQuantizeLinear for each index along x's first axis by itself."""
    x = tensors[layer.inputs[0]].dims
    return [x, x[:1], x[:1]]


def rounds_state(layer: Layer) -> bool:
    """Whether an LSTM puts its hidden state through DynamicQuantizeLinear before each product."""
    return layer.source_op == "DynamicQuantizeLSTM"


QUANTISED_RULES: dict[str, _Rule] = {
    **{f"Quantised{op}": partial(_product, op) for op in ("Conv", "ConvTranspose", "MatMul")},
    "QuantisedBinary": _binary,
    "QuantisedLookup": _lookup,
    "QuantisedPool": _pool,
    "QuantisedMean": _mean,
    "QuantisedResize": _resize,
    "QuantisedRanges": _per_item,
}
