"""Arithmetic on two 8-bit tensors, and tables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .....graph import Layer
from .....graph import quantised as formulas
from .....graph.rounding import fixed_shifts
from ...jit import FLOAT32, INT32, INT64, Code, Int, Value, kernel, where
from ...kernels.quantised.vector_ops import BYTES, UINT8, covering, rounded, width_for
from ...program import Program
from ..elementwise import output_like
from ..rule import Lowering
from ..strided import apply, dense

_PIECE = 4096
"""How many values a task looks up."""


def _clamped(stored: Value, low: Value, high: Value) -> Value:
    return stored.intrinsic("smax", low).intrinsic("smin", high)


def _sum(
    a: Value, b: Value, first: Value, second: Value, offset: Value, shift: Value, *result: Value
) -> Value:
    zero_point, low, high = result
    steps = (a.to(INT32) * first + b.to(INT32) * second + offset) >> shift
    return _clamped(steps, low, high) + zero_point


def _product(
    a: Value, b: Value, a_zero: Value, b_zero: Value, factor: Value, *result: Value
) -> Value:
    zero_point, low, high = result
    steps = ((a.to(INT32) - a_zero) * (b.to(INT32) - b_zero)).to(FLOAT32) * factor
    return rounded(steps, low.to(FLOAT32), high.to(FLOAT32)) + zero_point


def _prelu(a: Value, b: Value, a_zero: Value, b_zero: Value, *rest: Value) -> Value:
    """`rest` has the `fixed_shifts` of each side, and then the result's range."""
    zero_point, low, high = rest[6:]
    x = a.to(INT32) - a_zero
    multiplier, left, right = (where(x < 0, rest[3 + i], rest[i]) for i in range(3))
    x = where(x < 0, x * (b.to(INT32) - b_zero), x) << left
    upper = ((x.to(INT64) * multiplier.to(INT64) + (1 << 30)) >> 31).to(INT32)
    size = (abs(upper) + (upper.like(1) << right >> 1)) >> right
    return _clamped(where(upper < 0, -size, size), low, high) + zero_point


def _binary(p: Program, layer: Layer) -> None:
    function, result = layer.attributes["function"], layer.attributes["result"]
    zeros = [grid.zero_point for grid in layer.attributes["operands"]]
    alone, together = formulas.scale_ratios(layer)
    formula: Callable[..., Value]
    numbers: list[Any]
    if function == "Mul":
        formula, numbers = _product, [*zeros, together]
    elif function == "PRelu":
        formula, numbers = _prelu, [*zeros, *fixed_shifts(alone), *fixed_shifts(together)]
    else:
        first, second, shift = formulas.sum_multipliers(layer)
        offset = (1 << shift >> 1) - first * zeros[0] - second * zeros[1]
        formula, numbers = _sum, [first, second, offset, shift]
    numbers += [result.zero_point, *result.steps]
    inputs = [p.view(name) for name in layer.inputs]
    scalars = [p.scalar(x, INT32 if isinstance(x, int) else FLOAT32) for x in numbers]
    apply(p, formula, output_like(p, layer.outputs[0], inputs), *inputs, *scalars, cycles=0.5)


@kernel
def look_up(k: Code, x: Int, y: Int, size: Int, table: Int, *, lanes: int) -> None:
    for task in k.tasks():
        for index in covering(k, task * _PIECE, ((task + 1) * _PIECE).at_most(size), lanes):
            for lane in range(lanes):
                entry = k.load(x + index, UINT8, offset=lane).to(INT64)
                k.store(y + index, k.load(table, UINT8, offset=entry), offset=lane)


def _lookup(p: Program, layer: Layer) -> None:
    x = p.view(layer.inputs[0])
    x, y = dense(p, x, x.order), p.output(layer.outputs[0], x.order, dense=True)
    table, lanes = p.table(np.array(layer.attributes["table"])), width_for(p.isa, x.size)
    p.call(look_up, -(-x.size // _PIECE), x.size, x=x, y=y, size=x.size, table=table, lanes=lanes)


LOWERINGS = {
    "QuantisedBinary": Lowering(_binary, BYTES),
    "QuantisedLookup": Lowering(_lookup, BYTES),
}
