"""Import rules for TFLite's elementwise operators."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Quantization
from . import lookup_tables
from .node import Node, Rule, onnx_type

_Formula = Callable[..., str]
"""Takes the node and its inputs as real numbers, and gives the result."""


def _rule(formula: _Formula, node: Node) -> None:
    slots = range(node.input_count)
    order = node.order(*slots)
    node.finish(formula(node, *(node.real(slot, order) for slot in slots)), order)


def _on_stored(formula: _Formula, node: Node) -> None:
    """Import an operator that takes no notice of scales."""
    order = node.order(0, 1)
    node.set_output(formula(node, node.stored(0, order), node.stored(1, order)), order)


def _plain(op: str, node: Node, *operands: str) -> str:
    return node.main(op, *operands)


def _clip(low: float, high: float, node: Node, x: str) -> str:
    return node.main("Clip", x, *node.bounds(x, low, high))


def _gelu(node: Node, x: str) -> str:
    return node.main("Gelu", x, approximate="tanh" if node.option("Approximate") else "none")


def _squared_difference(node: Node, a: str, b: str) -> str:
    difference = node.main("Sub", a, b)
    return node.helper("Mul", difference, difference)


def _total(node: Node, *terms: str) -> str:
    if node.dtype_of(terms[0]).kind == "f":  # ONNX's Sum takes no integers
        return node.main("Sum", *terms)
    return reduce(partial(node.helper, "Add"), terms[2:], node.main("Add", *terms[:2]))


def _floor_divide(node: Node, a: str, b: str) -> str:
    """Divide what is left without the remainder: `a / b` could round up to a whole number."""
    quotient = node.main("Div", node.helper("Sub", a, _remainder(node, node.helper, a, b)), b)
    return node.helper("Round", quotient) if node.dtype_of(a).kind == "f" else quotient


def _floor_modulo(node: Node, a: str, b: str) -> str:
    return _remainder(node, node.main, a, b)


def _remainder(node: Node, append: Callable[..., str], a: str, b: str) -> str:
    """The exact remainder, with the sign of `b`. For floats, ONNX's Mod has the sign of `a`."""
    if node.dtype_of(a).kind != "f":
        return append("Mod", a, b)
    rest = append("Mod", a, b, fmod=1)
    signs = node.helper("Mul", rest, node.helper("Sign", b))
    is_opposite = node.helper("Less", signs, np.zeros((), node.dtype_of(a)))
    return node.helper("Where", is_opposite, node.helper("Add", rest, b), rest)


def _select(node: Node) -> None:
    """Import the older SELECT, where a vector of conditions chooses along the first axis."""
    condition, rank = node.stored(0), len(node.shape(1))
    if len(node.shape(0)) == 1 < rank:
        condition = node.helper("Unsqueeze", condition, list(range(1, rank)))
    node.finish(node.main("Where", condition, node.real(1), node.real(2)))


def _cast(node: Node) -> None:
    order = node.order(0)
    node.set_output(
        node.main("Cast", node.stored(0, order), to=onnx_type(node.outputs[0].dtype)), order
    )


def _convert(node: Node) -> None:
    """Import QUANTIZE, or DEQUANTIZE, which also widens float16."""
    x, y, value = node.input(0), node.outputs[0], node.value(0)
    if x.steps and y.steps and np.int32 in (x.dtype, y.dtype):
        _requantise_wide(node, x.steps, y.steps)
    elif value is not None and y.quantization is None:
        node.set_output(
            node.constant(_real_values(value, x.quantization).astype(y.dtype, copy=False))
        )
    elif x.quantization is None and y.quantization is None:
        _cast(node)
    else:
        order = node.order(0)
        converted = node.quantised(node.real(0, order))
        node.name_last_layer()
        node.set_output(converted, order)


