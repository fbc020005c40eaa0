"""The matrix product behind every dense convolution, MatMul, attention and Winograd step.

The right side is packed in panels, [depth][panel width]. The left side is read where it lies: a
row is `a + a_rows[row] + taps[tap]` for each tap, `depth` values each. A convolution's taps are
the rows of its window; a plain product has one.
"""

from itertools import chain
from typing import NamedTuple

from ..jit import (
    FLOAT32,
    INT64,
    Code,
    Int,
    Value,
    Words,
    flushing_kernel,
    fma,
    routine,
    where,
)
from .epilogue import Epilogue

_UNROLL = 4
_FEW_SUMS = 4
_SHORT_ROW = 512
"""The hardware prefetcher is too slow to pick up rows of so few values."""


class _Operands(NamedTuple):
    a: Value
    a_rows: Words
    taps: Words
    tap_count: Value
    depth: Value
    panel: Value
    columns: Value
    bias: Value
    out: Value
    out_rows: Words
    residual: Value
    residual_rows: Words
    epilogue: Words
    lead: Value


class _Prefetcher:
    """Asks for what the next tiles need, a few lines in each turn of the inner loop.

    A core can wait for only about sixteen lines at once, so a burst of prefetches would stall it.
    The next panel is read as several streams, each of which sets the hardware prefetcher going.
    """

    def __init__(self, k: Code, x: _Operands, tiles: Value, panel: Value, size: Value) -> None:
        self._k, self._lead, self._streams = k, x.lead, max(2, k.isa.panel // 8)
        self._weights = k.variable(panel)
        turns = (tiles * x.tap_count * (x.depth // _UNROLL)).at_least(1)
        self._pace = ((size // self._streams + turns - 1) // turns).at_most(64)
        self._stream_bytes = (size // self._streams).at_most(self._pace * turns)
        # A residual usually lies where the output will, and otherwise is the more urgent.
        is_plain = x.residual.equals(0)
        self._results = where(is_plain, x.out, x.residual)
        self._rows = Words(k, where(is_plain, x.out_rows.address, x.residual_rows.address))
        self._due, self._end = k.variable(0), k.variable(0)

    def queue_results(self, row: Value, count: Value) -> None:
        """Have the next turns fetch the results of the tile at `row`, a row each."""
        end = (row + self._k.isa.tile_rows).at_most(count)
        self._due.value, self._end.value = (self._rows.after(x).address for x in (row, end))

    def turn(self, rows: list[Value], offset: Value) -> None:
        """Fetch one turn's share of the next panel, of the results, and of the next tile's rows."""
        k = self._k
        for stream in range(self._streams):
            k.prefetch(self._weights.value, self._stream_bytes * stream)
        self._weights.value += self._pace
        with k.when(self._due.value < self._end.value):
            for line in range(0, 4 * k.isa.panel, 64):
                k.prefetch(self._results + k.load(self._due.value, INT64), line, to_write=True)
            self._due.value += 8
        with k.when(self._lead.differs(0)):
            for row in rows:
                k.prefetch(row, offset + self._lead)


@routine
def multiply(
    k: Code,
    count: Int,
    a: Int,
    a_rows: Words,
    taps: Words,
    tap_count: Int,
    depth: Int,
    panel: Int,
    next_panel: Int,
    columns: Int,
    bias: Int,
    out: Int,
    out_rows: Words,
    residual: Int,
    residual_rows: Words,
    epilogue: Words,
    lead: Int,
    next_bytes: Int,
) -> None:
    """out = epilogue(a @ panel + bias + residual), for `count` rows and one panel's `columns`.

    The bias is as wide as a panel, and the residual may be 0. Meanwhile `next_bytes` of
    `next_panel` are fetched, evenly over the tiles. If the rows are not in the cache yet, `lead` is
    the bytes from one tile's to the next's; otherwise it is 0.
    """
    x = _Operands(
        *(a, a_rows, taps, tap_count, depth, panel, columns, bias),
        *(out, out_rows, residual, residual_rows, epilogue, lead),
    )
    isa = k.isa
    tiles = k.variable((count + isa.tile_rows - 1) // isa.tile_rows)
    ahead = _Prefetcher(k, x, tiles.value, next_panel, next_bytes)
    row = k.variable(0)
    # The usual tiles have a loop of their own: with short rows, choosing among the rest would show.
    with k.when(columns.equals(isa.panel) & tap_count.equals(1) & (depth % _UNROLL).equals(0)):
        whole = tiles.value - where((count % isa.tile_rows).equals(0), 0, tiles.value.at_most(3))
        row.value, tiles.value = whole * isa.tile_rows, tiles.value - whole
        plain = x._replace(tap_count=k.constant(1), depth=depth & -_UNROLL)
        for first in k.range(0, row.value, isa.tile_rows):
            ahead.queue_results(first + isa.tile_rows, count)
            indices = [first + i for i in range(isa.tile_rows)]
            _store(k, x, indices, _accumulate_tile(k, plain, indices, isa.tile_vectors, ahead))
    for _ in k.repeat(lambda: row.value < count):
        # The last few tiles share their rows evenly: a very low one would waste the processor.
        left = count - row.value
        height = k.variable(isa.tile_rows)
        with k.when(tiles.value <= 3):
            height.value = (left + tiles.value - 1) // tiles.value
        ahead.queue_results(row.value + height.value, count)
        for is_whole in k.branches(columns.equals(isa.panel)):
            for rows in range(1, isa.tile_rows + 1) if is_whole else ():
                with k.when(height.value.equals(rows)):
                    indices = [row.value + i for i in range(rows)]
                    _store(
                        k,
                        x,
                        indices,
                        _accumulate_tile(k, x, indices, isa.tile_vectors, ahead),
                    )
            for vectors in () if is_whole else range(1, isa.tile_vectors + 1):
                with k.when(((columns + isa.lanes - 1) // isa.lanes).equals(vectors)):
                    last = row.value + height.value - 1
                    indices = [(row.value + i).at_most(last) for i in range(isa.tile_rows)]
                    _store_partial(k, x, indices, _accumulate_tile(k, x, indices, vectors, ahead))
        row.value += height.value
        tiles.value -= 1
    Epilogue(epilogue).finish(out, out_rows, count, columns)


def _accumulate_tile(
    k: Code, x: _Operands, indices: list[Value], vectors: int, ahead: _Prefetcher
) -> list[list[Value]]:
    """Compute one register tile: the bias plus the rows at `indices` times the panel."""
    lanes, width = k.isa.lanes, 4 * k.isa.panel
    bias = [k.load(x.bias, FLOAT32, lanes, offset=4 * lanes * j) for j in range(vectors)]
    sums = [[k.variable(start) for start in bias] for _ in indices]
    # A small tile would wait on its few sums, so every other step goes to a second set of them.
    is_small = len(indices) * vectors <= _FEW_SUMS
    odd_sums = [[k.variable(b.like(0)) for b in bias] for _ in indices] if is_small else sums
    rows = [x.a + x.a_rows[index] for index in indices]
    weights = k.variable(x.panel)

    def advance(offset: Value, steps: int) -> None:
        panel = weights.value
        for step in range(steps):
            places = (step * width + 4 * lanes * j for j in range(vectors))
            right = [k.load(panel, FLOAT32, lanes, offset=place) for place in places]
            for row, totals in zip(rows, odd_sums if step % 2 else sums, strict=True):
                left = k.load(row, offset=offset + 4 * step).splat(lanes)
                for total, vector in zip(totals, right, strict=True):
                    total.value = fma(left, vector, total.value)
        weights.value = panel + steps * width

    for tap in k.range(0, x.tap_count):
        start = x.taps[tap]
        unrolled_end = start + (x.depth & -_UNROLL) * 4
        for offset in k.range(start, unrolled_end, 4 * _UNROLL):
            ahead.turn(rows, offset)
            advance(offset, _UNROLL)
        for offset in k.range(unrolled_end, start + x.depth * 4, 4):
            advance(offset, 1)
    if is_small:
        for total, other in zip(chain(*sums), chain(*odd_sums), strict=True):
            total.value += other.value
    return [[total.value for total in totals] for totals in sums]


def _store(
    k: Code, x: _Operands, indices: list[Value], sums: list[list[Value]], mask: Value | None = None
) -> None:
    """Add the residual to a tile, clip it and store it. `mask` is for each row's last vector."""
    lanes, epilogue = k.isa.lanes, Epilogue(x.epilogue)
    masks = [*[None] * (len(sums[0]) - 1), mask]
    totals = [[k.variable(total) for total in row] for row in sums]
    with k.when(x.residual.differs(0)):
        for index, row in zip(indices, totals, strict=True):
            source = x.residual + x.residual_rows[index]
            for j, total in enumerate(row):
                total.value += k.load(source, FLOAT32, lanes, offset=4 * lanes * j, mask=masks[j])
    targets = [x.out + x.out_rows[index] for index in indices]  # a load waits for earlier stores
    for target, row in zip(targets, totals, strict=True):
        for j, total in enumerate(row):
            k.store(target, epilogue.clip(total.value), offset=4 * lanes * j, mask=masks[j])


def _store_partial(k: Code, x: _Operands, indices: list[Value], sums: list[list[Value]]) -> None:
    """Store a tile that is narrower than a panel."""
    spare = x.columns & (k.isa.lanes - 1)
    for is_ragged in k.branches(spare.differs(0)):
        _store(k, x, indices, sums, k.mask(spare, k.isa.lanes) if is_ragged else None)


def handover(k: Code, tasks: Value, threads: Value, following: Words) -> tuple[Value, Value]:
    """This thread's last task here, and the first panel that it will read in the next product.

    `following` is that product's [weights, bytes of a panel, panels, tasks of an item, tasks, bytes
    in use of a panel].
    """
    thread = (k.end * threads - 1) // tasks.at_least(1)
    task = following[4] * thread // threads
    # A step that these sizes skip may have no tasks.
    panels = following[2].at_least(1)
    panel = task // following[3].at_least(1) * panels + task % panels
    return tasks * (thread + 1) // threads - 1, following[0] + panel * following[1]


@flushing_kernel
def product(
    k: Code,
    multiply: Int,
    items: Words,
    interleaved: Int,
    row_count: Int,
    block_rows: Int,
    a: Words,
    taps: Words,
    tap_count: Int,
    depth: Int,
    weights: Int,
    panel_bytes: Int,
    columns: Int,
    bias: Int,
    out: Words,
    residual: Words,
    epilogue: Words,
    uncached_bytes: Int,
    tasks: Int,
    threads: Int,
    following: Words,
) -> None:
    """A batch of products. A task is (item, block of rows, panel).

    `a`, `out` and `residual` are [address, table of the rows' offsets].
    Each item has five offsets: into a, the weights, the bias, the output and the residual.
    Items that share cache lines give their count as `interleaved`, and take turns within a block.
    `uncached_bytes` is by how much `a` exceeds the caches. Only then is it worth prefetching.
    A thread's last task fetches its first panel of the `following` product.
    """
    width = k.isa.panel
    panels, blocks = (columns + width - 1) // width, (row_count + block_rows - 1) // block_rows
    last_task, upcoming = handover(k, tasks, threads, following)
    for group, members in k.grouped_tasks(panels):
        period = where(interleaved.equals(0), blocks, interleaved)
        slow, fast = group // period, group % period
        item = items.after(where(interleaved.equals(0), slow, fast) * 5)
        row = where(interleaved.equals(0), fast, slow) * block_rows
        count = (row_count - row).at_most(block_rows)
        rows = Words(k, a[1]).after(row)
        tile_bytes = rows[(count - 1).at_most(k.isa.tile_rows)] - rows[0]
        lead = k.variable(where((depth <= _SHORT_ROW) & (uncached_bytes > 0), tile_bytes, 0))
        for panel in members:
            left, right = panel * (4 * width), weights + item[1] + panel * panel_bytes
            is_last = (group * panels + panel).equals(last_task)
            wraps = (panel + 1).equals(panels) & (row + count < row_count)
            next_panel = where(wraps, weights + item[1], right + panel_bytes)
            next_panel = where(is_last, upcoming, next_panel)
            next_bytes = where(is_last, following[5], depth * tap_count * (4 * width))
            k.call(
                multiply,
                *(count, a[0] + item[0], a[1] + row * 8, taps, tap_count, depth),
                *(right, next_panel, (columns - panel * width).at_most(width)),
                *(bias + item[2] + left, out[0] + item[3] + left, out[1] + row * 8),
                where(residual[0].equals(0), 0, residual[0] + item[4] + left),
                *(residual[1] + row * 8, epilogue, lead.value, next_bytes),
            )
            lead.value = lead.value.like(0)
