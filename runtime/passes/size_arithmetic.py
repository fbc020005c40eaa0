"""Works out, as a plan is made over symbols, the small tensors that follow from its sizes.

Such a tensor gets a `formula`. One of integers then needs no layer to compute it.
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
_MOVERS = [
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
]


class _Quotient(NamedTuple):
    """A float that is one whole number over another. It is followed only until it is rounded."""

    above: Any
    below: Any


class _NotFollowedError(Exception):
    pass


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
        moved = len(inputs) if layer.op == "Concat" else 1
        controls = [tensors[name].value if name else None for name in layer.inputs[moved:]]
        if any(tensor.value is None for tensor in inputs[moved:]):
            raise _NotFollowedError
        places = np.cumsum([0, *(tensor.size for tensor in inputs[:moved])])
        numbered = [
            places[i] + np.arange(x.size).reshape(x.dims) for i, x in enumerate(inputs[:moved])
        ]
        pool = [x for tensor in inputs[:moved] for x in _known(tensor).flat]
        picks = reference_workload(layer, tensors)(*map(np.asarray, numbered), *controls)
        return [pool[i] for i in np.ravel(picks)]
    if layer.op in _REDUCTIONS and dtype.kind == "i" and tensors[layer.outputs[0]].size == 1:
        return [_REDUCTIONS[layer.op](_known(inputs[0]).flat)]
    rows = zip(*(x.flat for x in np.broadcast_arrays(*map(_known, inputs))), strict=True)
    return [_element(layer, dtype, *row) for row in rows]


def _element(layer: Layer, dtype: np.dtype[Any], *operands: Any) -> Any:
    """One element of an elementwise layer."""
    op, is_float = layer.op, dtype.kind == "f"
    if op in _ROUNDINGS and not isinstance(operands[0], float):
        if op != "Cast" or dtype.kind == "i" or not isinstance(operands[0], _Quotient):
            return _ROUNDINGS[op](*operands)
    elif any(isinstance(x, _Quotient) for x in operands):
        pass
    elif op == "Mul" and sum(isinstance(x, float) for x in operands) < 2:
        return _multiply(*operands)
    elif any(isinstance(x, float) for x in operands):
        pass
    elif op == "Div" and operands[1]:
        return _Quotient(*operands) if is_float else _truncated(*operands)
    elif op == "Mod" and not is_float:
        a, b = operands
        return a - _truncated(a, b) * b if layer.attributes.get("fmod") else a % b
    elif op in _ON_WHOLE_NUMBERS:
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
