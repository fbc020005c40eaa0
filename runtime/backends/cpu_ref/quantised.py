"""Conversions between real and quantised tensors, and the exact arithmetic of the 8-bit layers."""

from functools import partial
from typing import Any

import numpy as np

from ...graph import Layer, Tensor, Window
from ...graph import quantised as formulas
from ...graph.rounding import Grid, multiply_fixed
from ..layerwise import Workload
from . import onnx_reference, windows
from .kernel import Array, Kernels, always, widened


def _along(parameter: Array, axis: int, rank: int) -> Array:
    """Reshape a per-tensor or per-axis parameter so that it broadcasts along `axis`."""
    after = rank - 1 - axis % rank if parameter.size > 1 else -1
    return parameter.reshape(() if after < 0 else (-1, *[1] * after))


def _round_to(dtype: np.dtype[Any], steps: Array, zero_point: Any) -> Array:
    limits = np.iinfo(dtype)
    stored = np.fmin(np.fmax(np.rint(steps) + zero_point, limits.min), limits.max)
    return np.asarray(stored).astype(dtype)


def _dynamic(x: Array, per_item: bool = False) -> tuple[Array, Array, Array]:
    """Run DynamicQuantizeLinear; with `per_item`, for each index of the first axis by itself."""
    axes, byte = tuple(range(per_item, x.ndim)), np.dtype(np.uint8)
    low, high = (bound.reduce(x, axes, initial=0) for bound in (np.fmin, np.fmax))
    scale = np.where(high > low, (high - low) / np.float32(255), np.float32(1))
    zero_point = _round_to(byte, -low / scale, 0)
    spread = partial(_along, axis=0, rank=x.ndim)
    return _round_to(byte, x / spread(scale), spread(zero_point)), scale, zero_point


def _quantise(layer: Layer) -> Workload | None:
    axis, get = layer.attributes.get("axis", 1), layer.attributes.get
    if any(map(get, ("block_size", "output_dtype", "precision"))) or not get("saturate", 1):
        return None

    def run(x: Array, scale: Array, zero_point: Array | None = None) -> Any:
        zero_point = np.zeros((), np.uint8) if zero_point is None else zero_point
        if zero_point.dtype.kind not in "iu":
            return _on_onnx_reference(layer, x, scale, zero_point)
        spread = partial(_along, axis=axis, rank=x.ndim)
        return _round_to(zero_point.dtype, x / spread(scale), spread(zero_point).astype(np.float32))

    return run


def _dequantise(layer: Layer) -> Workload | None:
    axis, get = layer.attributes.get("axis", 1), layer.attributes.get

    def run(x: Array, scale: Array, zero_point: Array | None = None) -> Array:
        spread = partial(_along, axis=axis, rank=x.ndim)
        steps = x.astype(np.float32)
        if zero_point is not None:
            steps -= spread(zero_point.astype(np.float32))
        return np.asarray(steps * spread(scale), scale.dtype)

    return None if get("block_size") or get("output_dtype") else run


def _on_onnx_reference(layer: Layer, *operands: Array) -> Any:
    """Run the layer on `onnx.reference`, which has the 4-bit and small floating-point types."""
    tensors = dict(zip(layer.inputs, map(Tensor.constant, operands), strict=True))
    return onnx_reference.workload(layer, tensors)(*operands)


def _sums(multiply: Any, x: Array, w: Array, x_zero: Any, w_zero: Any) -> Array:
    """The int32 product of two operands less their zero points.

    It is computed in float64, which is exact here and has a fast matrix product.
    """
    steps = (v.astype(np.float64) - (0 if z is None else z) for v, z in ((x, x_zero), (w, w_zero)))
    return np.asarray(multiply(*steps)).astype(np.int64).astype(np.int32)


def _matmul_integer(x: Array, w: Array, x_zero: Any = None, w_zero: Any = None) -> Array:
    per_row = x_zero is not None and x_zero.ndim == 1 and x.ndim > 1
    return _sums(np.matmul, x, w, x_zero[:, None] if per_row else x_zero, w_zero)


def _conv_integer(layer: Layer) -> Workload:
    convolve = windows.KERNELS["Conv"](layer)

    def run(x: Array, w: Array, x_zero: Any = None, w_zero: Any = None) -> Array:
        return _sums(convolve, x, w, x_zero, None if w_zero is None else _along(w_zero, 0, w.ndim))

    return run


