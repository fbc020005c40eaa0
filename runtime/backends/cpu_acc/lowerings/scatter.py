"""ScatterND and ScatterElements. Every index is checked as the network runs."""

import math
from typing import Any

from ....graph import Layer, Tensors, operands
from ..jit import INT32, INT64
from ..kernels.scatter import COMBINATIONS, scatter_elements, scatter_slices
from ..program import Program
from ..view import View
from .indexing import out_of_range
from .rule import MOVABLE, NUMBERS, Lowering
from .strided import bits_of, copy, dense


def _start(program: Program, layer: Layer) -> tuple[View, View, dict[str, Any]]:
    """Copy the data to the output. Gives that, the indices, and the arguments of both kernels."""
    indices, updates = (dense(program, program.view(name)) for name in layer.inputs[1:])
    out = program.output(layer.outputs[0], dense=True)
    copy(program, program.view(layer.inputs[0]), out)
    reduction = layer.attributes.get("reduction", "none")
    dtype = bits_of(out.dtype) if reduction == "none" else out.dtype
    shared = {"out": out, "indices": indices, "updates": updates}
    return out, indices, shared | {"reduction": reduction, "dtype": dtype}


def _scatter_nd(program: Program, layer: Layer) -> None:
    out, indices, shared = _start(program, layer)
    depth = indices.shape[-1]
    size = math.prod(out.shape[depth:])
    program.call(
        scatter_slices,
        1,
        0,
        axes=[word for axis in range(depth) for word in (out.shape[axis], out.strides[axis])],
        axis_count=depth,
        count=math.prod(indices.shape[:-1]),
        size=size,
        lanes=1 if depth == out.rank else program.isa.lanes,
        **shared,
    )
    program.may_fail(out_of_range(out.shape[:depth]))


def _scatter_elements(program: Program, layer: Layer) -> None:
    out, indices, shared = _start(program, layer)
    axis = operands.axis_of(layer.attributes.get("axis", 0), out.rank)
    strides = (*out.strides[:axis], 0, *out.strides[axis + 1 :])
    program.call(
        scatter_elements,
        1,
        0,
        rows=program.offsets(indices.shape[:-1], strides[:-1]),
        row_count=math.prod(indices.shape[:-1]),
        stride=strides[-1],
        axis_size=out.shape[axis],
        axis_stride=out.strides[axis],
        size=indices.shape[-1],
        index_type=indices.dtype,
        **shared,
    )
    program.may_fail(out_of_range(out.shape[axis : axis + 1]))


def _check(layer: Layer, tensors: Tensors) -> str | None:
    x, indices, updates = (tensors[name] for name in layer.inputs)
    reduction = layer.attributes.get("reduction", "none")
    if reduction not in COMBINATIONS or (reduction != "none" and x.dtype not in NUMBERS):
        return f"it has no reduction {reduction!r} for {x.dtype}"
    if layer.op == "ScatterND":
        fits = indices.dtype == INT64 and bool(indices.rank) and indices.dims[-1] <= len(x.dims)
        fits = fits and updates.dims == (*indices.dims[:-1], *x.dims[indices.dims[-1] :])
    else:
        axis = operands.axis_of(layer.attributes.get("axis", 0), len(x.dims))
        pairs = enumerate(zip(indices.dims, x.dims, strict=True))
        fits = indices.dtype in (INT32, INT64) and updates.dims == indices.dims
        fits &= all(i == axis or n <= size for i, (n, size) in pairs)
    fits &= updates.dtype == x.dtype
    return None if fits else f"updates of {updates.dims} do not suit indices of {indices.dims}"


LOWERINGS = {
    "ScatterElements": Lowering(_scatter_elements, MOVABLE, check=_check),
    "ScatterND": Lowering(_scatter_nd, MOVABLE, check=_check),
}
