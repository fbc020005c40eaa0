"""The Gather operators. Every index is checked as the network runs."""

import math

from ....graph import Layer, Tensors, operands
from ....graph.sizes import Indices, same
from ..jit import INT32, INT64
from ..kernels.indexing import gather, gather_elements
from ..program import Program
from ..view import View
from .rule import MOVABLE, Lowering
from .strided import bits_of, dense


def _gather_slices(
    program: Program, x: View, axes: range, indices: View, out: View, batched: bool = False
) -> None:
    """Add a step that copies the slices of `x` which `indices` choose along `axes`.

    All are in C order. With `batched`, each index before `axes` has indices of its own.
    """
    outer = math.prod(x.shape[: axes.start])
    size = math.prod(x.shape[axes.stop :]) * x.dtype.itemsize
    count = indices.size // len(axes) // (outer if batched else 1)
    strides = View.dense(x.shape, x.dtype).strides
    program.call(
        gather,
        outer * count,
        outer * count * (4 + size / 16),
        x=x,
        outer_stride=x.size // outer * x.dtype.itemsize,
        axes=[word for axis in axes for word in (x.shape[axis], strides[axis])],
        axis_count=len(axes),
        indices=indices,
        count=count,
        indices_stride=indices.size // outer * indices.dtype.itemsize if batched else 0,
        out=out,
        size=size,
        index_type=indices.dtype,
        item=bits_of(x.dtype) if same(size, x.dtype.itemsize) else None,
    )
    program.may_fail(out_of_range(x.shape[axes.start : axes.stop]))


def out_of_range(sizes: tuple[int, ...]) -> str:
    """The message of a step that fails on an index."""
    return f"an index is out of range for a size of {' by '.join(map(str, sizes))}"


def take(program: Program, x: View, axis: int, picks: View) -> View:
    """Copy the given positions along one axis, as numpy's take does, in the memory order of x."""
    order, shape = x.order, (*x.shape[:axis], picks.size, *x.shape[axis + 1 :])
    out, place = View.dense(shape, x.dtype, order), order.index(axis)
    source = dense(program, x, order).transposed(order)
    _gather_slices(program, source, range(place, place + 1), picks, out)
    return out


def _gather(program: Program, layer: Layer) -> None:
    x, index = program.view(layer.inputs[0]), program.tensors[layer.inputs[1]].value
    axis = operands.axis_of(layer.attributes.get("axis", 0), x.rank)
    size = x.shape[axis]
    if index is not None and index.ndim == 0 and -size <= int(index) < size:
        one = x.sliced(axis, Indices(int(index) + size * (int(index) < 0), 1))
        program.bind(layer.outputs[0], one.transposed([i for i in range(x.rank) if i != axis]))
        return
    x, indices = dense(program, x), dense(program, program.view(layer.inputs[1]))
    out = program.output(layer.outputs[0], dense=True)
    _gather_slices(program, x, range(axis, axis + 1), indices, out)


def _gather_nd(program: Program, layer: Layer) -> None:
    x, indices = (dense(program, program.view(name)) for name in layer.inputs)
    first, out = layer.attributes.get("batch_dims", 0), program.output(layer.outputs[0], dense=True)
    _gather_slices(program, x, range(first, first + indices.shape[-1]), indices, out, batched=True)


def _gather_elements(program: Program, layer: Layer) -> None:
    x, indices = program.view(layer.inputs[0]), dense(program, program.view(layer.inputs[1]))
    axis = operands.axis_of(layer.attributes.get("axis", 0), x.rank)
    strides = (*x.strides[:axis], 0, *x.strides[axis + 1 :])
    program.call(
        gather_elements,
        indices.size // indices.shape[-1],
        indices.size * 3,
        x=x,
        rows=program.offsets(indices.shape[:-1], strides[:-1]),
        stride=strides[-1],
        axis_size=x.shape[axis],
        axis_stride=x.strides[axis],
        indices=indices,
        out=program.output(layer.outputs[0], dense=True),
        size=indices.shape[-1],
        index_type=indices.dtype,
        item=bits_of(x.dtype),
    )
    program.may_fail(out_of_range(x.shape[axis : axis + 1]))


def _check(layer: Layer, tensors: Tensors) -> str | None:
    (x, indices), out = (tensors[name] for name in layer.inputs), tensors[layer.outputs[0]]
    if indices.dtype not in (INT32, INT64):
        return f"the indices are {indices.dtype}"
    fits = True
    if layer.op == "GatherElements":
        axis = operands.axis_of(layer.attributes.get("axis", 0), len(x.dims))
        pairs = enumerate(zip(indices.dims, x.dims, strict=True))
        fits = out.dims == indices.dims and all(n <= size or i == axis for i, (n, size) in pairs)
    elif layer.op == "GatherND":
        first, (*front, depth) = layer.attributes.get("batch_dims", 0), indices.dims
        fits = 0 <= first <= len(front) and first + depth <= len(x.dims)
        fits &= x.dims[:first] == indices.dims[:first]
        fits &= out.dims == (*front, *x.dims[first + depth :])
    return None if fits else f"indices of {indices.dims} do not suit data of {x.dims}"


LOWERINGS = {
    "Gather": Lowering(_gather, MOVABLE, check=_check),
    "GatherElements": Lowering(_gather_elements, MOVABLE, check=_check),
    "GatherND": Lowering(_gather_nd, MOVABLE, check=_check),
}
