"""Packs weights for the integer product: [groups, panels, taps, run / depth, panel, depth]."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .....graph import Layer
from .....graph.quantised import CHANNEL_AXIS
from ...kernels.quantised.matmul import UNROLL, depthwise_order
from ...kernels.quantised.vector_ops import INT8, INT16, products_per_lane
from ...program import Program
from ...view import View
from ..strided import copy
from .widening import widened

SMALL_WEIGHTS = 32 << 10
"""Up to this many weights are kept as int16, in the cache. More are kept as bytes if they fit."""

Array = NDArray[Any]


def packed(p: Program, layer: Layer, how: Hashable, make: Callable[[], Array]) -> View:
    """An array made from the layer's constants, cached under `how` for all its plans."""
    # The output's name is not enough: both branches of an If write it.
    return p.packed((layer.name, layer.inputs, layer.outputs, how), [layer.inputs[1]], make)


def pad_to_multiple(array: Array, axis: int, multiple: int) -> Array:
    """Pad one axis with zeros, up to a multiple of `multiple`."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return np.pad(array, widths) if any(widths[axis]) else array


def dense_panels(
    p: Program,
    layer: Layer,
    how: Hashable,
    arrange: Callable[[Array], Array],
    few_rows: bool = False,
) -> View:
    """Pack the constant weights of a dense product.

    `arrange` makes [groups, taps, run, columns] of the layer's weights. For `few_rows` even small
    weights are kept as bytes: each is read once a call, so all layers' compete for the cache.
    """
    depth, panel = products_per_lane(p.isa), p.isa.panel
    as_bytes = few_rows or p.tensors[layer.inputs[1]].size > SMALL_WEIGHTS

    def pack() -> Array:
        steps = centred_weights(p, layer)
        narrow = as_bytes and -128 <= steps.min() <= steps.max() < 128
        steps = arrange(steps.astype(INT8) if narrow else steps)
        steps = pad_to_multiple(pad_to_multiple(steps, 2, depth * UNROLL), 3, panel)
        cut = steps.reshape(*steps.shape[:2], -1, depth, steps.shape[3] // panel, panel)
        return cut.transpose(0, 4, 1, 2, 5, 3)

    return packed(p, layer, (how, as_bytes), pack)


def depthwise_panels(p: Program, layer: Layer) -> View:
    """Pack the weights of a depthwise convolution.

    Here `depth` counts taps, and the axis of taps counts such sets of them.
    """
    depth, panel = products_per_lane(p.isa), p.isa.panel

    def pack() -> Array:
        steps = centred_weights(p, layer)
        steps = pad_to_multiple(pad_to_multiple(steps.reshape(len(steps), -1), 0, panel), 1, depth)
        cut = steps.reshape(1, len(steps) // panel, panel, -1, 1, depth)
        return cut[:, :, depthwise_order(p.isa)].transpose(0, 1, 3, 4, 2, 5)

    return packed(p, layer, "depthwise", pack)


def panels_at_run_time(p: Program, layer: Layer) -> View:
    """Add steps that pack a right side which is not a constant, one group for each matrix."""
    w, depth, panel = p.view(layer.inputs[1]), products_per_lane(p.isa), p.isa.panel
    fill = [(0, -w.shape[-2] % (depth * UNROLL)), (0, -w.shape[-1] % panel)]
    zero_point = p.scalar(layer.attributes["weight_zero"].item(), w.dtype)
    steps = widened(p, w, zero_point, [(0, 0)] * (w.rank - 2) + fill)
    (length, columns), row = steps.shape[-2:], steps.strides[-2]
    shape = (math.prod(w.shape[:-2]), columns // panel, 1, length // depth, panel, depth)
    panels = View.dense(shape, INT16)
    copy(p, steps.strided(shape, (length * row, 2 * panel, 0, depth * row, 2, row)), panels)
    return panels


def centred_weights(p: Program, layer: Layer) -> NDArray[np.int16]:
    """The weights less their zero points."""
    axis, w = CHANNEL_AXIS[layer.op.removeprefix("Quantised")], p.value(layer.inputs[1])
    steps: NDArray[np.int16] = np.moveaxis(w, axis, -1) - layer.attributes["weight_zero"]
    return np.moveaxis(steps, -1, axis)
