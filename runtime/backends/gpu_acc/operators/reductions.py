"""Lowers operators over whole rows: reductions, softmax and normalisation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....graph import Layer, operands
from ..builder import Builder
from ..devices import GROUP_SIZE
from ..launch import Argument
from ..programs import Program, enum_macros
from ..views import View, walk
from .rule import Rule, constant, one_output

_FOLDS = "sum", "max", "min", "product"
_PROGRAM = Program.of("strided", "reductions", **enum_macros("FOLD", _FOLDS))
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
    x = views[1]
    assert x is not None
    kept = [axis for axis in range(x.rank) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    side_by_side = any(x.shape[axis] > 1 and x.strides[axis] == 1 for axis in kept)
    rows = x.size // length
    # Side by side, a small team leaves a group enough neighbouring rows for its reads to coalesce.
    most = GROUP_SIZE // 16 if side_by_side and rows >= GROUP_SIZE else GROUP_SIZE
    each = 16 if x.size >= _MANY_ELEMENTS else 4
    size = min(most, 1 << (max(1, length // each) - 1).bit_length())
    team = size, GROUP_SIZE // size if side_by_side else 1
    path = walk(*(view and view.transposed(kept) for view in views))
    builder.launch(_PROGRAM, kernel, rows * size, *views, path, team, *rest)


def _length_and_strides(axis: int, *views: View | None) -> tuple[int, tuple[int, ...]]:
    """Return the length of `axis`, and each view's stride along it."""
    steps = [view.strides[axis] if view else 0 for view in views]
    return views[0].shape[axis] if views[0] else 0, (*steps, *[0] * (4 - len(steps)))


def _reduce(builder: Builder, layer: Layer) -> View:
    x, how = builder.view(layer.inputs[0]), _REDUCTIONS[layer.op]
    pools = layer.op.startswith("Global")
    axes = range(2, x.rank) if pools else operands.reduced_axes(layer, builder.tensors) or ()
    out = View.ordered(tuple(1 if i in axes else n for i, n in enumerate(x.shape)), x.order)
    row = x.transposed(axes)
    function = _FOLDS.index(how.fold), how.power, how.root, float(row.size if how.mean else 1)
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


def _normalise(builder: Builder, layer: Layer) -> View:
    x, scale, bias = (builder.optional(layer, slot) for slot in range(3))
    assert x is not None
    if layer.op == "InstanceNormalization":
        axis = 2
        scale, bias = (v and v.viewed(v.size, *[1] * (x.rank - 2)) for v in (scale, bias))
    else:
        axis = operands.axis_of(layer.attributes.get("axis", -1), x.rank)
    shape = (*x.shape[:axis], math.prod(x.shape[axis:]))
    rows = [v and builder.reshaped(v.broadcast(x.shape), shape) for v in (x, scale, bias)]
    out = View.ordered(shape, (rows[0] or x).order)
    epsilon = float(layer.attributes.get("epsilon", 1e-5))
    _launch(
        builder, "normalise", (out, *rows), [axis], *_length_and_strides(axis, out, *rows), epsilon
    )
    return out.viewed(*x.shape)


RULES = {
    **dict.fromkeys(_REDUCTIONS, Rule(_reduce, (constant("axes", 1),), typed_inputs=1)),
    **dict.fromkeys(("Softmax", "LogSoftmax"), Rule(_softmax)),
    "LayerNormalization": Rule(_normalise, (one_output,)),
    "InstanceNormalization": Rule(_normalise),
}
