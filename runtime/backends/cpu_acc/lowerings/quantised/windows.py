"""Pools, means and bilinear resizing of 8-bit tensors."""

import functools
import math
from typing import Any, Literal

import numpy as np

from .....graph import Layer, Window
from .....graph import quantised as formulas
from ...jit import FLOAT32, INT32, Code, DType, Float, Int, Words, kernel, where
from ...kernels.quantised.vector_ops import BYTES, INT16, UINT8, covering, rounded, width_for
from ...program import Program
from ...view import View
from ..images import image, output_image, taps_within
from ..rule import Lowering
from ..strided import with_dense_rows
from .widening import widened, windowed


@kernel
def pool_bytes(
    k: Code,
    x: Int,
    starts: Words,
    taps: Words,
    tap_count: Int,
    y: Int,
    targets: Words,
    channels: Int,
    counts: Words,
    period: Int,
    factor: Float,
    offset: Float,
    low: Float,
    high: Float,
    *,
    function: Literal["MaxPool", "AveragePool", "Mean"],
    lanes: int,
) -> None:
    """A task is a pixel of the result, from int16 values. `low` and `high` are stored values.

    An average divides by its pixel's entry in `counts`, which repeat with a `period`.
    """
    is_largest = function == "MaxPool"
    for pixel in k.tasks():
        start, target = x + starts[pixel], y + targets[pixel]
        for channel in covering(k, 0, channels, lanes):
            total = k.variable(k.constant(0, INT16 if is_largest else INT32, lanes))
            for tap in k.range(0, tap_count):
                values = k.load(start + channel * 2, INT16, lanes, offset=taps[tap])
                so_far = total.value
                total.value = (
                    so_far.intrinsic("smax", values) if is_largest else so_far + values.to(INT32)
                )
            real = total.value.to(FLOAT32)
            if function == "AveragePool":
                count = counts[pixel % period]
                size = ((abs(real) + (count >> 1).to(FLOAT32)) / count.to(FLOAT32)).intrinsic(
                    "floor"
                )
                real = where(real < 0, -size, size)
            stored = rounded(real * factor + offset, low, high).to(UINT8)
            k.store(target, stored, offset=channel)


def _call(p: Program, layer: Layer, starts: View, taps: View, y: View, **arguments: Any) -> None:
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
        lanes=width_for(p.isa, channels),
        **{"counts": None, "period": 1, "factor": 1} | arguments,
    )


def _pool(p: Program, layer: Layer) -> None:
    """Values are counted from the one that padding should have: the least, or 0 for a sum."""
    x, function = p.view(layer.inputs[0]), layer.attributes["function"]
    window = Window.of(layer, x.shape[2:])
    origin = np.iinfo(x.dtype).min if function == "MaxPool" else 0
    starts, taps = windowed(p, x, p.scalar(origin, x.dtype), window)
    along = [taps_within(window, axis, 0, size)[:, 2] for axis, size in enumerate(x.shape[2:])]
    counts = p.table(np.maximum(functools.reduce(np.multiply.outer, along), 1))
    y = output_image(p, layer.outputs[0])
    _call(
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
    _call(
        p, layer, starts, taps, y, function="Mean", factor=factor, offset=get("result").zero_point
    )


@kernel
def resize_bytes(
    k: Code,
    x: Int,
    rows: Words,
    columns: Words,
    width: Int,
    y: Int,
    targets: Words,
    pixel_step: Int,
    channels: Int,
    *,
    dtype: DType,
    lanes: int,
) -> None:
    """A task is a row of the result. A row or a column is two offsets and the second's weight."""
    bits = formulas.RESIZE_BITS
    for row in k.tasks():
        top, bottom, down = (rows[row * 3 + i] for i in range(3))
        for column in k.range(0, width):
            left, right, across = (columns[column * 3 + i] for i in range(3))
            for channel in covering(k, 0, channels, lanes):
                mixed = []
                for line in (x + top + channel, x + bottom + channel):
                    a, b = (k.load(line, dtype, lanes, offset=at).to(INT32) for at in (left, right))
                    mixed.append((a << bits) + (b - a) * across.to(INT32))
                total = (mixed[0] << bits) + (mixed[1] - mixed[0]) * down.to(INT32)
                stored = ((total + (1 << 2 * bits - 1)) >> 2 * bits).to(UINT8)
                k.store(y + targets[row] + column * pixel_step, stored, offset=channel)


def _resize(p: Program, layer: Layer) -> None:
    x, y = with_dense_rows(p, image(p, layer.inputs[0])), output_image(p, layer.outputs[0])
    rows, columns = (
        formulas.resize_taps(layer.attributes["mode"], x.shape[i], y.shape[i]).T * [step, step, 1]
        for i, step in enumerate(x.strides[1:3], 1)
    )
    items = np.multiply.outer(np.arange(x.shape[0]) * x.strides[0], [1, 1, 0])
    p.call(
        resize_bytes,
        math.prod(y.shape[:2]),
        y.size,
        x=x,
        rows=p.table(items[:, None] + rows),
        columns=p.table(columns),
        width=y.shape[2],
        y=y,
        targets=p.offsets(y.shape[:2], y.strides[:2]),
        pixel_step=y.strides[2],
        channels=y.shape[3],
        dtype=x.dtype,
        lanes=width_for(p.isa, y.shape[3]),
    )


LOWERINGS = {
    "QuantisedMean": Lowering(_mean, BYTES),
    "QuantisedPool": Lowering(_pool, BYTES, tabulates=True),
    "QuantisedResize": Lowering(_resize, BYTES, tabulates=True),
}
