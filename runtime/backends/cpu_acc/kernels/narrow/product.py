"""The products of bytes and of bfloat16.

A thread first packs a band of rows into its scratch: it joins each row's taps, and converts them.
It then takes the band through panels of weights, and finishes each tile of sums as it comes.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from ...jit import FLOAT32, INT32, Code, DType, Int, Value, Words, kernel, routine, where
from ..epilogue import ACTIVATIONS
from ..quantised.matmul import OutputWriter, Result
from ..quantised.vector_ops import UINT8, overlapping_indices
from .dots import DOTS, Dot, rounded
from .sums import TileSums

Conversion = Literal["none", "flip_sign", "bfloat16"]

_Finish = Callable[[Value, Value], None]
"""Takes a row's index and its sums for one panel."""
_AMX_PREFETCHES = 4, 2
"""The streams in which the next panel is fetched, and each one's prefetches in a step."""
_MAX_PACE = 128


@routine
def pack_rows(
    k: Code,
    target: Int,
    stride: Int,
    depth: Int,
    x: Int,
    starts: Words,
    count: Int,
    taps: Words,
    tap_count: Int,
    run: Int,
    *,
    conversion: Conversion,
    lanes: int,
    step: int,
) -> None:
    """Copy `count` rows, each a `run` of values at every tap, and pad them to `depth` bytes."""
    dtype, size = (FLOAT32, 2) if conversion == "bfloat16" else (UINT8, 1)
    for row in k.range(0, count):
        start, packed = x + starts[row], target + row * stride
        k.store(packed + depth - step, k.constant(0, UINT8, step))
        for tap in k.range(0, tap_count):
            source, part = start + taps[tap], packed + tap * run * size
            for index in overlapping_indices(k, 0, run, lanes):
                values = k.load(source, dtype, lanes, offset=index * dtype.itemsize)
                if conversion != "none":
                    values = rounded(values) if conversion == "bfloat16" else values ^ 0x80
                k.store(part, values, offset=index * size)


