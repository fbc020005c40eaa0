"""The operators that move data about, or tell its shape."""

import math

import numpy as np

from ...graph import Layer, operands
from ...graph.shape_rules import reshaped
from ..layerwise import Workload
from .kernel import Array, Kernels, always

_LARGEST_FILLED = 1 << 20
"""A ConstantOfShape of more bytes than this is a broadcast view of its one value."""


def _listed(operand: Array | None) -> list[int]:
    return [] if operand is None else list(operand.ravel().tolist())


def _reshape(layer: Layer) -> Workload:
    allow_zero = bool(layer.attributes.get("allowzero"))
    return lambda x, shape: x.reshape(reshaped(x.shape, _listed(shape), allow_zero))


def _flatten(layer: Layer) -> Workload:
    axis = layer.attributes.get("axis", 1)
    return lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _slice(x: Array, *given: Array | None) -> Array:
    starts, ends, axes, steps = map(_listed, (*given, None, None)[:4])
    ranges = operands.ranges_of(x.shape, starts, ends, axes, steps)
    return x[tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)]


def _pad(layer: Layer) -> Workload:
    mode = layer.attributes.get("mode", "constant")

    def run(x: Array, pads: Array, value: Array | None = None, axes: Array | None = None) -> Array:
        widths = operands.widths_of(x.ndim, _listed(pads), _listed(axes))
        grown = [(max(0, before), max(0, after)) for before, after in widths]
        cuts = (slice(max(0, -before), min(0, after) or None) for before, after in widths)
        kept = x[(..., *cuts)]
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
        if mode == "constant" or not x.ndim or 0 in shape:
            blank = "" if x.dtype.kind in "OU" else 0
            y = np.full(shape, blank if value is None or not value.size else value.item(), x.dtype)
            if kept.size:
                spans = zip(grown, kept.shape, strict=True)
                y[tuple(slice(before, before + size) for (before, _), size in spans)] = kept
            return y
        if mode not in ("edge", "reflect", "wrap"):  # numpy's `empty` would show stale memory
            raise ValueError(f"there is no mode {mode!r}")
        if not kept.size:
            raise ValueError(f"nothing is left of {x.shape} to pad with")
        return np.asarray(np.pad(kept, grown, mode))

    return run


def _shape(layer: Layer) -> Workload:
    part = slice(layer.attributes.get("start"), layer.attributes.get("end"))
    return lambda x: np.array(x.shape[part], np.int64)


def _constant_of_shape(layer: Layer) -> Workload:
    value = layer.attributes.get("value", np.zeros(1, np.float32)).reshape(())

    def run(shape: Array) -> Array:
        y = np.broadcast_to(value, _listed(shape))
        return y if y.nbytes > _LARGEST_FILLED else y.copy()

    return run


def _expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, _listed(shape)))


KERNELS: Kernels = {
    "Concat": lambda layer: lambda *xs: np.concatenate(xs, layer.attributes["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "Expand": always(_expand),
    "Flatten": _flatten,
    "Gather": lambda layer: lambda x, indices: x.take(indices, layer.attributes.get("axis", 0)),
    "Identity": always(lambda x: x),
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": always(lambda x: np.array(x.size, np.int64)),
    "Slice": always(_slice),
    "Squeeze": always(lambda x, axes=None: x.squeeze(tuple(_listed(axes)) or None)),
    "Transpose": lambda layer: lambda x: x.transpose(operands.permutation(layer, x.ndim)),
    "Unsqueeze": always(lambda x, axes: np.expand_dims(x, _listed(axes))),
}
