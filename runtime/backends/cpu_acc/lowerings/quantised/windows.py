"""Pools, means and bilinear resizing of 8-bit tensors."""

import itertools
import math
from typing import Any

import numpy as np

from .....graph import Layer, Window
from .....graph import quantised as formulas
from ...kernels.quantised.vector_ops import (
    BYTES,
    lanes_for,
)
from ...kernels.quantised.windows import pool_bytes, resize_bytes
from ...kernels.tables import fixed_point_taps, window_counts
from ...program import Program
from ...view import View
from ..images import along_axis, image, output_image
from ..rule import Lowering
from ..strided import with_dense_rows
from .widening import widened, windowed


def _call_pool(
    p: Program, layer: Layer, starts: View, taps: View, y: View, **arguments: Any
) -> None:
    """Add one call of the pooling kernel."""
    result, channels = layer.attributes["result"], y.shape[-1]
    p.call(
        pool_bytes,
        starts.size,
        y.size * (taps.size / 8 + 1),
        x=starts,
        starts=p.offsets(starts.shape, starts.strides),
        taps=p.offsets(taps.shape, taps.strides),
        tap_count=taps.size,
        y=y,
        targets=p.offsets(y.shape[:-1], y.strides[:-1]),
        channels=channels,
        low=result.low,
        high=result.high,
        lanes=lanes_for(p.isa, channels),
        **{"counts": None, "period": 1, "factor": 1} | arguments,
    )


def _pool(p: Program, layer: Layer) -> None:
    """Lower MaxPool or AveragePool.

    Values are counted from the one that padding should have: the least, or 0 for a sum.
    """
    x, function = p.view(layer.inputs[0]), layer.attributes["function"]
    window = Window.of(layer, x.shape[2:])
    origin = np.iinfo(x.dtype).min if function == "MaxPool" else 0
    starts, taps = windowed(p, x, p.scalar(origin, x.dtype), window)
    axes = [along_axis(window, axis, size) for axis, size in enumerate(x.shape[2:])]
    words = math.prod(window.output), len(axes), *itertools.chain(*axes[::-1])
    counts = p.filled_table(window_counts, window.output, *words)
    y = output_image(p, layer.outputs[0])
    _call_pool(
        p,
        layer,
        starts,
        taps,
        y,
        function=function,
        offset=origin,
        counts=counts,
        period=counts.size,
    )


def _mean(p: Program, layer: Layer) -> None:
    """Lower a mean as a pool whose window is the reduced axes."""
    x, get = p.view(layer.inputs[0]), layer.attributes.__getitem__
    factor, axes = formulas.mean_multiplier(layer, x.shape), get("axes")
    # A last axis of size 1 gives the kernel its channels where all the others are summed over.
    x, kept = x.strided((*x.shape, 1), (*x.strides, 1)), [i for i in x.order if i not in axes]
    channel = kept[-1:] or [x.rank - 1]
    shown = [i for i in range(x.rank - 1) if get("keepdims") or i not in axes]
    summed = [axis for axis in x.order if axis in axes]
    zero_point = p.scalar(get("operand").zero_point, x.dtype)
    steps = widened(p, x.transposed([*kept[:-1], *summed, *channel]), zero_point)
    outer = len(kept[:-1])
    order = sorted(
        range(len(shown)), key=lambda i: kept.index(shown[i]) if shown[i] in kept else -1
    )
    y = p.output(layer.outputs[0], order, dense=True)
    y = y.strided((y.size // steps.shape[-1], steps.shape[-1]), (steps.shape[-1], 1))
    starts, taps = steps.transposed(range(outer)), steps.transposed(range(outer, steps.rank - 1))
    _call_pool(
        p, layer, starts, taps, y, function="Mean", factor=factor, offset=get("result").zero_point
    )


def _resize(p: Program, layer: Layer) -> None:
    x, y = with_dense_rows(p, image(p, layer.inputs[0])), output_image(p, layer.outputs[0])
    mode, (batch, height, width, _) = layer.attributes["mode"], y.shape
    down = height, x.shape[1], x.strides[1], batch, x.strides[0]
    rows = p.filled_table(fixed_point_taps, (batch, height, 3), *down, mode=mode)
    across = width, x.shape[2], x.strides[2], 1, 0
    columns = p.filled_table(fixed_point_taps, (width, 3), *across, mode=mode)
    p.call(
        resize_bytes,
        math.prod(y.shape[:2]),
        y.size,
        x=x,
        rows=rows,
        columns=columns,
        width=y.shape[2],
        y=y,
        targets=p.offsets(y.shape[:2], y.strides[:2]),
        pixel_step=y.strides[2],
        channels=y.shape[3],
        dtype=x.dtype,
        lanes=lanes_for(p.isa, y.shape[3]),
    )


LOWERINGS = {
    "QuantisedMean": Lowering(_mean, BYTES),
    "QuantisedPool": Lowering(_pool, BYTES, builds_axis_table=True),
    "QuantisedResize": Lowering(_resize, BYTES, builds_axis_table=True),
}
