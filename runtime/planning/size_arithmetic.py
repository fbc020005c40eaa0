"""Works out, as a plan is made over symbols, the small tensors that follow from its sizes.

Such a tensor gets a `_formula`: an expression for each element. If it is of integers, no layer
need compute it.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends.cpu_ref import reference_workload
from ..graph import Layer, Tensor, Tensors
from ..graph.sizes import is_symbolic, larger, smaller

_MAX_VALUES = 64
"""A longer tensor is data, not a shape."""
_EXACT = {"int64": 1 << 62, "int32": 1 << 31, "float32": 1 << 23, "float64": 1 << 52}
"""Below these magnitudes a type's arithmetic is that of whole numbers."""
_MOVERS = {
    *("Concat", "Expand", "Flatten", "Gather", "Identity"),
    *("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}


class _Quotient(NamedTuple):
    """A float that is one whole number over another. It is followed only until it is rounded."""

    above: Any
    below: Any


class _NotFollowedError(Exception):
    """The layer's result cannot be written as a formula."""


def _truncated(a: Any, b: Any) -> Any:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _multiply(a: Any, b: Any) -> Any:
    whole, other = (b, a) if isinstance(a, float) else (a, b)
    if not isinstance(other, float):
        return a * b
    above, below = other.as_integer_ratio()
    return _Quotient(whole * above, below)


def _rounded(rounding: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    return lambda x: rounding(x.above, x.below) if isinstance(x, _Quotient) else x


_ON_WHOLE_NUMBERS: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *sizes: reduce(larger, sizes),
    "Min": lambda *sizes: reduce(smaller, sizes),
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, yes, no: yes if condition else no,
}
_ROUNDINGS = {
    "Ceil": _rounded(lambda a, b: -(-a // b)),
    "Floor": _rounded(operator.floordiv),
    "Cast": _rounded(_truncated),
}
_REDUCTIONS: dict[str, Callable[[Any], Any]] = {"ReduceProd": math.prod, "ReduceSum": sum}


def follow(layer: Layer, tensors: Tensors) -> Tensor | None:
    """The one output of an inferred layer, as a formula or a constant; None if it is neither."""
    if layer.domain or layer.writes != layer.outputs[:1]:
        return None
    result = tensors[layer.outputs[0]]
    if not result.is_static or is_symbolic(result.dims) or result.size > _MAX_VALUES:
        return None
    dtype = np.dtype(result.dtype)
    if dtype.name not in _EXACT and dtype.kind != "b":
        return None
    try:
        elements = _elements(layer, tensors, dtype)
    except (_NotFollowedError, ArithmeticError, IndexError, ValueError):
        return None
    if dtype.kind == "b":
        return Tensor.constant(np.array([*map(bool, elements)]).reshape(result.dims), True)
    if all(isinstance(x, int | float) for x in elements):
        return Tensor.constant(np.array(elements).astype(dtype).reshape(result.dims), True)
    limit = _EXACT[dtype.name]
    parts = (n for x in elements for n in (x if isinstance(x, _Quotient) else [x]))
    if dtype != np.int64 and not all(-limit < n < limit for n in parts):
        return None
    return Tensor(result.shape, dtype, per_plan=True, _formula=_objects(elements, result.dims))


def _elements(layer: Layer, tensors: Tensors, dtype: np.dtype[Any]) -> list[Any]:
    inputs, get = [tensors[name] for name in layer.reads], layer.attributes.get
    if layer.op in ("Shape", "Size") and inputs[0].is_static:
        shape = inputs[0].dims
        return [inputs[0].size] if layer.op == "Size" else list(shape[get("start") : get("end")])
    if all(tensor._formula is None for tensor in inputs):
        raise _NotFollowedError
    if layer.op in _MOVERS:
        return _moved(layer, tensors)
    if layer.op in _REDUCTIONS and dtype.kind == "i" and tensors[layer.outputs[0]].size == 1:
        return [_REDUCTIONS[layer.op](_known(inputs[0]).flat)]
    rows = zip(*(x.flat for x in np.broadcast_arrays(*map(_known, inputs))), strict=True)
    return [_element(layer, dtype, *row) for row in rows]


def _moved(layer: Layer, tensors: Tensors) -> list[Any]:
    """The elements that a layer picks from its data, found by running it on their positions."""
    count = len(layer.inputs) if layer.op == "Concat" else 1
    data = [tensors[name] for name in layer.inputs[:count]]
    if any(tensors[name].value is None for name in layer.inputs[count:] if name):
        raise _NotFollowedError
    controls = [tensors[name].value if name else None for name in layer.inputs[count:]]
    elements: list[Any] = []
    positions = []
    for tensor in data:
        known = _known(tensor)
        positions.append(np.arange(len(elements), len(elements) + known.size).reshape(known.shape))
        elements.extend(known.flat)
    picks = reference_workload(layer, tensors)(*positions, *controls)
    return [elements[i] for i in np.ravel(picks)]


def _element(layer: Layer, dtype: np.dtype[Any], *operands: Any) -> Any:
    """One element of an elementwise layer. Its operands are whole numbers, or else fractions."""
    op, is_float = layer.op, dtype.kind == "f"
    has_quotient = any(isinstance(x, _Quotient) for x in operands)
    fractions = sum(isinstance(x, float) for x in operands)
    if op in _ROUNDINGS and not fractions:
        if op == "Cast" and dtype.kind != "i" and has_quotient:
            raise _NotFollowedError
        return _ROUNDINGS[op](*operands)
    if op == "Mul" and not has_quotient and fractions < 2:
        return _multiply(*operands)
    if has_quotient or fractions:
        raise _NotFollowedError
    if op == "Div" and operands[1]:
        return _Quotient(*operands) if is_float else _truncated(*operands)
    if op == "Mod" and not is_float:
        a, b = operands
        return a - _truncated(a, b) * b if layer.attributes.get("fmod") else a % b
    if op in _ON_WHOLE_NUMBERS:
        return _ON_WHOLE_NUMBERS[op](*operands)
    raise _NotFollowedError


def _known(tensor: Tensor) -> NDArray[np.object_]:
    """A formula, or a small constant in the same form: a float that is whole becomes an int."""
    if tensor._formula is not None:
        return tensor._formula
    if tensor.value is None or tensor.size > _MAX_VALUES or tensor.value.dtype.kind not in "bif":
        raise _NotFollowedError
    numbers = tensor.value.ravel().tolist()
    whole = [int(x) if isinstance(x, float) and x.is_integer() else x for x in numbers]
    return _objects(whole, tensor.dims)


def _objects(elements: list[Any], shape: tuple[int, ...]) -> NDArray[np.object_]:
    return np.fromiter(elements, object, len(elements)).reshape(shape)
