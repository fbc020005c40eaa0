"""The Reduce operators, global pools, ArgMax, ArgMin and CumSum."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....graph import Layer, Tensors, operands
from ....graph.sizes import same
from ..jit import FLOAT32, INT32, INT64, DType
from ..kernels import reduction as kernels
from ..program import Program
from ..view import View
from .rule import ALL_BUT_FIRST_INPUT, NUMBERS, Lowering
from .strided import dense, reshaped


class Collapsed(NamedTuple):
    """A tensor laid out as a dense [outer, size, inner], where `size` covers the chosen axes."""

    view: View
    order: list[int]
    outer: int
    size: int
    inner: int

    def reduced(self, axes: Sequence[int], dtype: DType) -> View:
        """New memory for [outer, inner], with those axes kept as 1."""
        shape = tuple(1 if i in axes else n for i, n in enumerate(self.view.shape))
        return View.dense(shape, dtype, self.order)


def collapse(program: Program, x: View, axes: Sequence[int]) -> Collapsed:
    """Lay `x` out as [outer, size, inner], copying it if need be.

    Keeps the memory order if the axes are neighbours in it, else moves them to the end.
    """
    order = x.order
    long = [axis for axis in order if not same(x.shape[axis], 1)]
    places = [place for place, axis in enumerate(long) if axis in axes]
    inner = long[places[-1] + 1 :] if places and places[-1] - places[0] < len(places) else []
    outer = [axis for axis in order if axis not in axes and axis not in inner]
    parts = outer, [axis for axis in order if axis in axes], inner
    order = [axis for part in parts for axis in part]
    sizes = (math.prod(x.shape[axis] for axis in part) for part in parts)
    return Collapsed(dense(program, x, order), order, *sizes)


def reduce(program: Program, kind: str, x: View, axes: Sequence[int]) -> View:
    """Add the steps that reduce `x` over `axes`. The result keeps those axes, with size 1."""
    fold = collapse(program, x, axes)
    out, cycles = fold.reduced(axes, x.dtype), x.size / 4
    shared = {"x": fold.view, "out": out, "size": fold.size, "kind": kind, "dtype": x.dtype}
    if same(fold.inner, 1):
        program.call(kernels.reduce_rows, fold.outer, cycles, **shared)
    else:
        groups = -(-fold.inner // (kernels.COLUMN_VECTORS * program.isa.lanes))
        program.call(
            kernels.reduce_columns, fold.outer * groups, cycles, inner=fold.inner, **shared
        )
    return out


def _bind_result(program: Program, layer: Layer, result: View) -> None:
    name = layer.outputs[0]
    program.bind(name, reshaped(program, result, program.tensors[name].dims))


def _reduce(program: Program, layer: Layer) -> None:
    x, axes = program.view(layer.inputs[0]), operands.reduced_axes(layer, program.tensors)
    _bind_result(program, layer, reduce(program, layer.op.removeprefix("Reduce"), x, axes or ()))


def _global_pool(program: Program, layer: Layer) -> None:
    x, kind = program.view(layer.inputs[0]), "Max" if layer.op == "GlobalMaxPool" else "Mean"
    _bind_result(program, layer, reduce(program, kind, x, range(2, x.rank)))


def _arg_extreme(program: Program, layer: Layer) -> None:
    x = program.view(layer.inputs[0])
    axes = [operands.axis_of(layer.attributes.get("axis", 0), x.rank)]
    fold = collapse(program, x, axes)
    out = fold.reduced(axes, INT64)
    program.call(
        kernels.arg_extreme,
        fold.outer * -(-fold.inner // program.isa.lanes),
        x.size // 2,
        x=fold.view,
        out=out,
        size=fold.size,
        inner=fold.inner,
        last=bool(layer.attributes.get("select_last_index")),
        in_rows=bool(fold.inner == 1),
        largest=layer.op == "ArgMax",
        dtype=x.dtype,
    )
    _bind_result(program, layer, out)


def _check_count(layer: Layer, tensors: Tensors) -> str | None:
    shape = tensors[layer.inputs[0]].dims
    size = shape[operands.axis_of(layer.attributes.get("axis", 0), len(shape))]
    return None if size < 1 << 31 else "it counts places in 32 bits"


def _summed_axis(layer: Layer, tensors: Tensors) -> int:
    (axis,) = operands.integers(layer, 1, tensors) or []
    return operands.axis_of(axis, len(tensors[layer.inputs[0]].dims))


def _cumulative_sum(program: Program, layer: Layer) -> None:
    fold = collapse(program, program.view(layer.inputs[0]), [_summed_axis(layer, program.tensors)])
    program.call(
        kernels.cumulative_sum,
        fold.outer * fold.inner,
        fold.view.size * 3,
        x=fold.view,
        out=program.output(layer.outputs[0], fold.order, dense=True),
        size=fold.size,
        inner=fold.inner,
        exclusive=layer.attributes.get("exclusive", 0),
        reverse=layer.attributes.get("reverse", 0),
        dtype=fold.view.dtype,
    )


_ALSO_FOR_INTEGERS = Lowering(_reduce, {FLOAT32, INT32, INT64}, ALL_BUT_FIRST_INPUT)

LOWERINGS = {
    **{
        f"Reduce{kind}": Lowering(_reduce, constants=ALL_BUT_FIRST_INPUT)
        for kind in kernels.REDUCTIONS
    },
    **{f"Reduce{kind}": _ALSO_FOR_INTEGERS for kind in ("Max", "Min", "Prod", "Sum")},
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), Lowering(_global_pool)),
    **dict.fromkeys(("ArgMax", "ArgMin"), Lowering(_arg_extreme, NUMBERS, check=_check_count)),
    "CumSum": Lowering(_cumulative_sum, NUMBERS, ALL_BUT_FIRST_INPUT),
}
