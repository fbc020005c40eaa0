"""Lowers operators over whole rows: reductions, softmax and normalisation."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....graph import Layer, operands
from ....graph.sizes import example
from ..builder import Builder
from ..devices import GROUP_SIZE, Device
from ..launch import Argument, Launch
from ..norm_folding import FoldedNorm, epsilon_of
from ..programs import Program, enum_macros, type_macros
from ..views import FLOAT, HALF, View, walk
from .rule import Rule, constant, one_output

_FOLDS = "sum", "max", "min", "product"
_HELD = 2, 3, 6, 8
"""How many quads of a row one work-item of a normalisation may keep in registers."""
_MANY_ELEMENTS = 1 << 20
"""From this size on, each work-item takes more elements: fewer barriers, and still a full GPU."""


class _Reduction(NamedTuple):
    fold: str
    power: int = 0
    root: bool = False
    mean: bool = False


_REDUCTIONS = {
    "ReduceSum": _Reduction("sum"),
    "ReduceMean": _Reduction("sum", mean=True),
    "ReduceMax": _Reduction("max"),
    "ReduceMin": _Reduction("min"),
    "ReduceProd": _Reduction("product"),
    "ReduceL1": _Reduction("sum", power=1),
    "ReduceL2": _Reduction("sum", power=2, root=True),
    "ReduceSumSquare": _Reduction("sum", power=2),
    "GlobalAveragePool": _Reduction("sum", mean=True),
    "GlobalMaxPool": _Reduction("max"),
}


def _launch(
    builder: Builder,
    kernel: str,
    views: Sequence[View | None],
    axes: Sequence[int],
    *rest: Argument,
) -> None:
    """Launch a kernel of reductions.cl, with a team of work-items for each row along `axes`.

    `views` are the output, the input and any others, all of the input's rank.
    """
    out, x = views[:2]
    assert out is not None and x is not None
    kept = [axis for axis in range(x.rank) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    side_by_side = any(x.shape[axis] > 1 and x.strides[axis] == 1 for axis in kept)
    rows = math.prod(x.shape[axis] for axis in kept)
    each = 16 if example(x.size) >= _MANY_ELEMENTS else 4
    path = walk(*(view and view.transposed(kept) for view in views))
    macros = enum_macros("FOLD", _FOLDS) | type_macros(OUT=out.dtype, X=x.dtype)

    def in_groups_of(group: int) -> Launch:
        # Side by side, a small team leaves a group enough neighbouring rows for reads to coalesce.
        most = max(1, group // 16) if side_by_side and example(rows) >= group else group
        size = min(most, _power_of_two(example(length) // each))
        team = size, group // size if side_by_side else 1
        program = Program.of("strided", "reductions", GROUP=group, **macros)
        return Launch(program, kernel, rows * size, (*views, path, team, *rest), group)

    builder.launch_first_that_fits(map(in_groups_of, builder.device.group_sizes))


def _power_of_two(least: int) -> int:
    return 1 << (max(1, least) - 1).bit_length()


def _length_and_strides(axis: int, *views: View | None) -> tuple[int, tuple[int, ...]]:
    """Return the length of `axis`, and each view's stride along it."""
    steps = [view.strides[axis] if view else 0 for view in views]
    return views[0].shape[axis] if views[0] else 0, (*steps, *[0] * (4 - len(steps)))


def _reduce(builder: Builder, layer: Layer) -> View:
    x, how = builder.view(layer.inputs[0]), _REDUCTIONS[layer.op]
    pools = layer.op.startswith("Global")
    axes = range(2, x.rank) if pools else operands.reduced_axes(layer, builder.tensors) or ()
    in_range = how.mean or how.fold in ("max", "min")
    dtype = builder.output_type(layer, in_range and builder.are_narrow(layer.inputs[:1]))
    shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    out = View.ordered(shape, x.order, dtype)
    row = x.transposed(axes)
    function = _FOLDS.index(how.fold), how.power, how.root, row.size if how.mean else 1
    _launch(builder, "reduce", (out, x), axes, walk(row), *function)
    return out.viewed(*builder.output_shape(layer))


def softmax(
    builder: Builder,
    x: View,
    axis: int,
    *,
    scale: float = 1.0,
    mask: View | None = None,
    hides_below: float = -math.inf,
    logarithm: bool = False,
    zero_masked_rows: bool = False,
) -> View:
    """Launch a softmax along `axis`, optionally scaled and masked, and return the result."""
    out = View.ordered(x.shape, x.order)
    views = out, x, mask and mask.broadcast(x.shape)
    function = float(scale), hides_below, int(logarithm), int(zero_masked_rows)
    _launch(builder, "softmax", views, [axis], *_length_and_strides(axis, *views), *function)
    return out