def _requantise_wide(node: Node, old: Quantization, new: Quantization) -> None:
    """Import QUANTIZE to or from 32 bits, by way of float64. Halves round away from zero."""
    if (old.axis, new.axis) != (None, None):
        raise NotImplementedError("a scale for each channel of 32-bit values")
    order, dtype = node.order(0), node.outputs[0].dtype
    scales, zeros = np.array([(old.scale, new.scale), (old.zero_point, new.zero_point)], np.float64)
    x = node.helper("Sub", node.cast(node.stored(0, order), np.float64), zeros[0])
    x = node.main("Mul", x, scales[0] / scales[1])
    x = node.helper("Add", x, node.helper("Mul", node.helper("Sign", x), np.float64(0.5)))
    limits = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], np.float64) - zeros[1]
    whole = node.cast(node.helper("Clip", x, *limits), np.int64)
    node.set_output(node.cast(node.helper("Add", whole, np.int64(zeros[1])), dtype), order)


def _real_values(stored: NDArray[Any], quantization: Quantization | None) -> NDArray[Any]:
    if quantization is None:
        return stored
    shape = () if quantization.axis is None else (-1, *[1] * (stored.ndim - 1 - quantization.axis))
    scale, zero_point = (
        np.array(x, np.float32).reshape(shape)
        for x in (quantization.scale, quantization.zero_point)
    )
    with np.errstate(over="ignore"):
        return np.asarray((stored - zero_point) * scale)


def _lookup_or(table: lookup_tables.Table, otherwise: Rule, node: Node) -> None:
    """Import an 8-bit function as a lookup table that rounds as LiteRT does, else `otherwise`."""
    x, y = node.input(0), node.outputs[0]
    ends: list[Any] = [lookup_tables.grid_of(x), lookup_tables.grid_of(y)]
    if None in ends or node.value(0) is not None or (values := table(node, *ends)) is None:
        otherwise(node)
        return
    order = node.order(0)
    indices = node.cast(node.stored(0, order), np.int32)  # a negative one counts from the end
    node.set_output(node.main("Gather", values, indices), order)


_ONNX_NAMES = {
    "ABS": "Abs", "ADD": "Add", "CEIL": "Ceil", "COS": "Cos", "DIV": "Div",
    "ELU": "Elu", "EQUAL": "Equal", "EXP": "Exp", "FLOOR": "Floor", "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual", "HARD_SWISH": "HardSwish", "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual", "LOG": "Log", "LOGICAL_AND": "And", "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or", "LOGISTIC": "Sigmoid", "MAXIMUM": "Max", "MINIMUM": "Min", "MUL": "Mul",
    "NEG": "Neg", "POW": "Pow", "PRELU": "PRelu", "RELU": "Relu", "ROUND": "Round",
    "SELECT_V2": "Where", "SIGN": "Sign", "SIN": "Sin", "SQRT": "Sqrt", "SUB": "Sub",
    "TANH": "Tanh",
}  # fmt: skip

_FORMULAS: dict[str, _Formula] = {
    **{name: partial(_plain, op) for name, op in _ONNX_NAMES.items()},
    "RELU6": partial(_clip, 0, 6),
    "RELU_N1_TO_1": partial(_clip, -1, 1),
    "RELU_0_TO_1": partial(_clip, 0, 1),
    "LEAKY_RELU": lambda node, x: node.main("LeakyRelu", x, alpha=float(node.option("Alpha"))),
    "ADD_N": _total,
    "GELU": _gelu,
    "SQUARE": lambda node, x: node.main("Mul", x, x),
    "RSQRT": lambda node, x: node.main("Reciprocal", node.helper("Sqrt", x)),
    "NOT_EQUAL": lambda node, a, b: node.helper("Not", node.main("Equal", a, b)),
    "SQUARED_DIFFERENCE": _squared_difference,
}

_RULES: dict[str, Rule] = {
    **{name: partial(_rule, formula) for name, formula in _FORMULAS.items()},
    "FLOOR_DIV": partial(_on_stored, _floor_divide),
    "FLOOR_MOD": partial(_on_stored, _floor_modulo),
    "SELECT": _select,
    "CAST": _cast,
    "QUANTIZE": _convert,
    "DEQUANTIZE": _convert,
}
RULES = _RULES | {
    op: partial(_lookup_or, table, _RULES[op]) for op, table in lookup_tables.TABLES.items()
}
