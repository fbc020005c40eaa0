"""Resize, one axis at a time, from tables of where each output falls among the inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Layer, Tensors
from ....graph.resampling import COORDINATES, ROUNDINGS, ResizedAxis, resized_axes
from ..kernels.indexing import interpolate
from ..program import Program
from ..view import View
from .indexing import take
from .rule import ALL_BUT_FIRST_INPUT, MOVABLE, Lowering
from .strided import dense

Array = NDArray[Any]


def _axes(layer: Layer, tensors: Tensors) -> list[ResizedAxis]:
    given = (tensors[name].value if name else None for name in map(layer.input, (1, 2, 3)))
    return resized_axes(layer, tensors[layer.inputs[0]].dims, *given)


def _interpolate(program: Program, x: View, axis: int, picks: Array, shares: Array) -> View:
    """Add a step that resamples one axis, from the inputs `picks` with the weights `shares`."""
    order, (after, taps) = x.order, picks.shape
    out = View.dense((*x.shape[:axis], after, *x.shape[axis + 1 :]), x.dtype, order)
    inner = math.prod(x.shape[i] for i in order[order.index(axis) + 1 :])
    program.call(
        interpolate,
        out.size // inner,
        out.size / 2,
        x=dense(program, x, order),
        out=out,
        before=x.shape[axis],
        after=after,
        inner=inner,
        picks=program.table(picks),
        shares=program.table(shares.astype(np.float32)),
        taps=taps,
    )
    return out


def _resize(program: Program, layer: Layer) -> None:
    x, axes = program.view(layer.inputs[0]), _axes(layer, program.tensors)
    for place in reversed(x.order):
        if axes[place].is_unchanged:
            continue
        if layer.attributes.get("mode", "nearest") == "nearest":
            x = take(program, x, place, axes[place].nearest())
        else:
            x = _interpolate(program, x, place, *axes[place].taps())
    program.bind(layer.outputs[0], x)


def _check(layer: Layer, tensors: Tensors) -> str | None:
    get, scales = layer.attributes.get, [axis.scale for axis in _axes(layer, tensors)]
    is_float = tensors[layer.inputs[0]].dtype == np.float32
    choices: dict[str, Any] = {
        "mode": ("nearest", "linear", "cubic") if is_float else ("nearest",),
        "coordinate_transformation_mode": COORDINATES,
        "nearest_mode": ROUNDINGS,
    }
    for name, known in choices.items():
        if name in layer.attributes and get(name) not in known:
            return f"it has no kernel for {name} {get(name)!r} here"
    if not all(2**-60 < scale < 2**60 for scale in scales):
        return "a scale is out of range"
    return "it has no kernel for antialiasing" if get("antialias") and min(scales) < 1 else None


LOWERINGS = {
    "Resize": Lowering(_resize, MOVABLE, ALL_BUT_FIRST_INPUT, _check, builds_axis_table=True)
}
