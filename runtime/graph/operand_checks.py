"""Checks the shapes of operands that do not affect the output's shape, such as scales.

`onnx` does not check these. numpy would broadcast one that does not fit, and make an array as large
as the product of two operands before anyone noticed.
"""

import math
from collections.abc import Callable

from .layer import Layer
from .operands import axis_of
from .sizes import broadcast_shapes
from .tensor import Shape, Tensors

_Allowed = dict[int, list[Shape]]
"""The valid shapes for each input slot."""

_SINGLE: list[Shape] = [(), (1,)]
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def check_operand_shapes(layer: Layer, tensors: Tensors) -> None:
    """Raise ValueError for an operand of the wrong shape, once all input shapes are static."""
    rule = _RULES.get(layer.qualified_op)
    if rule is None or not all(tensors[name].is_static for name in layer.reads):
        return
    shapes = {slot: tensors[name].dims for slot, name in enumerate(layer.inputs) if name}
    for slot, allowed in rule(layer, shapes).items():
        if slot in shapes and shapes[slot] not in allowed:
            wanted = " or ".join(map(str, dict.fromkeys(allowed)))
            raise ValueError(f"input {slot} has shape {shapes[slot]}, and must have {wanted}")


def _conversion(layer: Layer, shapes: dict[int, Shape]) -> _Allowed:
    """Allow a scale or zero point per tensor, per axis or per block."""
    x, block = shapes[0], layer.attributes.get("block_size", 0)
    several = [slot for slot in (1, 2) if math.prod(shapes.get(slot, ())) != 1]
    if not several:
        return {}
    axis = axis_of(layer.attributes.get("axis", 1), len(x))
    fitting = (*x[:axis], -(-x[axis] // block), *x[axis + 1 :]) if block else (x[axis],)
    return {slot: [fitting, ()] for slot in several}


def _within(shape: Shape, whole: Shape) -> list[Shape]:
    """The valid shapes of an operand that must broadcast to `whole` without enlarging it."""
    return [shape if broadcast_shapes(shape, whole) == whole else whole]


def _optimiser(layer: Layer, shapes: dict[int, Shape]) -> _Allowed:
    """Allow two scalars, the tensors to optimise, and gradients and state that match them."""
    count = len(layer.inputs) - 2 - len(layer.outputs)
    rest = {i: _within(x, shapes[2 + (i - 2) % count]) for i, x in shapes.items() if i > 1}
    return {0: _SINGLE, 1: _SINGLE} | rest


def _per_row(a: Shape) -> list[Shape]:
    return [*_SINGLE, a[-2:-1], (*a[:-1], 1)]


def _per_column(b: Shape) -> list[Shape]:
    return [*_SINGLE, b[1:][-1:], (*b[:-2], 1, *b[-1:])]


def _linear_product(layer: Layer, shapes: dict[int, Shape]) -> _Allowed:
    rows, columns = _per_row(shapes[0]), _per_column(shapes[3])
    return {1: rows, 2: rows, 4: columns, 5: columns, 6: _SINGLE, 7: _SINGLE}


def _linear_convolution(layer: Layer, shapes: dict[int, Shape]) -> _Allowed:
    channels = shapes[3][:1]
    each = [*_SINGLE, channels]
    return dict.fromkeys((1, 2, 6, 7), _SINGLE) | {4: each, 5: each, 8: [channels]}


def _recurrence(layer: Layer, shapes: dict[int, Shape]) -> _Allowed:
    get, (steps, batch, depth) = layer.attributes.get, shapes[0]
    ways, size = 1 + (get("direction") == "bidirectional"), get("hidden_size", shapes[2][-1])
    batch, gates = steps if get("layout") else batch, _GATES[layer.op] * size
    state = (batch, ways, size) if get("layout") else (ways, batch, size)
    weights = (ways, gates, depth), (ways, gates, size), (ways, 2 * gates)
    wanted = (*weights, (batch,), state, state, (ways, 3 * size))
    return {slot: [shape] for slot, shape in enumerate(wanted, 1)}


_RULES: dict[str, Callable[[Layer, dict[int, Shape]], _Allowed]] = {
    "ConvInteger": lambda _, shapes: {2: _SINGLE, 3: [*_SINGLE, shapes[1][:1]]},
    "DequantizeLinear": _conversion,
    "MatMulInteger": lambda _, shapes: {2: _per_row(shapes[0]), 3: _per_column(shapes[1])},
    "PRelu": lambda _, shapes: {1: _within(shapes[1], shapes[0])},
    "QLinearConv": _linear_convolution,
    "QLinearMatMul": _linear_product,
    "QuantizeLinear": _conversion,
    "ScatterND": lambda _, x: {2: [(*x[1][:-1], *x[0][x[1][-1] :])]},
    **dict.fromkeys(_GATES, _recurrence),
    **{f"ai.onnx.preview.training.{op}": _optimiser for op in ("Adagrad", "Adam", "Momentum")},
}
