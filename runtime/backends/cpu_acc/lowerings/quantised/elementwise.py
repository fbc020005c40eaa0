"""Lowers arithmetic on two 8-bit tensors, and functions that are given as lookup tables."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .....graph import Layer
from .....graph import quantised as formulas
from .....graph.rounding import fixed_shifts
from ...jit import FLOAT32, INT32, Value
from ...kernels.quantised.elementwise import (
    LOOKUP_PIECE,
    look_up,
    prelu,
    scaled_product,
    weighted_sum,
)
from ...kernels.quantised.vector_ops import (
    BYTES,
    lanes_for,
)
from ...program import Program
from ..elementwise import output_like
from ..rule import Lowering
from ..strided import apply, dense


def _binary(p: Program, layer: Layer) -> None:
    function, result = layer.attributes["function"], layer.attributes["result"]
    zeros = [grid.zero_point for grid in layer.attributes["operands"]]
    alone, together = formulas.scale_ratios(layer)
    formula: Callable[..., Value]
    numbers: list[Any]
    if function == "Mul":
        formula, numbers = scaled_product, [*zeros, together]
    elif function == "PRelu":
        formula, numbers = prelu, [*zeros, *fixed_shifts(alone), *fixed_shifts(together)]
    else:
        first, second, shift = formulas.sum_multipliers(layer)
        offset = (1 << shift >> 1) - first * zeros[0] - second * zeros[1]
        formula, numbers = weighted_sum, [first, second, offset, shift]
    numbers += [result.zero_point, *result.steps]
    inputs = [p.view(name) for name in layer.inputs]
    scalars = [p.scalar(x, INT32 if isinstance(x, int) else FLOAT32) for x in numbers]
    apply(p, formula, output_like(p, layer.outputs[0], inputs), *inputs, *scalars, cycles=0.5)


def _lookup(p: Program, layer: Layer) -> None:
    x = p.view(layer.inputs[0])
    x, y = dense(p, x, x.order), p.output(layer.outputs[0], x.order, dense=True)
    table, lanes = p.table(np.array(layer.attributes["table"])), lanes_for(p.isa, x.size)
    p.call(
        look_up, -(-x.size // LOOKUP_PIECE), x.size, x=x, y=y, size=x.size, table=table, lanes=lanes
    )


LOWERINGS = {
    "QuantisedBinary": Lowering(_binary, BYTES),
    "QuantisedLookup": Lowering(_lookup, BYTES),
}
