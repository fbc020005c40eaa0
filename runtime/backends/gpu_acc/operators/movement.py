"""Lowers operators that only rearrange elements. Most become views, and launch nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ....graph import Layer, Tensors, operands
from ....graph.sizes import Indices, example, indices
from ..builder import Builder
from ..views import MAX_RANK, View, walk
from .elementwise import cast
from .rule import ALL_TYPES, Rule, attribute, constant


def _reshape(builder: Builder, layer: Layer) -> View:
    return builder.reshaped(builder.view(layer.inputs[0]), builder.output_shape(layer))


def _transpose(builder: Builder, layer: Layer) -> View:
    x = builder.view(layer.inputs[0])
    return x.transposed(operands.permutation(layer, x.rank))


def _expand(builder: Builder, layer: Layer) -> View:
    return builder.view(layer.inputs[0]).broadcast(builder.output_shape(layer))


def _sliced(view: View, ranges: Sequence[Indices | range]) -> View:
    for axis, kept in enumerate(ranges):
        view = view.sliced(axis, kept)
    return view


def _slice(builder: Builder, layer: Layer) -> View:
    return _sliced(
        builder.view(layer.inputs[0]), operands.slice_ranges(layer, builder.tensors) or ()
    )


def _parts(whole: View, layer: Layer, names: Sequence[str], tensors: Tensors) -> list[View]:
    """Cut `whole` along the layer's axis into views with the shapes of the tensors `names`."""
    axis = operands.axis_of(layer.attributes.get("axis", 0), whole.rank)
    ends = itertools.accumulate((tensors[name].dims[axis] for name in names), initial=0)
    return [
        whole.sliced(axis, Indices(start, end - start)) for start, end in itertools.pairwise(ends)
    ]


def _split(builder: Builder, layer: Layer) -> list[View]:
    return _parts(builder.view(layer.inputs[0]), layer, layer.outputs, builder.tensors)


def _all_outputs(layer: Layer, tensors: Tensors) -> str | None:
    return None if all(layer.outputs) else "an output is left out"


def _concat(builder: Builder, layer: Layer) -> View:
    sources = [builder.view(name) for name in layer.inputs]
    model = max(sources, key=lambda source: example(source.size))
    dtype = builder.output_type(layer, builder.are_narrow(layer.inputs))
    out = View.ordered(builder.output_shape(layer), model.order, dtype)
    for source, part in zip(
        sources, _parts(out, layer, layer.inputs, builder.tensors), strict=True
    ):
        builder.copy(source, part)
    return out


def _pad(builder: Builder, layer: Layer) -> View:
    """Fill the output with the pad value, then copy the input in. Negative pads crop."""
    x = builder.view(layer.inputs[0])
    dtype = builder.output_type(layer, builder.are_narrow(filter(None, layer.inputs[:3:2])))
    out = View.ordered(builder.output_shape(layer), x.order, dtype)
    builder.copy((builder.optional(layer, 2) or builder.scalar(0, dtype)).transposed(()), out)
    kept, placed = [], []
    for size, (before, after) in zip(
        x.shape, operands.pad_widths(layer, builder.tensors) or (), strict=True
    ):
        kept.append(indices(max(0, -before), size - max(0, -after)))
        placed.append(Indices(max(0, before), kept[-1].count))
    builder.copy(_sliced(x, kept), _sliced(out, placed))
    return out


def _gather(builder: Builder, layer: Layer) -> View:
    """Lower Gather: a view for one constant index, else a kernel that checks bounds."""
    x, shape = builder.view(layer.inputs[0]), builder.output_shape(layer)
    axis = operands.axis_of(layer.attributes.get("axis", 0), x.rank)
    length, known = x.shape[axis], builder.tensors[layer.inputs[1]].value
    if known is not None and known.size == 1 and -length <= (index := known.item()) < length:
        return x.sliced(axis, Indices(index + length * (index < 0), 1)).viewed(*shape)
    picks = cast(builder, builder.view(layer.inputs[1]), np.dtype(np.int64))
    before, after = x.strides[:axis], x.strides[axis + 1 :]
    out = View.dense(shape, x.dtype)
    path = walk(
        out,
        replace(x, shape=shape, strides=(*before, *[0] * picks.rank, *after)),
        replace(picks, shape=shape, strides=(*[0] * axis, *picks.strides, *[0] * len(after))),
    )
    fault_code = builder.add_fault_message(
        f"{layer!r} failed: an index is outside {-length} to {length - 1}"
    )
    arguments = x, picks, builder.fault, path, length, x.strides[axis], fault_code
    builder.move("gather", out.size, out, *arguments)
    return out


def _gather_nd(builder: Builder, layer: Layer) -> View:
    """Lower GatherND, whose every pick has an index for each of `depth` axes."""
    x, shape = builder.view(layer.inputs[0]), builder.output_shape(layer)
    picks = cast(builder, builder.view(layer.inputs[1]), np.dtype(np.int64))
    first, depth = layer.attributes.get("batch_dims", 0), int(picks.shape[-1])
    picked, after = slice(first, first + depth), x.strides[first + depth :]
    x_strides = *x.strides[:first], *[0] * (picks.rank - 1 - first), *after
    out = View.dense(shape, x.dtype)
    path = walk(
        out,
        replace(x, shape=shape, strides=x_strides),
        replace(picks, shape=shape, strides=(*picks.strides[:-1], *[0] * len(after))),
    )
    spare = [0] * (MAX_RANK - depth)
    axes = depth, picks.strides[-1], *x.shape[picked], *spare, *x.strides[picked], *spare
    fault_code = builder.add_fault_message(
        f"{layer!r} failed: an index is outside its axis of {list(x.shape[picked])}"
    )
    builder.move("gather_nd", out.size, out, x, picks, builder.fault, path, axes, fault_code)
    return out


def _integer_indices(layer: Layer, tensors: Tensors) -> str | None:
    dtype = tensors[layer.inputs[1]].dtype
    return None if dtype is None or dtype.name in ("int32", "int64") else f"indices are {dtype}"


_rule = partial(Rule, types=ALL_TYPES, typed_inputs=1)

RULES = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _rule(_reshape)),
    "Transpose": _rule(_transpose),
    "Expand": _rule(_expand),
    "Slice": _rule(_slice, (constant("bounds", 1, 2, 3, 4, sizes=True),)),
    "Split": _rule(_split, (_all_outputs,)),
    "Concat": _rule(_concat, takes_empty=True),
    "Pad": _rule(
        _pad, (constant("pads", 1, 3, sizes=True), attribute("mode", "constant")), typed_inputs=3
    ),
    "Gather": _rule(_gather, (_integer_indices,)),
    "GatherND": _rule(_gather_nd, (_integer_indices,)),
}
