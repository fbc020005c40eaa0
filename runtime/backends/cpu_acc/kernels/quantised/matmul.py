"""The kernel behind integer convolutions and matrix products, but for those of `few_rows`.

It reads an int16 image whose padding is in place. A row of the result starts at some offset into
the image, and takes a run of values at each of the taps' further offsets. Sums are kept in a
tile of registers, and then finished in one of three ways.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ...jit import FLOAT32, INT32, Code, InstructionSet, Int, Value, Variable, Words, kernel, where
from ..epilogue import ACTIVATIONS
from .vector_ops import (
    INT8,
    INT16,
    UINT8,
    clip_and_round,
    concatenate,
    dot,
    products_per_lane,
    store_partial,
)

Result = Literal["bytes", "sums", "floats"]

UNROLL = 2
"""A run's length is a multiple of this many times `products_per_lane`."""

_Tile = list[list[Variable]]


def depthwise_order(isa: InstructionSet) -> list[int]:
    """The order of a panel's channels in a depthwise tile.

    It is not the natural one because x86 interleaves within 128 bits only.
    """
    if products_per_lane(isa) == 1:
        return list(range(isa.panel))
    return [i + j for half in (0, 4) for i in range(half, isa.panel, 8) for j in range(4)]


def _dense(k: Code, tile: _Tile, rows: Sequence[Value], w: Value, run: Value, ahead: Value) -> None:
    """Add one tap: each row's run times the panel's weights, which are [run / depth][panel]."""
    isa, depth = k.isa, products_per_lane(k.isa)
    size = depth * isa.lanes
    for along in k.range(0, run, 2 * depth * UNROLL):
        panel = w + along * isa.panel
        k.prefetch(ahead, along * 2)
        for step in range(UNROLL):
            vectors = range(step * isa.tile_vectors, (step + 1) * isa.tile_vectors)
            weights = [k.load(panel, INT16, size, offset=2 * size * i) for i in vectors]
            for row, sums in zip(rows, tile, strict=True):
                x = k.load(row, INT32 if depth == 2 else INT16, offset=along + 2 * depth * step)
                for total, column in zip(sums, weights, strict=True):
                    total.value += dot(k, x.splat(isa.lanes).view(INT16), column)


def _depthwise(k: Code, tile: _Tile, rows: Sequence[Value], w: Value, taps: Words) -> None:
    """Add `products_per_lane` taps, each channel by itself."""
    isa, depth, order = k.isa, products_per_lane(k.isa), depthwise_order(k.isa)
    size = depth * isa.lanes
    weights = [k.load(w, INT16, size, offset=2 * size * i) for i in range(isa.tile_vectors)]
    offsets = [taps[i] for i in range(depth)]
    for row, sums in zip(rows, tile, strict=True):
        x = [k.load(row, INT16, isa.panel, offset=offset) for offset in offsets]
        for i, (total, column) in enumerate(zip(sums, weights, strict=True)):
            channels = order[i * isa.lanes :][: isa.lanes]
            picks = [channel + tap * isa.panel for channel in channels for tap in range(depth)]
            total.value += dot(k, x[0].shuffle(picks, x[-1]), column)


@dataclass(frozen=True)
class _Panel:
    """One panel of weights, and the taps at which a row is multiplied by it."""

    k: Code
    taps: Words
    tap_count: Value
    run: Value
    weights: Value
    depthwise: bool

    def sums(self, rows: Sequence[Value], ahead: Value) -> list[Value]:
        """Multiply rows by the panel, giving a vector of sums for each, and prefetch `ahead`."""
        k, isa = self.k, self.k.isa
        zeros = k.constant(0, INT32, isa.lanes)
        tile = [[k.variable(zeros) for _ in range(isa.tile_vectors)] for _ in rows]
        for tap in k.range(0, self.tap_count, products_per_lane(isa) if self.depthwise else 1):
            done = tap * self.run
            w = self.weights + done * isa.panel
            if self.depthwise:
                _depthwise(k, tile, rows, w, self.taps.after(tap))
            else:
                _dense(k, tile, [x + self.taps[tap] for x in rows], w, self.run, ahead + done * 2)
        order = depthwise_order(isa) if self.depthwise else list(range(isa.panel))
        picks = [order.index(column) for column in range(isa.panel)]
        return [concatenate([total.value for total in row]).shuffle(picks) for row in tile]


