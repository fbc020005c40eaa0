"""Lowers elementwise operators, with broadcasting."""

import functools
from typing import Any

import numpy as np

from ....graph import Activation, Layer, Shape, Tensors
from ..builder import Builder
from ..programs import Program, enum_macros
from ..views import FLOAT, View, walk
from .rule import (
    ALL_TYPES,
    FLOATS,
    NUMBERS,
    NUMBERS_AND_BOOL,
    Rule,
    attribute,
    constant,
    one_output,
)

_ON_NUMBERS = "Add", "Sub", "Mul", "Max", "Min", "Neg", "Abs"
_ON_FLOATS = (
    *("Div", "Pow", "PRelu", "Reciprocal", "Sqrt"),
    *("Ceil", "Floor", "Round", "Cos", "Sin", "Erf", "Exp", "Log"),
)
_OPS = (*_ON_NUMBERS, *_ON_FLOATS)
_SAME_AS = {"Sum": "Add", "And": "Min", "Or": "Max"}
_COMPARISON_MASKS = {
    "Less": 1,
    "Equal": 2,
    "LessOrEqual": 3,
    "Greater": 4,
    "Xor": 5,
    "GreaterOrEqual": 6,
}
"""The outcomes for which each comparison is true: a bit each for less, equal and greater."""
_ACTIVATIONS = (
    *("FusedActivation", "Relu", "LeakyRelu", "Gelu", "Tanh"),
    *("Sigmoid", "HardSigmoid", "Swish", "HardSwish"),
)
_C_TYPES = {"float32": "float", "int32": "int", "int64": "long", "bool": "uchar"}
_BOOL = np.dtype(np.bool_)


@functools.cache
def _program(dtype: np.dtype[Any]) -> Program:
    floating = int(dtype == FLOAT)
    macros = {"FLOATING": floating, "CURVED": floating, **enum_macros("OP", _OPS)}
    return Program.of("strided", "elementwise", T=_C_TYPES[dtype.name], **macros)


def _new_output(dtype: np.dtype[Any], *operands: View) -> tuple[View, Shape]:
    """Return a new output in the largest operand's layout, and the `walk` over all of them."""
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    model = max(operands, key=lambda operand: operand.size).broadcast(shape)
    out = View.ordered(shape, model.order, dtype)
    return out, walk(out, *(operand.broadcast(shape) for operand in operands))


def map_elements(builder: Builder, op: str, a: View, b: View) -> View:
    """Launch the elementwise `op` on a and b, and return the result. A unary op ignores b."""
    out, path = _new_output(a.dtype, a, b)
    builder.launch(_program(a.dtype), "map", out.size, out, a, b, path, _OPS.index(op))
    return out


def cast(builder: Builder, x: View, dtype: np.dtype[Any]) -> View:
    if x.dtype == dtype:
        return x
    out, path = _new_output(dtype, x)
    builder.launch(_program(x.dtype), f"to_{dtype.name}", out.size, out, x, path)
    return out


def _compared(builder: Builder, mask: int, a: View, b: View) -> View:
    out, path = _new_output(_BOOL, a, b)
    builder.launch(_program(a.dtype), "compare", out.size, out, a, b, path, mask)
    return out


def _arithmetic(builder: Builder, layer: Layer) -> View:
    op, (result, *others) = _SAME_AS.get(layer.op, layer.op), map(builder.view, layer.inputs)
    if not others and op not in ("Add", "Max", "Min"):
        others = [result]
    for other in others:
        result = map_elements(builder, op, result, cast(builder, other, result.dtype))
    return result


def _comparison(builder: Builder, layer: Layer) -> View:
    return _compared(builder, _COMPARISON_MASKS[layer.op], *map(builder.view, layer.inputs))


def _not(builder: Builder, layer: Layer) -> View:
    x = builder.view(layer.inputs[0])
    return _compared(builder, _COMPARISON_MASKS["Equal"], x, builder.scalar(0, _BOOL))


def _cast(builder: Builder, layer: Layer) -> View:
    dtype = np.dtype(builder.tensors[layer.outputs[0]].dtype)
    return cast(builder, builder.view(layer.inputs[0]), dtype)


def _known_result_type(layer: Layer, tensors: Tensors) -> str | None:
    dtype = tensors[layer.outputs[0]].dtype
    return (
        None
        if dtype is None or dtype.name in NUMBERS_AND_BOOL
        else f"it has no kernel for {dtype.name}"
    )


def _float_base(layer: Layer, tensors: Tensors) -> str | None:
    dtype = tensors[layer.inputs[0]].dtype
    return None if dtype is None or dtype == FLOAT else f"it has no kernel for {dtype.name}"


def _where(builder: Builder, layer: Layer) -> View:
    condition, a, b = map(builder.view, layer.inputs)
    out, path = _new_output(a.dtype, condition, a, b)
    builder.move("where", out.size, out, condition, a, b, path)
    return out


def _activation(builder: Builder, layer: Layer) -> View:
    x, activation = builder.view(layer.inputs[0]), Activation.of(layer, builder.tensors)
    out, path = _new_output(FLOAT, x)
    builder.launch(_program(FLOAT), "activate", out.size, out, x, path, activation)
    return out


def _clip(builder: Builder, layer: Layer) -> View:
    x = builder.view(layer.inputs[0])
    if x.dtype == FLOAT and Activation.of(layer, builder.tensors):
        return _activation(builder, layer)
    for slot, op in ((1, "Max"), (2, "Min")):
        if bound := builder.optional(layer, slot):
            x = map_elements(builder, op, x, bound.transposed(()))
    return x


def _batch_norm(builder: Builder, layer: Layer) -> View:
    """Lower BatchNormalization to a multiply and an add, with factors folded on the host."""
    x = builder.view(layer.inputs[0])
    scale, bias, mean, variance = (np.asarray(builder.tensors[n].value) for n in layer.inputs[1:])
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + np.float32(layer.attributes.get("epsilon", 1e-5)))
        terms = np.stack([gain, bias - mean * gain])
    both = builder.derived(layer.inputs[1:], layer.outputs, lambda: terms)
    for row, op in enumerate(("Mul", "Add")):
        term = both.sliced(0, range(row, row + 1)).viewed(len(gain), *[1] * (x.rank - 2))
        x = map_elements(builder, op, x, term)
    return x


RULES = {
    **dict.fromkeys((*_ON_NUMBERS, "Sum"), Rule(_arithmetic, types=NUMBERS)),
    **dict.fromkeys(_ON_FLOATS, Rule(_arithmetic, types=FLOATS)),
    **dict.fromkeys(("And", "Or"), Rule(_arithmetic, types=("bool",))),
    **dict.fromkeys(_COMPARISON_MASKS, Rule(_comparison, types=NUMBERS_AND_BOOL)),
    **dict.fromkeys(_ACTIVATIONS, Rule(_activation)),
    "Pow": Rule(_arithmetic, (_float_base,), NUMBERS),
    "Not": Rule(_not, types=("bool",)),
    "Cast": Rule(_cast, (_known_result_type,), NUMBERS_AND_BOOL),
    "Clip": Rule(_clip, types=NUMBERS),
    "Where": Rule(_where, types=ALL_TYPES),
    "BatchNormalization": Rule(
        _batch_norm, (constant("statistics", 1, 2, 3, 4), attribute("training_mode", 0), one_output)
    ),
}
