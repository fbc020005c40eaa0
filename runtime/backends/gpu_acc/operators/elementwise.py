"""Lowers elementwise operators, with broadcasting."""

import functools
from typing import Any

import numpy as np

from ....graph import Activation, Layer, Tensors
from ....graph.sizes import broadcast_shapes, example
from ..builder import Builder
from ..chain import Chain, Link, Op
from ..norm_folding import epsilon_of
from ..programs import Program, enum_macros, type_macros
from ..views import FLOAT, HALF, View, walk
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
    *("FusedActivation", "FusedGate", "Relu", "LeakyRelu", "Gelu", "Tanh"),
    *("Sigmoid", "HardSigmoid", "Swish", "HardSwish"),
)
_BOOL = np.dtype(np.bool_)
_CHAINED: dict[str, Op] = {"Add": "Add", "Sub": "Sub", "Mul": "Mul"}
_SMALL_CONSTANT = 1 << 14


@functools.cache
def _program(out: np.dtype[Any], a: np.dtype[Any], b: np.dtype[Any]) -> Program:
    floating = a.kind == "f"
    types = type_macros(T=FLOAT if floating else a, OUT=out, A=a, B=b)
    macros = {"FLOATING": int(floating), **enum_macros("OP", _OPS), **types}
    return Program.of("strided", "elementwise", **macros)


def _new_output(dtype: np.dtype[Any], *operands: View) -> list[View]:
    """Return a new output in the largest operand's layout, then the operands broadcast to it."""
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    model = max(operands, key=lambda operand: example(operand.size)).broadcast(shape)
    return [View.ordered(shape, model.order, dtype), *(x.broadcast(shape) for x in operands)]


def map_elements(builder: Builder, op: str, dtype: np.dtype[Any], a: View, b: View) -> View:
    """Apply the elementwise `op` to a and b, and return the result. A unary op ignores b."""
    out, a, b = _new_output(dtype, a, b)
    if op in _CHAINED and dtype.kind == "f":
        builder.steps.append(Chain(out, a, (Link(_CHAINED[op], b),)))
    else:
        program = _program(dtype, a.dtype, b.dtype)
        builder.launch(program, "map", out.size, out, a, b, walk(out, a, b), _OPS.index(op))
    return out


def cast(builder: Builder, x: View, dtype: np.dtype[Any]) -> View:
    """Convert a view's values. Widening float16 changes none, so it is left as it is stored."""
    if x.dtype == dtype or (x.dtype, dtype) == (HALF, FLOAT):
        return x
    out, x = _new_output(dtype, x)
    program = _program(x.dtype, x.dtype, x.dtype)
    builder.launch(program, f"to_{dtype.name}", out.size, out, x, walk(out, x))
    return out


def _compared(builder: Builder, mask: int, a: View, b: View) -> View:
    out, a, b = _new_output(_BOOL, a, b)
    program = _program(a.dtype, a.dtype, b.dtype)
    builder.launch(program, "compare", out.size, out, a, b, walk(out, a, b), mask)
    return out


def _operand(builder: Builder, name: str) -> View:
    """Return an operand's view. A small constant is float32, as a product's epilogue takes it."""
    tensor = builder.tensors[name]
    small = tensor.value is not None and tensor.dtype == HALF and tensor.size <= _SMALL_CONSTANT
    return builder.view_as(name, FLOAT) if small else builder.view(name)


def _arithmetic(builder: Builder, layer: Layer) -> View:
    op = _SAME_AS.get(layer.op, layer.op)
    result, *others = (_operand(builder, name) for name in layer.inputs)
    if not others and op not in ("Add", "Max", "Min"):
        others = [result]
    # Squares, powers and quotients soon leave float16's range.
    in_range = op in _CHAINED and len(set(layer.inputs)) > 1
    dtype = builder.output_type(layer, in_range and builder.are_narrow(layer.inputs))
    for other in others:
        if other.dtype.kind != dtype.kind:
            other = cast(builder, other, FLOAT)
        result = map_elements(builder, op, dtype, result, other)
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
    if dtype is None or dtype.name in NUMBERS_AND_BOOL:
        return None
    return f"it has no kernel for {dtype.name}"


def _float_base(layer: Layer, tensors: Tensors) -> str | None:
    dtype = tensors[layer.inputs[0]].dtype
    return None if dtype is None or dtype.kind == "f" else f"it has no kernel for {dtype.name}"