class OutputWriter:
    """Turns a panel's sums into results, by a table that starts with two addresses.

    They are those of the bias and the multipliers, filled up to whole panels. For bytes, the zero
    point follows, and the least and most steps from it. For floats come the residual or 0, the
    activation's two parameters, the input's scales, and each row's offset into those.
    """

    def __init__(self, table: Words, panel: Value, result: Result, activation: str) -> None:
        k, lanes = table.code, table.code.isa.panel
        self._table, self._result, self._activate = table, result, ACTIVATIONS[activation]
        if result != "sums":
            dtype, offset = FLOAT32 if result == "floats" else INT32, panel * 4 * lanes
            self._bias = k.load(table[0], dtype, lanes, offset=offset)
            self._multipliers = k.load(table[1], FLOAT32, lanes, offset=offset)
            self._first, self._pair = table[2], (table.real(3), table.real(4))

    def store(self, sums: Value, row: Value, y: Value, offset: Value, width: Value) -> None:
        """Convert and store one row of sums, up to `width` columns or the end of the panel."""
        k, table, lanes = self._table.code, self._table, sums.lanes
        if self._result == "bytes":
            steps = (sums + self._bias).to(FLOAT32) * self._multipliers
            sums = clip_and_round(steps, *self._pair).to(UINT8) + self._first.to(UINT8)
        elif self._result == "floats":
            scale = k.load(table[5], offset=Words(k, table[6])[row])
            sums = sums.to(FLOAT32) * (self._multipliers * scale) + self._bias
        for is_whole in k.branches(width >= lanes):
            if self._result == "bytes" and not is_whole:
                store_partial(k, y + offset, sums, width)
                continue
            mask, values = None if is_whole else k.mask(width, lanes), k.variable(sums)
            if self._result == "floats":
                with k.when(self._first.differs(0)):
                    values.value += k.load(self._first, FLOAT32, lanes, offset=offset, mask=mask)
                values.value = self._activate(values.value, *self._pair)
            k.store(y, values.value, offset=offset, mask=mask)


def _widened(k: Code, weights: Value, count: Value, item: Value) -> Value:
    """A panel of `count` weights as int16, which takes the scratch memory if they are bytes."""
    with k.when(item.equals(1)):
        for index in k.range(0, count, k.isa.panel):
            values = k.load(weights, INT8, k.isa.panel, offset=index)
            k.store(k.scratch, values.to(INT16), offset=index * 2)
    return where(item.equals(1), k.scratch, weights)


@kernel
def integer_product(
    k: Code,
    image: Int,
    starts: Words,
    taps: Words,
    tap_count: Int,
    run: Int,
    weights: Int,
    weight_size: Int,
    y: Int,
    targets: Words,
    rows: Int,
    block: Int,
    columns: Int,
    group_steps: Words,
    finishing: Words,
    *,
    depthwise: bool,
    result: Result,
    activation: str,
) -> None:
    """Multiply rows of an int16 image by packed weights.

    A task is one panel of columns, for one `block` of rows, in one group.

    `run` counts bytes, as do `group_steps`: of the image, then of `y`.
    """
    isa, item = k.isa, 1 if result == "bytes" else 4
    panels, blocks = (columns + (isa.panel - 1)) // isa.panel, (rows + block - 1) // block
    count, line = tap_count * run * (isa.panel // 2), 4 * isa.panel
    spilled = k.stack(isa.tile_rows * line)
    for task in k.tasks():
        rest, column = task // panels, task % panels * isa.panel
        group, first = rest // blocks, rest % blocks * block
        index, end = group * panels + task % panels, (first + block).at_most(rows)
        origin = image + group * group_steps[0] + (column * 2 if depthwise else 0)
        shift = group * group_steps[1] + column * item
        own = weights + index * count * weight_size
        panel = _Panel(k, taps, tap_count, run, _widened(k, own, count, weight_size), depthwise)
        writer = OutputWriter(finishing, index, result, activation)
        row, ahead = k.variable(first), k.variable(own + count * weight_size)
        for _ in k.repeat(lambda: row.value < end):  # noqa: B023 - called within the iteration
            start = row.value
            for is_full in k.branches(start + isa.tile_rows <= end):
                height = isa.tile_rows if is_full else 1
                bases = [origin + starts[start + i] for i in range(height)]
                for i, sums in enumerate(panel.sums(bases, ahead.value)):
                    k.store(spilled, sums, offset=i * line)
                row.value = start + height
            ahead.value = (ahead.value + tap_count * run * 2).at_most(own + 2 * count * weight_size)
            for done in k.range(start, row.value):
                sums = k.load(spilled, INT32, isa.panel, offset=(done - start) * line)
                writer.store(sums, done, y, targets[done] + shift, columns - column)
