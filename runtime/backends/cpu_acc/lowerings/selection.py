"""TopK."""

import numpy as np

from ....graph import Layer, Tensors, operands
from ..jit import FLOAT32, INT64
from ..kernels.selection import top_k
from ..program import Program
from ..view import View
from .rule import ALL_BUT_FIRST_INPUT, Lowering
from .strided import dense

_RANKED_IN_32_BITS = {FLOAT32, *map(np.dtype, ("i1", "i2", "i4", "u1", "u2"))}


def _top_k(program: Program, layer: Layer) -> None:
    x = program.view(layer.inputs[0])
    axis = operands.axis_of(layer.attributes.get("axis", -1), x.rank)
    order = [*(i for i in range(x.rank) if i != axis), axis]
    shape = program.tensors[layer.writes[0]].dims
    values, places = (
        program.output(name, order, dense=True) if name else View.dense(shape, dtype, order)
        for name, dtype in zip(layer.outputs, (x.dtype, INT64), strict=True)
    )
    program.need_scratch(8 * shape[axis])
    program.call(
        top_k,
        x.size // x.shape[axis],
        x.size + 60 * values.size,
        x=dense(program, x, order),
        values=values,
        places=places,
        size=x.shape[axis],
        count=shape[axis],
        largest=bool(layer.attributes.get("largest", 1)),
        dtype=x.dtype,
    )


def _check(layer: Layer, tensors: Tensors) -> str | None:
    x, out = tensors[layer.inputs[0]].dims, tensors[layer.writes[0]].dims
    axis = operands.axis_of(layer.attributes.get("axis", -1), len(x))
    return None if out[axis] <= x[axis] < 1 << 32 else f"it cannot choose among {x[axis]} values"


LOWERINGS = {
    "TopK": Lowering(_top_k, _RANKED_IN_32_BITS, ALL_BUT_FIRST_INPUT, _check, many_outputs=True)
}
