"""Cuts an integer product into tasks that suit the caches, and says how its sums are finished."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .....graph import Activation, Layer
from .....graph.quantised import BIAS, SCALE, product_multipliers
from .....graph.sizes import Indices, is_symbolic, larger
from ...kernels.quantised.few_rows import few_rows_product
from ...kernels.quantised.matmul import integer_product
from ...program import Program
from ...view import View
from ..blocking import level_1_budget, level_2_budget
from ..strided import dense, with_dense_rows
from .panels import SMALL_WEIGHTS, packed, pad_to_multiple

FEW_ROWS = 16
"""Up to this many rows go to `multiply_few_rows`."""


class Destination(NamedTuple):
    """A result and its residual, which lie alike in memory. The last axis has all the columns."""

    y: View
    residual: View | None

    def sliced(self, axis: int, kept: Indices) -> "Destination":
        residual = self.residual and self.residual.sliced(axis, kept)
        return Destination(self.y.sliced(axis, kept), residual)


def multiply(
    p: Program,
    layer: Layer,
    starts: View,
    taps: View,
    weights: View,
    to: Destination,
    group_steps: tuple[int, int] = (0, 0),
    depthwise: bool = False,
) -> None:
    """Add one call of the integer product kernel.

    `starts` and `taps` are views of the image. `group_steps` count its values and `y`'s.
    """
    y, (groups, panels, tap_count, steps, _, depth) = to.y, weights.shape
    rows, columns, run = starts.size, y.shape[-1] // groups, 2 * steps * depth
    tap_offsets = p.offsets(taps.shape, taps.strides)
    if depthwise:  # the last set may lack a tap, whose weights are zero
        tap_count, run = tap_count * depth, 2
        tap_offsets = p.offsets((2, *taps.shape), (0, *taps.strides))
    fresh = 4 * columns if depthwise else max(run * math.isqrt(tap_count), columns)
    block = _block_rows(p, rows, fresh, weights.size <= SMALL_WEIGHTS, groups * panels)
    if weights.dtype.itemsize == 1:
        p.need_scratch(tap_count * run * p.isa.panel)
    p.call(
        integer_product,
        groups * panels * -(-rows // block),
        rows * (weights.size / (10 if depthwise else 25) + y.shape[-1] / 3),
        image=starts,
        starts=p.offsets(starts.shape, starts.strides),
        taps=tap_offsets,
        tap_count=tap_count,
        run=run,
        weights=weights,
        weight_size=weights.dtype.itemsize,
        y=y,
        targets=p.offsets(y.shape[:-1], y.strides[:-1]),
        rows=rows,
        block=block,
        columns=columns,
        group_steps=[2 * group_steps[0], y.dtype.itemsize * group_steps[1]],
        depthwise=depthwise,
        activation=Activation.after(layer).kind,
        **output_arguments(p, layer, to.residual, rows, (groups, columns)),
    )


def multiply_few_rows(
    p: Program, layer: Layer, x: View, zero_points: View, weights: View, to: Destination
) -> None:
    """Add the one step that multiplies the 8-bit rows of `x` by a single matrix.

    There may be a zero point for each index of the first axis.
    """
    x, y, (_, panels, _, steps, _, depth) = with_dense_rows(p, x), to.y, weights.shape
    rows, run = math.prod(x.shape[:-1]), 2 * steps * depth
    p.need_scratch(rows * run)
    p.call(
        few_rows_product,
        panels,
        (rows + 1) * weights.size / 25,
        x=x,
        sources=p.offsets(x.shape[:-1], x.strides[:-1]),
        zero_points=zero_points,
        zero_point_offsets=item_offsets(p, zero_points, rows),
        rows=rows,
        depth=x.shape[-1],
        run=run,
        weights=weights,
        y=y,
        targets=p.offsets(y.shape[:-1], y.strides[:-1]),
        columns=y.shape[-1],
        dtype=x.dtype,
        weight_dtype=weights.dtype,
        activation=Activation.after(layer).kind,
        **output_arguments(p, layer, to.residual, rows, (1, y.shape[-1])),
    )


def item_offsets(p: Program, values: View, rows: int) -> View:
    """Each row's offset into `values`, which has one value in all or one for each batch item."""
    step = values.strides[0] if values.size > 1 else 0
    return p.offsets((values.size, -(-rows // values.size)), (step, 0))


def _block_rows(p: Program, rows: int, fresh: int, weights_stay: bool, tasks_per_block: int) -> int:
    """The rows in a block, sized for the cache and the count of threads.

    `fresh` is about how many bytes a row touches that the row before it has not.
    """
    height, threads = p.isa.tile_rows, p.config.threads
    tiles = -(-rows // height)
    blocks = -(
        -tiles
        // max(4, (level_1_budget() if weights_stay else level_2_budget()) // fresh // height)
    )
    if threads > 1 and tasks_per_block < 4 * threads:
        blocks = larger(blocks, 4 * threads)
    return -(-tiles // blocks) * height


def output_arguments(
    p: Program, layer: Layer, residual: View | None, rows: int, shape: tuple[int, int]
) -> dict[str, Any]:
    """The kernel's arguments that turn sums into the result: int32, bytes or floats."""

    def per_channel(what: str, make: Callable[[], Any]) -> View:
        """Pack a value for each channel, repeated for each matrix of a batch."""
        stored = (1, shape[1]) if is_symbolic(shape[:1]) else shape
        values = packed(
            p,
            layer,
            (what, stored),
            lambda: pad_to_multiple(np.resize(make(), stored), 1, p.isa.panel),
        )
        return dense(p, values.broadcast((shape[0], values.shape[1])))

    if not layer.input(SCALE):
        return {"result": "sums", "finishing": None}
    name, scale = layer.input(BIAS), layer.inputs[SCALE]
    bias = per_channel("bias", lambda: p.value(name) if name else np.int32(0))
    if grid := layer.attributes.get("result"):
        factors = per_channel("factors", lambda: product_multipliers(layer, p.value(scale)))
        bounds = (float(bound) for bound in grid.steps)
        return {"result": "bytes", "finishing": [bias, factors, grid.zero_point, *bounds]}
    factors = per_channel("factors", lambda: layer.attributes["weight_scale"])
    scales, activation = p.view(scale), Activation.after(layer)
    parameters = float(activation.alpha), float(activation.beta)
    return {
        "result": "floats",
        "finishing": [bias, factors, residual, *parameters, scales, item_offsets(p, scales, rows)],
    }
