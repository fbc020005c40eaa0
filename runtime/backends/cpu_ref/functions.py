"""Activations and the other functions of single values, worked in float32 or wider."""

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np
from onnx import helper

from ...graph import Layer
from ..layerwise import Workload
from .kernel import Array, Kernels, always, widened

_ERF_STEPS, _ERF_END = 512, 6
"""erf is tabulated at so many points a unit, up to where it is 1 in double precision."""


@cache
def _erf_series() -> Array:
    """The first five terms of erf's Taylor series at each tabulated point."""
    x = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    slope = 2 / math.sqrt(math.pi) * np.exp(-x * x)
    hermite = (1, -x, (2 * x * x - 1) / 3, (3 - 2 * x * x) * x / 6)
    return np.array([[math.erf(point) for point in x], *(slope * term for term in hermite)])


def erf(x: Array) -> Any:
    size = np.minimum(abs(x), _ERF_END)
    steps = np.rint(np.nan_to_num(size) * _ERF_STEPS)
    places, rest = steps.astype(np.intp), size - steps / _ERF_STEPS
    terms = _erf_series()[: 5 if x.dtype.itemsize > 4 else 3].astype(rest.dtype)
    return np.copysign(reduce(lambda y, term: y * rest + term.take(places), terms[::-1], 0), x)


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _softplus(x: Array) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _elu(x: Array, alpha: float) -> Any:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def _gelu(x: Array, approximate: str) -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * (1 + erf(x * math.sqrt(0.5)))


def _shrink(x: Array, lambd: float, bias: float) -> Any:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


def _function(formula: Callable[..., Any], **defaults: Any) -> Callable[[Layer], Workload]:
    """A kernel maker for `formula(x, *attributes)`, whose result has the type of x."""

    def prepare(layer: Layer) -> Workload:
        values = [layer.attributes.get(name, default) for name, default in defaults.items()]
        return lambda x: np.asarray(formula(widened(x), *values)).astype(x.dtype, copy=False)

    return prepare


def _power(x: Array, power: Array) -> Array:
    if x.dtype.kind in "iu" and power.dtype.kind in "iu":
        # A negative power is a fraction, which is cut to 0, unless the base is 1 or -1.
        whole = np.power(x, np.where(power < 0, power & 1, power).astype(x.dtype))
        return np.where((power < 0) & (abs(x) != 1), 0, whole).astype(x.dtype)
    if power.size == 1 and power.ndim <= x.ndim and power.item() in (2, 3):
        return np.asarray(reduce(np.multiply, [widened(x)] * int(power.item())), x.dtype)
    return np.asarray(np.power(widened(x), widened(power))).astype(x.dtype, copy=False)


def _total(*terms: Array) -> Any:
    return reduce(np.add, map(widened, terms))


def _is_inf(layer: Layer) -> Workload:
    up, down = (bool(layer.attributes.get(f"detect_{x}", 1)) for x in ("positive", "negative"))
    return lambda x: (up & (widened(x) == np.inf)) | (down & (widened(x) == -np.inf))


def _bit_shift(layer: Layer) -> Workload:
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[layer.attributes["direction"]]


def _bit_cast(layer: Layer) -> Workload:
    to = helper.tensor_dtype_to_np_dtype(layer.attributes["to"])
    return lambda x: x.view(to)


_PLAIN: dict[str, Callable[[Array], Any]] = {
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan")},
    **{f"A{name}h": getattr(np, f"arc{name}h") for name in ("cos", "sin", "tan")},
    **{op: getattr(np, op.lower()) for op in ("Cos", "Cosh", "Expm1", "Log1p", "Sign")},
    **{op: getattr(np, op.lower()) for op in ("Sin", "Sinh", "Tan")},
    "Erf": erf,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Mish": lambda x: x * np.tanh(_softplus(x)),
    "Round": np.rint,
    "Sigmoid": sigmoid,
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
}

KERNELS: Kernels = {
    **{op: _function(formula) for op, formula in _PLAIN.items()},
    "BitCast": _bit_cast,
    "BitShift": _bit_shift,
    "BitwiseAnd": always(np.bitwise_and),
    "BitwiseNot": always(np.invert),
    "BitwiseOr": always(np.bitwise_or),
    "BitwiseXor": always(np.bitwise_xor),
    "Celu": _function(lambda x, alpha: alpha * _elu(x / alpha, 1), alpha=1.0),
    "Elu": _function(_elu, alpha=1.0),
    "Gelu": _function(_gelu, approximate="none"),
    "HardSigmoid": _function(lambda x, a, b: np.clip(a * x + b, 0, 1), alpha=0.2, beta=0.5),
    "IsInf": _is_inf,
    "IsNaN": always(lambda x: np.isnan(widened(x))),
    "LeakyRelu": _function(lambda x, alpha: np.where(x < 0, alpha * x, x), alpha=0.01),
    "Mean": always(lambda *xs: np.asarray(_total(*xs) / len(xs), xs[0].dtype)),
    "Mod": lambda layer: np.fmod if layer.attributes.get("fmod") else np.mod,
    "Pow": always(_power),
    "PRelu": always(lambda x, slope: np.where(x < 0, x * slope, x)),
    "Selu": _function(
        lambda x, alpha, gamma: gamma * _elu(x, alpha), alpha=1.6732631922, gamma=1.0507010221
    ),
    "Shrink": _function(_shrink, lambd=0.5, bias=0.0),
    "Sum": always(lambda *xs: np.asarray(_total(*xs), xs[0].dtype)),
    "Swish": _function(lambda x, alpha: x * sigmoid(alpha * x), alpha=1.0),
    "ThresholdedRelu": _function(lambda x, alpha: np.where(x > alpha, x, 0), alpha=1.0),
    "Xor": always(np.logical_xor),
}
