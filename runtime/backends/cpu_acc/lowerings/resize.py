"""Resize, one axis at a time, from tables of where each output falls among the inputs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Layer, Tensors
from ....graph.resampling import COORDINATES, ROUNDINGS, ResizedAxis, known_axes
from ..jit import FLOAT32, INT64
from ..kernels.indexing import interpolate
from ..program import Program
from ..view import View
from .indexing import take
from .rule import ALL_BUT_FIRST_INPUT, MOVABLE, Lowering
from .strided import dense

Array = NDArray[Any]


def _axes(layer: Layer, tensors: Tensors) -> list[ResizedAxis]:
    if (axes := known_axes(layer, tensors)) is None:
        raise ValueError("its scales or sizes are not constants")
    return axes


def _picks(resized: ResizedAxis) -> Array:
    return resized.taps()[0]


def _shares(resized: ResizedAxis) -> Array:
    return resized.taps()[1]


def _interpolate(program: Program, x: View, axis: int, resized: ResizedAxis) -> View:
    """Add a step that resamples one axis."""
    order, after, taps = (
        x.order,
        resized.new,
        2 if resized.layer.attributes["mode"] == "linear" else 4,
    )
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
        picks=program.computed_table((after, taps), INT64, _picks, resized),
        shares=program.computed_table((after, taps), FLOAT32, _shares, resized),
        taps=taps,
    )
    return out


def _resize(program: Program, layer: Layer) -> None:
    x, axes = program.view(layer.inputs[0]), _axes(layer, program.tensors)
    for place in reversed(x.order):
        if axes[place].is_unchanged:
            continue
        if layer.attributes.get("mode", "nearest") == "nearest":
            x = take(
                program,
                x,
                place,
                program.computed_table((axes[place].new,), INT64, ResizedAxis.nearest, axes[place]),
            )
        else:
            x = _interpolate(program, x, place, axes[place])
    program.bind(layer.outputs[0], x)


def _check(layer: Layer, tensors: Tensors) -> str | None:
    get, axes = layer.attributes.get, _axes(layer, tensors)
    is_float = tensors[layer.inputs[0]].dtype == np.float32
    choices: dict[str, Any] = {
        "mode": ("nearest", "linear", "cubic") if is_float else ("nearest",),
        "coordinate_transformation_mode": COORDINATES,
        "nearest_mode": ROUNDINGS,
    }
    for name, known in choices.items():
        if name in layer.attributes and get(name) not in known:
            return f"it has no kernel for {name} {get(name)!r} here"
    if not all(x.factor is None or 2**-60 < x.factor < 2**60 for x in axes):
        return "a scale is out of range"
    shrinks = (x.new < x.old if x.factor is None else x.factor < 1 for x in axes)
    return "it has no kernel for antialiasing" if get("antialias") and any(shrinks) else None


LOWERINGS = {
    "Resize": Lowering(_resize, MOVABLE, ALL_BUT_FIRST_INPUT, _check, builds_axis_table=True)
}
