"""Reductions, running totals, and the normalisations that stand on them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ...graph import Layer
from ...graph.operands import axes_of, axis_of
from ..layerwise import Workload
from .kernel import Array, Kernels, always, widened

Axes = tuple[int, ...]


def _limits(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _sum(x: Array, axes: Axes) -> Any:
    return x.sum(axes, keepdims=True)


def _mean(x: Array, axes: Axes) -> Any:
    return _sum(x, axes) / max(1, math.prod(x.shape[axis] for axis in axes))


def _max(x: Array, axes: Axes) -> Any:
    return x.max(axes, keepdims=True, initial=_limits(x.dtype)[0])


def _log_sum_exp(x: Array, axes: Axes) -> Any:
    if not axes:
        return x
    x = x.astype(np.float64) if x.dtype.kind in "iu" else x
    top = _max(x, axes)
    top = np.where(np.isfinite(top), top, 0)
    return np.log(_sum(np.exp(x - top), axes)) + top


_REDUCTIONS: dict[str, Callable[[Array, Axes], Any]] = {
    "L1": lambda x, axes: _sum(abs(x), axes),
    "L2": lambda x, axes: np.sqrt(_sum(np.square(x, dtype=np.result_type(x, 1.0)), axes)),
    "LogSum": lambda x, axes: np.log(_sum(x, axes)),
    "LogSumExp": _log_sum_exp,
    "Max": _max,
    "Mean": _mean,
    "Min": lambda x, axes: x.min(axes, keepdims=True, initial=_limits(x.dtype)[1]),
    "Prod": lambda x, axes: x.prod(axes, keepdims=True),
    "Sum": _sum,
    "SumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reduce(formula: Callable[[Array, Axes], Any], layer: Layer) -> Workload:
    get = layer.attributes.get

    def run(x: Array, given: Array | None = None) -> Array:
        listed = [] if given is None else given.ravel().tolist()
        if not listed and not get("noop_with_empty_axes"):
            listed = list(range(x.ndim))
        axes = tuple({axis_of(axis, x.ndim) for axis in listed})
        y = np.asarray(formula(widened(x), axes)).astype(x.dtype, copy=False)
        return y if get("keepdims", 1) else y.squeeze(axes)

    return run


def _arg_extreme(find: Callable[..., Any], layer: Layer) -> Workload:
    axis, keep = layer.attributes.get("axis", 0), bool(layer.attributes.get("keepdims", 1))
    if layer.attributes.get("select_last_index"):
        return lambda x: x.shape[axis] - 1 - find(np.flip(widened(x), axis), axis, keepdims=keep)
    return lambda x: find(widened(x), axis, keepdims=keep)


def _running(combine: np.ufunc, layer: Layer) -> Workload:
    """The kernel of CumSum and CumProd."""
    way = -1 if layer.attributes.get("reverse") else 1

    def run(x: Array, axis: Array) -> Array:
        y = combine.accumulate(np.moveaxis(widened(x), axis.item(), -1)[..., ::way], -1)
        if layer.attributes.get("exclusive"):
            y = np.roll(y, 1, -1)
            y[..., :1] = combine.identity
        return np.moveaxis(y[..., ::way], -1, axis.item()).astype(x.dtype, copy=False)

    return run


def _log_softmax(layer: Layer) -> Workload:
    def run(x: Array) -> Array:
        axes = (layer.attributes.get("axis", -1),)
        shifted = widened(x) - _max(widened(x), axes)
        # The largest term is 1. Summed with the others, it would swallow the small ones.
        is_top = shifted == 0
        rest = _sum(np.exp(shifted) - is_top, axes) + (_sum(is_top, axes) - 1).astype(shifted.dtype)
        return np.asarray(shifted - np.log1p(rest), x.dtype)

    return run


def _hardmax(layer: Layer) -> Workload:
    def run(x: Array) -> Array:
        y, axis = np.zeros(x.shape, x.dtype), layer.attributes.get("axis", -1)
        if x.size:
            np.put_along_axis(y, widened(x).argmax(axis, keepdims=True), 1, axis)
        return y

    return run


def _group_norm(layer: Layer) -> Workload:
    """The kernel of GroupNormalization and InstanceNormalization."""
    get = layer.attributes.get

    def run(x: Array, scale: Array, bias: Array) -> Array:
        if not x.size:
            return x
        rows = widened(x).reshape(len(x) * get("num_groups", x.shape[1]), -1)
        centred = rows - _mean(rows, (1,))
        centred /= np.sqrt(_mean(centred * centred, (1,)) + get("epsilon", 1e-5))
        y = centred.reshape(*x.shape[:2], -1) * scale[:, None] + bias[:, None]
        return np.asarray(y.reshape(x.shape), x.dtype)

    return run


def _rms_norm(layer: Layer) -> Workload:
    get = layer.attributes.get

    def run(x: Array, scale: Array) -> Array:
        wide, axes = widened(x), tuple(range(axis_of(get("axis", -1), x.ndim), x.ndim))
        y = wide / np.sqrt(_mean(wide * wide, axes) + get("epsilon", 1e-5)) * widened(scale)
        return np.asarray(y, scale.dtype)

    return run


def _lp_norm(layer: Layer) -> Workload:
    norm_of = _REDUCTIONS[f"L{layer.attributes.get('p', 2)}"]

    def run(x: Array) -> Array:
        norm = norm_of(widened(x), (layer.attributes.get("axis", -1),))
        return np.asarray(widened(x) / np.where(norm == 0, 1, norm), x.dtype)

    return run


def _mean_variance_norm(layer: Layer) -> Workload:
    def run(x: Array) -> Array:
        axes = tuple(axes_of(layer.attributes.get("axes", (0, 2, 3)) or range(x.ndim), x.ndim))
        centred = widened(x) - _mean(widened(x), axes)
        spread = np.sqrt(_mean(centred * centred, axes))
        return np.asarray(centred / (spread + layer.attributes.get("epsilon", 1e-9)), x.dtype)

    return run


def _global_lp_pool(layer: Layer) -> Workload:
    p = layer.attributes.get("p", 2)
    return lambda x: (_sum(abs(widened(x)) ** p, (*range(2, x.ndim),)) ** (1 / p)).astype(x.dtype)


def _einsum(layer: Layer) -> Workload:
    equation = layer.attributes["equation"].replace(" ", "")
    return lambda *xs: np.asarray(
        np.einsum(equation, *map(widened, xs), optimize=True), xs[0].dtype
    )


KERNELS: Kernels = {
    **{f"Reduce{kind}": partial(_reduce, formula) for kind, formula in _REDUCTIONS.items()},
    "ArgMax": partial(_arg_extreme, np.argmax),
    "ArgMin": partial(_arg_extreme, np.argmin),
    "CumProd": partial(_running, np.multiply),
    "CumSum": partial(_running, np.add),
    "Det": always(lambda x: np.asarray(np.linalg.det(widened(x)), x.dtype)),
    "Einsum": _einsum,
    "GlobalLpPool": _global_lp_pool,
    "GroupNormalization": _group_norm,
    "Hardmax": _hardmax,
    "InstanceNormalization": _group_norm,
    "LogSoftmax": _log_softmax,
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "RMSNormalization": _rms_norm,
}