def _through_panel(
    k: Code,
    tile: TileSums,
    first: Value,
    end: Value,
    weights: Value,
    finish: _Finish,
    fetch_row: Callable[[Value], None],
) -> None:
    """Multiply the packed rows by one panel, and meanwhile fetch the next, evenly over the tiles.

    AMX works beside the vector units, so there a tile is finished during the next one's steps.
    """
    dot, line = tile.dot, k.constant(4 * tile.dot.panel)
    streams, prefetches = _AMX_PREFETCHES if dot.is_amx else (2, 1)
    share, tiles = dot.step * dot.panel // (streams * prefetches), (end - first - 1) // dot.rows + 1
    ahead = k.variable(weights + tile.depth * dot.panel)
    pace = ((share - 1) // tiles + 1).at_most(_MAX_PACE)
    rows_a_step = (dot.rows * dot.step - 1) // tile.depth + 1
    sums = k.stack(4 * dot.rows * dot.panel)
    unfinished, summed, its_sums = k.variable(first), k.variable(first), k.variable(sums)

    def finish_up_to(stop: Value) -> None:
        for row in k.range(unfinished.value, stop):
            finish(row, k.load(its_sums.value, dot.sums, dot.panel))
            its_sums.value += line
        unfinished.value = stop

    def each_step() -> None:
        for _ in range(prefetches):
            for stream in range(streams):
                k.prefetch(ahead.value, tile.depth * (dot.panel // streams * stream))
            ahead.value += pace
        if dot.is_amx:
            finish_up_to((unfinished.value + rows_a_step).at_most(summed.value))

    for _ in k.repeat(lambda: summed.value < end):
        start = summed.value
        is_tall = end - start > max(tile.low_rows, 2)
        stop = (start + where(is_tall, start.like(dot.rows), tile.low_rows)).at_most(end)
        for row in k.range(start, stop):
            fetch_row(row)
        for tall in k.branches(is_tall):
            height = dot.rows if tall else tile.low_rows
            packed = k.scratch + (start - first) * tile.stride
            tile.multiply(height, packed, weights, (sums, line), each_step)
        summed.value, its_sums.value = stop, sums
        if not dot.is_amx:
            finish_up_to(stop)
    if dot.is_amx:
        finish_up_to(end)


def _multiply(
    k: Code,
    dot: Dot,
    left: Words,
    right: Words,
    grid: Words,
    finisher: Callable[[Value], _Finish],
    fetch_row: Callable[[Value, Value], None],
) -> None:
    """Run the tasks of a product. A task is a band of rows and a group of panels.

    - `left` is [pack_rows, x, starts, taps, tap count, run, rows, depth, stride].
    - `right` is [weights, panels].
    - `grid` is [bands, groups, the panels that share the result's cache lines].

    `finisher` is given a panel's index. `fetch_row` is given that and a row's, ahead of finishing.
    """
    rows, depth, stride, panels = left[6], left[7], left[8], right[1]
    bands, groups, together = grid[0], grid[1], grid[2]
    tile, panel_bytes = TileSums(k, dot, depth, stride), depth * dot.panel
    unit = tile.low_rows if dot.is_amx else dot.rows
    units, strips = (rows + unit - 1) // unit, (panels + together - 1) // together
    with tile.prepared():
        for task in k.tasks():
            band, group = task // groups, task % groups
            first, end = ((units * (band + i) // bands * unit).at_most(rows) for i in range(2))
            low, high = (strips * (group + i) // groups * together for i in range(2))
            with k.when((first < end) & (low < high)):
                source = left[1], left[2] + first * 8, end - first, left[3], left[4], left[5]
                k.call(left[0], k.scratch, stride, depth, *source)
                for panel in k.range(low, high.at_most(panels)):
                    weights, finish = right[0] + panel * panel_bytes, finisher(panel)
                    _through_panel(k, tile, first, end, weights, finish, partial(fetch_row, panel))


@kernel
def byte_product(
    k: Code,
    left: Words,
    right: Words,
    grid: Words,
    column_sums: Int,
    zero_points: Int,
    zero_point_offsets: Words,
    y: Int,
    targets: Words,
    columns: Int,
    finishing: Words,
    *,
    dot: str,
    dtype: DType,
    per_row: bool,
    result: Result,
    activation: str,
) -> None:
    """Multiply 8-bit rows by int8 weights, with the very results of `integer_product`.

    The rows keep their zero point, which is taken off afterwards by way of the weights'
    `column_sums`. There is one in all, unless `per_row`.
    """
    how, item = DOTS[dot], 1 if result == "bytes" else 4
    shift = int(np.iinfo(how.left).min - np.iinfo(dtype).min)

    def finisher(panel: Value) -> _Finish:
        column, writer = panel * how.panel, OutputWriter(finishing, panel, result, activation)
        totals = k.load(column_sums, INT32, how.panel, offset=column * 4)

        def excess(offset: Value | int) -> Value:
            return totals * (k.load(zero_points, dtype, offset=offset).to(INT32) + shift)

        common = excess(0)

        def finish(row: Value, sums: Value) -> None:
            sums -= excess(zero_point_offsets[row]) if per_row else common
            writer.store(sums, row, y, targets[row] + column * item, columns - column)

        return finish

    def fetch_row(panel: Value, row: Value) -> None:
        place = targets[row] + panel * how.panel * item
        for line in range(0, how.panel * item, 64):
            k.prefetch(y + place, line, to_write=True)

    _multiply(k, how, left, right, grid, finisher, fetch_row)


@kernel
def bfloat16_product(
    k: Code,
    left: Words,
    right: Words,
    grid: Words,
    bias: Int,
    out: Int,
    out_rows: Words,
    residual: Int,
    residual_rows: Words,
    columns: Int,
    parameters: Words,
    *,
    dot: str,
    activation: str,
    has_residual: bool,
    rounds: bool,
) -> None:
    """out = activation(rows @ weights + bias + residual), with both factors in bfloat16.

    The result is float32, unless the kernel `rounds` that too.
    """
    how, alpha, beta = DOTS[dot], parameters.real(0), parameters.real(1)
    out_bytes = (2 if rounds else 4) * how.panel

    def finisher(panel: Value) -> _Finish:
        place = panel * (4 * how.panel)
        shift = k.load(bias, FLOAT32, how.panel, offset=place)
        mask = k.mask(columns - panel * how.panel, how.panel)

        def finish(row: Value, sums: Value) -> None:
            sums += shift
            if has_residual:
                source = residual + residual_rows[row]
                sums += k.load(source, FLOAT32, how.panel, offset=place, mask=mask)
            values = ACTIVATIONS[activation](sums, alpha, beta)
            values = rounded(values) if rounds else values
            k.store(out + out_rows[row], values, offset=panel * out_bytes, mask=mask)

        return finish

    def fetch_row(panel: Value, row: Value) -> None:
        for line in range(0, out_bytes, 64):
            k.prefetch(out + out_rows[row] + panel * out_bytes, line, to_write=True)
        for line in range(0, 4 * how.panel * has_residual, 64):
            k.prefetch(residual + residual_rows[row] + panel * (4 * how.panel), line)

    _multiply(k, how, left, right, grid, finisher, fetch_row)