def _softmax(builder: Builder, layer: Layer) -> View:
    x = builder.view(layer.inputs[0])
    axis = operands.axis_of(layer.attributes.get("axis", -1), x.rank)
    return softmax(builder, x, axis, logarithm=layer.op == "LogSoftmax")


def _in_registers(
    device: Device, views: Sequence[View | None], how: tuple[float, int]
) -> Iterator[Launch]:
    """Yield the launches of normalise.cl that suit these rows, in ever smaller groups."""
    out, x = views[:2]
    assert out is not None and x is not None
    if not all(view.is_aligned() for view in views if view):
        return
    quads, path = x.shape[-1] // 4, walk(*(v and v.transposed(range(x.rank - 1)) for v in views))
    # Few rows are spread widely. With many, a team is at most a warp, which needs no barrier.
    wanted, widest = (3, 32) if example(x.size) >= _MANY_ELEMENTS else (2, GROUP_SIZE)
    spread = min(widest if device.ampere else 32, _power_of_two(-(-example(quads) // wanted)))
    team = max(spread, _power_of_two(-(-example(quads) // _HELD[-1])))
    held = next(count for count in _HELD if count * team >= quads)
    types = type_macros(OUT=out.dtype, X=x.dtype)
    for group in (size for size in device.group_sizes if size >= team):
        program = Program.of("strided", "normalise", GROUP=group, TEAM=team, HELD=held, **types)
        arguments = *views, path, x.shape[-1], *how
        yield Launch(program, "normalise_quads", path[0] * team, arguments, group)


def _scale_and_bias(builder: Builder, layer: Layer) -> list[View | None]:
    return [builder.view_as(name, FLOAT) if name else None for name in map(layer.input, (1, 2))]


def _left_to_product(builder: Builder, fold: FoldedNorm, x: View) -> View | None:
    """Have the product normalise its rows, if it can. Return what stands for the norm's result."""
    if x.dtype != HALF or not builder.precision(fold.dense).tensor or not fold.is_small:
        return None
    if not fold.is_shared:
        fold.rows = x
        return x
    # The product writes its rows in the order in which it takes them.
    is_plain = x.is_dense and x.block not in builder.originals
    if not is_plain or any(builder.tensors[name].size != x.shape[-1] for name in fold.constants):
        return None
    out = View.dense(x.shape, HALF)
    fold.rows, fold.kept = x, [out, *_scale_and_bias(builder, fold.norm)]
    return out


def _normalise(builder: Builder, layer: Layer) -> View:
    x = builder.view(layer.inputs[0])
    fold = builder.foldable.get(layer)
    if fold and (result := _left_to_product(builder, fold, x)):
        builder.folded[fold.dense] = fold
        return result
    scale: View | None
    if fold and not fold.is_shared:
        builder.folded[fold.dense] = fold
        k = int(x.shape[-1])
        scale, bias = builder.derived((), ("ones", k), lambda: np.ones(k, FLOAT)), None
    else:
        scale, bias = _scale_and_bias(builder, layer)
    if layer.op == "InstanceNormalization":
        axis = 2
        scale, bias = (v and v.viewed(v.size, *[1] * (x.rank - 2)) for v in (scale, bias))
    else:
        axis = operands.axis_of(layer.attributes.get("axis", -1), x.rank)
    shape = (*x.shape[:axis], math.prod(x.shape[axis:]))
    rows = [v and builder.reshaped(v.broadcast(x.shape), shape) for v in (x, scale, bias)]
    out = View.ordered(shape, (rows[0] or x).order, builder.output_type(layer, narrow=True))
    how = epsilon_of(layer), int(layer.op != "FusedRmsNorm")
    views = out, *rows
    if not builder.launch_first_that_fits(_in_registers(builder.device, views, how)):
        _launch(builder, "normalise", views, [axis], *_length_and_strides(axis, *views), *how)
    return out.viewed(*x.shape)


RULES = {
    **dict.fromkeys(_REDUCTIONS, Rule(_reduce, (constant("axes", 1),), typed_inputs=1)),
    **dict.fromkeys(("Softmax", "LogSoftmax"), Rule(_softmax)),
    "LayerNormalization": Rule(_normalise, (one_output,)),
    **dict.fromkeys(("InstanceNormalization", "FusedRmsNorm"), Rule(_normalise)),
}
