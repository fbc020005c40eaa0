"""The one kernel behind every integer convolution and matrix product.

It reads an int16 image whose padding is in place. A row of the result starts at some offset into
the image, and takes a run of values at each of the taps' further offsets. Sums are kept in a
tile of registers, and then finished in one of three ways.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from ..jit import FLOAT32, INT32, Code, Float, InstructionSet, Int, Value, Variable, Words, kernel
from ..kernels.epilogue import ACTIVATIONS
from .lanes import INT16, depth_of, dot, joined, store_first, to_bytes

Result = Literal["bytes", "sums", "floats"]

UNROLL = 2
"""A run's length is a multiple of this many times `depth_of`."""

_Tile = list[list[Variable]]


def depthwise_order(isa: InstructionSet) -> list[int]:
    """A panel's channels as a depthwise tile holds them: x86 pairs up within 128 bits only."""
    if depth_of(isa) == 1:
        return list(range(isa.panel))
    return [i + j for half in (0, 4) for i in range(half, isa.panel, 8) for j in range(4)]


def _dense(k: Code, tile: _Tile, rows: Sequence[Value], w: Value, run: Value) -> None:
    """Add one tap: each row's run times the panel's weights, which are [run / depth][panel]."""
    depth, lanes = depth_of(k.isa), k.isa.lanes
    for along in k.range(0, run, 2 * depth * UNROLL):
        panel = w + along * k.isa.panel
        for step in range(0, 2 * depth * UNROLL, 2 * depth):
            offsets = range(step * k.isa.panel, (step + 2 * depth) * k.isa.panel, 2 * depth * lanes)
            weights = [k.load(panel, INT16, depth * lanes, offset=offset) for offset in offsets]
            for row, sums in zip(rows, tile, strict=True):
                x = k.load(row, INT32 if depth == 2 else INT16, offset=along + step)
                for total, column in zip(sums, weights, strict=True):
                    total.value += dot(k, x.splat(lanes).view(INT16), column)


def _depthwise(k: Code, tile: _Tile, rows: Sequence[Value], w: Value, taps: Words) -> None:
    """Add `depth_of` taps, each channel by itself."""
    isa, depth, order = k.isa, depth_of(k.isa), depthwise_order(k.isa)
    size = depth * isa.lanes
    weights = [k.load(w, INT16, size, offset=2 * size * i) for i in range(isa.tile_vectors)]
    offsets = [taps[i] for i in range(depth)]
    for row, sums in zip(rows, tile, strict=True):
        x = [k.load(row, INT16, isa.panel, offset=offset) for offset in offsets]
        for i, (total, column) in enumerate(zip(sums, weights, strict=True)):
            channels = order[i * isa.lanes :][: isa.lanes]
            picks = [channel + tap * isa.panel for channel in channels for tap in range(depth)]
            total.value += dot(k, x[0].shuffle(picks, x[-1]), column)


@kernel
def integer_product(
    k: Code,
    image: Int,
    starts: Words,
    taps: Words,
    tap_count: Int,
    run: Int,
    weights: Int,
    y: Int,
    targets: Words,
    rows: Int,
    block: Int,
    columns: Int,
    group_steps: Words,
    channels: Words,
    zero_point: Int,
    low: Float,
    high: Float,
    residual: Int,
    scale: Int,
    scale_offsets: Words,
    *,
    depthwise: bool,
    result: Result,
    activation: str,
) -> None:
    """A task is one panel of columns, for one `block` of rows, in one group.

    `run` counts bytes, as do `group_steps`: of the image, then of `y`. `channels` holds the
    addresses of the bias and the multipliers, which are filled up to whole panels. For bytes, `low`
    and `high` bound the steps from `zero_point`; for floats they are the activation's parameters.
    """
    isa, depth = k.isa, depth_of(k.isa)
    panels, blocks = (columns + (isa.panel - 1)) // isa.panel, (rows + block - 1) // block
    tap_bytes = run * isa.panel
    spilled = k.stack(4 * isa.tile_rows * isa.panel)
    item = 1 if result == "bytes" else 4

    def multiply(first: Value, count: int, origin: Value, w: Value) -> None:
        zeros = k.constant(0, INT32, isa.lanes)
        tile = [[k.variable(zeros) for _ in range(isa.tile_vectors)] for _ in range(count)]
        bases = [origin + starts[first + i] for i in range(count)]
        for tap in k.range(0, tap_count, depth if depthwise else 1):
            if depthwise:
                _depthwise(k, tile, bases, w + tap * tap_bytes, taps.after(tap))
            else:
                _dense(k, tile, [base + taps[tap] for base in bases], w + tap * tap_bytes, run)
        order = depthwise_order(isa) if depthwise else list(range(isa.panel))
        for i, sums in enumerate(tile):
            whole = joined([total.value for total in sums])
            whole = whole.shuffle([order.index(channel) for channel in range(isa.panel)])
            k.store(spilled, whole, offset=4 * isa.panel * i)

    def finisher(place: Value, shift: Value, width: Value) -> Callable[[Value, Value], None]:
        bias = k.load(
            channels[0], FLOAT32 if result == "floats" else INT32, isa.panel, offset=place
        )
        multipliers = k.load(channels[1], FLOAT32, isa.panel, offset=place)

        def finish(row: Value, sums: Value) -> None:
            offset = targets[row] + shift
            if result == "bytes":
                sums = to_bytes((sums + bias).to(FLOAT32) * multipliers, zero_point, low, high)
            for is_whole in k.branches(width >= isa.panel):
                mask = None if is_whole or result == "bytes" else k.mask(width, isa.panel)
                if result == "floats":
                    factors = multipliers * k.load(scale, offset=scale_offsets[row])
                    real = k.variable(sums.to(FLOAT32) * factors + bias)
                    with k.when(residual.differs(0)):
                        real.value += k.load(residual, FLOAT32, isa.panel, offset=offset, mask=mask)
                    k.store(
                        y, ACTIVATIONS[activation](real.value, low, high), offset=offset, mask=mask
                    )
                elif is_whole or result == "sums":
                    k.store(y, sums, offset=offset, mask=mask)
                else:
                    store_first(k, y + offset, sums, width)

        return finish

    for task in k.tasks():
        panel, rest = task % panels, task // panels
        group, first, column = rest // blocks, rest % blocks * block, panel * isa.panel
        origin = image + group * group_steps[0] + (column * 2 if depthwise else 0)
        index = group * panels + panel
        w, end = weights + index * tap_count * tap_bytes, (first + block).at_most(rows)
        finish = finisher(
            index * 4 * isa.panel, group * group_steps[1] + column * item, columns - column
        )
        row = k.variable(first)
        for _ in k.repeat(lambda: row.value < end):  # noqa: B023 - called within the iteration
            start = row.value
            for is_full in k.branches(start + isa.tile_rows <= end):
                count = isa.tile_rows if is_full else 1
                multiply(start, count, origin, w)
                row.value = start + count
            for done in k.range(start, row.value):
                finish(
                    done, k.load(spilled, INT32, isa.panel, offset=(done - start) * 4 * isa.panel)
                )
