"""Resize, one axis at a time, from tables of where each output falls among the inputs."""

import math
from typing import Any

import numpy as np

from ....graph import Layer, Tensors
from ....graph.resampling import COORDINATES, ROUNDINGS, ResizedAxis, known_axes
from ..kernels.indexing import interpolate
from ..kernels.tables import nearest_picks, resize_taps
from ..program import Program
from ..view import View
from .indexing import take
from .rule import ALL_BUT_FIRST_INPUT, MOVABLE, Lowering
from .strided import dense


def _axes(layer: Layer, tensors: Tensors) -> list[ResizedAxis]:
    if (axes := known_axes(layer, tensors)) is None:
        raise ValueError("its scales or sizes are not constants")
    return axes


def _geometry(resized: ResizedAxis) -> tuple[list[Any], str]:
    """The words and the `coordinates` from which `kernels.tables` places each output."""
    how = resized.layer.attributes.get("coordinate_transformation_mode", "half_pixel")
    return [resized.new, resized.old, float(resized.factor or 0)], how


def _nearest(program: Program, x: View, axis: int, resized: ResizedAxis) -> View:
    """Add a step that copies the nearest input along one axis."""
    words, how = _geometry(resized)
    rounding = resized.layer.attributes.get("nearest_mode", "round_prefer_floor")
    picks = program.filled_table(
        nearest_picks, (resized.new,), *words, coordinates=how, rounding=rounding
    )
    return take(program, x, axis, picks)


def _interpolate(program: Program, x: View, axis: int, resized: ResizedAxis) -> View:
    """Add a step that resamples one axis."""
    order, after, get = x.order, resized.new, resized.layer.attributes.get
    (words, how), taps = _geometry(resized), 2 if get("mode") == "linear" else 4
    table = program.filled_table(
        resize_taps,
        (after * taps * 3 // 2,),
        *words,
        float(get("cubic_coeff_a", -0.75)),
        coordinates=how,
        taps=taps,
        excludes_outside=bool(get("exclude_outside")),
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
        picks=table,
        shares=table.strided((), (), 8 * after * taps),
        taps=taps,
    )
    return out


def _resize(program: Program, layer: Layer) -> None:
    x, axes = program.view(layer.inputs[0]), _axes(layer, program.tensors)
    resample = _nearest if layer.attributes.get("mode", "nearest") == "nearest" else _interpolate
    for place in reversed(x.order):
        if not axes[place].is_unchanged:
            x = resample(program, x, place, axes[place])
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