def _where(builder: Builder, layer: Layer) -> View:
    condition, *sides = layer.inputs
    dtype = builder.output_type(layer, builder.are_narrow(sides))
    views = _new_output(dtype, builder.view(condition), *(builder.view_as(x, dtype) for x in sides))
    builder.move("where", views[0].size, *views, walk(*views))
    return views[0]


def _activation(builder: Builder, layer: Layer) -> View:
    """Lower an activation function, or a FusedGate, which then multiplies by its second input."""
    gated = layer.op == "FusedGate"
    activation = Activation.after(layer) if gated else Activation.of(layer, builder.tensors)
    assert activation is not None
    names = layer.inputs[: 1 + gated]
    dtype = builder.output_type(layer, builder.are_narrow(names))
    out, x, *gains = _new_output(dtype, *map(builder.view, names))
    links = Link("Activate", activation), *(Link("Mul", gain) for gain in gains)
    builder.steps.append(Chain(out, x, links))
    return out


def _clip(builder: Builder, layer: Layer) -> View:
    x, dtype = builder.view(layer.inputs[0]), builder.output_type(layer, narrow=False)
    if dtype.kind == "f" and Activation.of(layer, builder.tensors):
        return _activation(builder, layer)
    for slot, op in ((1, "Max"), (2, "Min")):
        if bound := builder.optional(layer, slot):
            x = map_elements(builder, op, dtype, x, bound.transposed(()))
    return x


def _rotary(builder: Builder, layer: Layer) -> View:
    x, cos = map(builder.view, layer.inputs[:2])
    dtype = builder.output_type(layer, builder.are_narrow(layer.inputs[:1]))
    views = _new_output(dtype, x, cos, builder.view_as(layer.inputs[2], cos.dtype))
    half = x.shape[-1] // 2
    path = walk(*(view.first(x.rank - 1, half) for view in views))
    program = Program.of("strided", "rotary", **type_macros(OUT=dtype, X=x.dtype, TABLE=cos.dtype))
    apart = tuple(half * view.strides[-1] for view in views)
    builder.launch(program, "rotary", path[0], *views, path, apart)
    return views[0]


def _batch_norm(builder: Builder, layer: Layer) -> View:
    """Lower BatchNormalization to a multiply and an add, with factors folded on the host."""
    x = builder.view(layer.inputs[0])
    values = (builder.tensors[name].value for name in layer.inputs[1:])
    scale, bias, mean, variance = (np.asarray(value, FLOAT) for value in values)
    dtype = builder.output_type(layer, builder.are_narrow(layer.inputs[:1]))
    epsilon = epsilon_of(layer)
    with np.errstate(all="ignore"):
        gain = scale / np.sqrt(variance + np.float32(epsilon))
        terms = np.stack([gain, bias - mean * gain])
    both = builder.derived(layer.inputs[1:], ("batch norm", epsilon), lambda: terms)
    for row, op in enumerate(("Mul", "Add")):
        term = both.sliced(0, range(row, row + 1)).viewed(len(gain), *[1] * (x.rank - 2))
        x = map_elements(builder, op, dtype, x, term)
    return x


RULES = {
    **dict.fromkeys((*_ON_NUMBERS, "Sum"), Rule(_arithmetic, types=NUMBERS)),
    **dict.fromkeys(_ON_FLOATS, Rule(_arithmetic, types=FLOATS)),
    **dict.fromkeys(("And", "Or"), Rule(_arithmetic, types=("bool",))),
    **dict.fromkeys(_COMPARISON_MASKS, Rule(_comparison, types=NUMBERS_AND_BOOL)),
    **dict.fromkeys(_ACTIVATIONS, Rule(_activation)),
    "Pow": Rule(_arithmetic, (_float_base,), NUMBERS),
    "FusedRotary": Rule(_rotary),
    "Not": Rule(_not, types=("bool",)),
    "Cast": Rule(_cast, (_known_result_type,), NUMBERS_AND_BOOL),
    "Clip": Rule(_clip, types=NUMBERS),
    "Where": Rule(_where, types=ALL_TYPES),
    "BatchNormalization": Rule(
        _batch_norm, (constant("statistics", 1, 2, 3, 4), attribute("training_mode", 0), one_output)
    ),
}
