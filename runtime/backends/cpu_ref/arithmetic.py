"""Arithmetic, comparisons, products and the common normalisations."""

import math
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper

from ...graph import Layer
from ...graph.operands import axis_of
from ..layerwise import Workload
from .kernel import Array, Kernels, always, widened


def _is_ordinary(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.isbuiltin == 1


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    return (a - np.fmod(a, b)) // b  # ONNX rounds towards zero, numpy downwards


def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    x = x if low is None else np.maximum(x, low.reshape(()))
    return x if high is None else np.minimum(x, high.reshape(()))


def _cast(layer: Layer) -> Workload | None:
    to = np.dtype(helper.tensor_dtype_to_np_dtype(layer.attributes["to"]))
    if to.kind == "O":
        return _to_text
    return (lambda x: _from_text(x, to).astype(to)) if _is_ordinary(to) else None


def _to_text(x: Array) -> Array:
    """Write numbers as onnxruntime does: a real one with eight digits."""
    if x.dtype.kind in "OU":
        return x
    names = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    form = "d" if x.dtype.kind in "biu" else ".8g"
    texts = (format(value, form) for value in widened(x).ravel().tolist())
    return np.array([names.get(text, text) for text in texts], object).reshape(x.shape)


def _from_text(x: Array, to: np.dtype[Any]) -> Array:
    return x.astype(np.float64 if to.kind in "bf" else to) if x.dtype.kind in "OU" else x


def _gemm(layer: Layer) -> Workload:
    get = layer.attributes.get

    def run(a: Array, b: Array, c: Array | None = None) -> Array:
        product = (a.mT if get("transA") and a.ndim > 1 else a) @ (b.T if get("transB") else b)
        product = product if get("alpha", 1) == 1 else product * get("alpha")
        if c is not None and get("beta", 1):
            product = product + c * get("beta", 1)
        return np.asarray(product, a.dtype)

    return run


def _softmax(layer: Layer) -> Workload:
    axis = layer.attributes.get("axis", -1)

    def run(x: Array) -> Array:
        wide = widened(x)
        powers = np.exp(wide - wide.max(axis, keepdims=True, initial=-np.inf))
        return np.asarray(powers / powers.sum(axis, keepdims=True), x.dtype)

    return run


def _layer_norm(layer: Layer) -> Workload:
    get = layer.attributes.get

    def run(x: Array, scale: Array, bias: Array | None = None) -> tuple[Array, ...]:
        wide, axes = widened(x), tuple(range(axis_of(get("axis", -1), x.ndim), x.ndim))
        count = math.prod(x.shape[axes[0] :])
        mean = wide.sum(axes, keepdims=True) / count
        centred = wide - mean
        variance = (centred * centred).sum(axes, keepdims=True) / count
        inverse = 1 / np.sqrt(variance + get("epsilon", 1e-5))
        y = centred * inverse * scale
        return np.asarray(y if bias is None else y + bias, x.dtype), mean, inverse

    return run


def _batch_norm(layer: Layer) -> Workload | None:
    epsilon = layer.attributes.get("epsilon", 1e-5)

    def run(x: Array, *parameters: Array) -> Array:
        scale, bias, mean, variance = (p.reshape(-1, *[1] * (x.ndim - 2)) for p in parameters)
        return np.asarray((x - mean) * (scale / np.sqrt(variance + epsilon)) + bias, x.dtype)

    return None if layer.attributes.get("training_mode") else run


def _lrn(layer: Layer) -> Workload:
    get, size = layer.attributes.get, layer.attributes["size"]

    def run(x: Array) -> Array:
        squares, channels = np.square(widened(x)), x.shape[1]
        total = np.zeros_like(squares)
        for shift in range(-min((size - 1) // 2, channels), min(size // 2, channels) + 1):
            first, end = max(0, shift), channels + min(0, shift)
            total[:, first - shift : end - shift] += squares[:, first:end]
        divisor = (get("bias", 1.0) + get("alpha", 1e-4) / size * total) ** get("beta", 0.75)
        return np.asarray(x / divisor, x.dtype)

    return run


_WITHOUT_ATTRIBUTES: dict[str, Workload] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Ceil": np.ceil,
    "Clip": _clip,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "MatMul": np.matmul,
    "Max": lambda *operands: reduce(np.maximum, operands),
    "Min": lambda *operands: reduce(np.minimum, operands),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Where": np.where,
}


KERNELS: Kernels = {
    **{op: always(workload) for op, workload in _WITHOUT_ATTRIBUTES.items()},
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Gemm": _gemm,
    "LayerNormalization": _layer_norm,
    "LRN": _lrn,
    "Softmax": _softmax,
}
