"""Resize, one axis at a time, from tables of where each output falls among the inputs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Layer, Tensors, operands
from ..kernels.indexing import interpolate
from ..program import Program
from ..view import View
from .indexing import take
from .rule import ALL_BUT_FIRST_INPUT, MOVABLE, Lowering
from .strided import dense

Array = NDArray[Any]

_COORDINATES: dict[str, Callable[[Array, np.float32, int, int], Array]] = {
    "half_pixel": lambda i, scale, old, new: (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, old, new: ((i + 0.5) / scale - 0.5) * (new > 1),
    "half_pixel_symmetric": lambda i, scale, old, new: (i + 0.5 - new / 2) / scale + (old - 1) / 2,
    "align_corners": lambda i, scale, old, new: i * (old - 1) / max(1, new - 1),
    "asymmetric": lambda i, scale, old, new: i / scale,
}
"""Where output `i` lies along the input. They are worked in float32, as the scales are."""

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _scales(layer: Layer, tensors: Tensors) -> list[float]:
    """The scale of each axis: as given, or else the ratio of the sizes."""
    old, new = tensors[layer.inputs[0]].dims, tensors[layer.outputs[0]].dims
    scales = [after / before for before, after in zip(old, new, strict=True)]
    given = tensors[layer.inputs[2]].value if layer.input(2) else None
    if given is not None and given.size:
        axes = operands.axes_of(layer.attributes.get("axes") or range(len(old)), len(old))
        for axis, scale in zip(axes, given.ravel().tolist(), strict=True):
            scales[axis] = scale
    return scales


def _taps(layer: Layer, places: Array, size: int) -> tuple[Array, Array]:
    """The inputs that each output mixes, and their weights."""
    if layer.attributes["mode"] == "linear":
        picks = np.floor(places)[:, None] + [0, 1]
        shares = 1 - abs(picks - places[:, None])
    else:
        a = layer.attributes.get("cubic_coeff_a", -0.75)
        picks = np.floor(places)[:, None] + [-1, 0, 1, 2]
        d = abs(picks - places[:, None])
        shares = np.where(
            d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        )
    if layer.attributes.get("exclude_outside"):
        shares *= (picks >= 0) & (picks < size)
        shares /= shares.sum(axis=1, keepdims=True)
    return picks.clip(0, size - 1).astype(np.int64), shares.astype(np.float32)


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
        shares=program.table(shares),
        taps=taps,
    )
    return out


def _resize(program: Program, layer: Layer) -> None:
    x, get = program.view(layer.inputs[0]), layer.attributes.get
    shape, scales = program.tensors[layer.outputs[0]].dims, _scales(layer, program.tensors)
    locate = _COORDINATES[get("coordinate_transformation_mode", "half_pixel")]
    for axis in reversed(x.order):
        old, new = x.shape[axis], shape[axis]
        if old == new and scales[axis] == 1:
            continue
        places = locate(np.arange(new, dtype=np.float32), np.float32(scales[axis]), old, new)
        if get("mode", "nearest") == "nearest":
            nearest = _ROUNDINGS[get("nearest_mode", "round_prefer_floor")](places)
            x = take(program, x, axis, nearest.astype(float).clip(0, old - 1))
        else:
            x = _interpolate(program, x, axis, *_taps(layer, places, old))
    program.bind(layer.outputs[0], x)


def _check(layer: Layer, tensors: Tensors) -> str | None:
    get, scales = layer.attributes.get, _scales(layer, tensors)
    is_float = tensors[layer.inputs[0]].dtype == np.float32
    choices: dict[str, Any] = {
        "mode": ("nearest", "linear", "cubic") if is_float else ("nearest",),
        "coordinate_transformation_mode": _COORDINATES,
        "nearest_mode": _ROUNDINGS,
        "keep_aspect_ratio_policy": ("stretch",),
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