def _linear(layer: Layer) -> Workload:
    """The kernel of QLinearConv and QLinearMatMul, for scales that are not constants."""
    is_conv = layer.op == "QLinearConv"
    sum_up = _conv_integer(layer) if is_conv else _matmul_integer

    def run(*operands: Any) -> Array:
        x, x_scale, x_zero, w, w_scale, w_zero, scale, zero = operands[:8]
        bias = operands[8] if len(operands) > 8 else None
        sums = sum_up(x, w, x_zero, w_zero)
        if is_conv:
            w_scale = _along(w_scale, 1, sums.ndim)
            sums = sums if bias is None else sums + _along(bias, 1, sums.ndim)
        elif x_scale.ndim == 1:
            x_scale = _along(x_scale, -2, x.ndim)
        factor = widened(x_scale) * widened(w_scale) / widened(scale).reshape(())
        return _round_to(zero.dtype, sums.astype(np.float32) * factor, zero.reshape(()))

    def run_any(*operands: Array) -> Any:
        is_whole = all(operands[slot].dtype.kind in "iu" for slot in (0, 3, 7))
        return run(*operands) if is_whole else _on_onnx_reference(layer, *operands)

    return run_any


def _product(op: str, layer: Layer) -> Workload | None:
    """The kernel of a quantised product; None for a float32 result, which its parts compute."""
    result: Grid | None = layer.attributes.get("result")
    multiply = np.matmul if op == "MatMul" else windows.KERNELS[op](layer)

    def run(x: Array, w: Array, bias: Any, residual: None, scale: Any, zero_point: Any) -> Array:
        w_zero = _along(layer.attributes["weight_zero"], formulas.CHANNEL_AXIS[op], w.ndim)
        sums = _sums(multiply, x, w, zero_point, w_zero)
        if result is None:
            return sums
        spread = partial(_along, axis=-1 if op == "MatMul" else 1, rank=sums.ndim)
        biased = (sums if bias is None else sums + spread(bias)).astype(np.float32)
        return result.saturate(np.rint(biased * spread(formulas.product_multipliers(layer, scale))))

    return run if result or not layer.input(formulas.SCALE) else None


def _steps(x: Array, grid: Grid) -> Array:
    return x.astype(np.int64) - grid.zero_point


def _binary(layer: Layer) -> Workload:
    function, result = layer.attributes["function"], layer.attributes["result"]

    def run(*stored: Array) -> Any:
        a, b = map(_steps, stored, layer.attributes["operands"])
        alone, together = formulas.scale_ratios(layer)
        if function == "Mul":
            return result.saturate(np.rint((a * b).astype(np.float32) * together))
        if function == "PRelu":
            negative = multiply_fixed(a * b, float(together))
            return result.saturate(np.where(a < 0, negative, multiply_fixed(a, float(alone))))
        first, second, shift = formulas.sum_multipliers(layer)
        return result.saturate((a * first + b * second + (1 << shift >> 1)) >> shift)

    return run


def _pool(layer: Layer) -> Workload:
    result: Grid = layer.attributes["result"]

    def run(x: Array) -> Array:
        window = Window.of(layer, x.shape[2:])
        if layer.attributes["function"] == "MaxPool":
            y = windows.pooled(x, window, np.maximum, np.iinfo(x.dtype).min)
        else:
            counts = np.maximum(windows.tap_counts(window, x.shape[2:]), 1)
            sums = windows.pooled(x.astype(np.int64), window, np.add, 0)
            y = np.sign(sums) * ((abs(sums) + counts // 2) // counts)
        return np.asarray(np.clip(y, result.low, result.high), x.dtype)

    return run


def _mean(layer: Layer) -> Workload:
    get, result = layer.attributes.__getitem__, layer.attributes["result"]

    def run(x: Array) -> Array:
        sums = _steps(x, get("operand")).sum(get("axes"), keepdims=bool(get("keepdims")))
        y = sums.astype(np.float32) * formulas.mean_multiplier(layer, x.shape) + result.zero_point
        return np.asarray(np.clip(np.rint(y), result.low, result.high), result.dtype)

    return run


def _resize(layer: Layer) -> Workload:
    bits = formulas.RESIZE_BITS

    def run(x: Array) -> Array:
        y = x.astype(np.int64)
        for axis, wanted in enumerate(layer.attributes["sizes"], 2):
            lower, upper, weight = formulas.resize_taps(
                layer.attributes["mode"], x.shape[axis], wanted
            )
            weight = weight.reshape(-1, *[1] * (3 - axis))
            y = y.take(lower, axis) * ((1 << bits) - weight) + y.take(upper, axis) * weight
        return ((y + (1 << 2 * bits - 1)) >> 2 * bits).astype(x.dtype)

    return run


KERNELS: Kernels = {
    **{f"Quantised{op}": partial(_product, op) for op in ("Conv", "ConvTranspose", "MatMul")},
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantise,
    "MatMulInteger": always(_matmul_integer),
    "QLinearConv": _linear,
    "QLinearMatMul": _linear,
    "QuantizeLinear": _quantise,
    "DynamicQuantizeLinear": always(_dynamic),
    "QuantisedBinary": _binary,
    "QuantisedLookup": lambda layer: lambda x: layer.attributes["table"][x.view(np.uint8)],
    "QuantisedMean": _mean,
    "QuantisedPool": _pool,
    "QuantisedRanges": always(partial(_dynamic, per_item=True)),
    "QuantisedResize": _resize,
}
