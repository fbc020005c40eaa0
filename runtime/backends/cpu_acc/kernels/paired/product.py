"""The paired product's inner loop, and its loops over tiles, panels and blocks of rows."""

from collections.abc import Sequence
from dataclasses import replace

from llvmlite import ir

from ...jit import FLOAT32, Code, Int, Value, Variable, Words, flushing_kernel, fma, routine, where
from ...jit.isa import host_has
from ..epilogue import Epilogue
from ..product import handover
from .scaling import (
    LANES,
    LINE,
    TILE_HEADER_BYTES,
    TILE_ROWS,
    VECTOR,
    WIDTH,
    Tile,
    column_scales,
    load_line,
    scale_rows,
)

_STREAMS = 4
_SHORT_ROW = 192
"""So few terms take too little time to hide a store to a line that another core holds."""


class _Prefetcher:
    """Asks for what comes next, a little in each turn of the inner loop.

    That is the next rows, if any are given, or else the next panel. With few rows, memory sets the
    pace. The panel is then read as several streams, each of which sets the hardware's going.
    """

    def __init__(
        self, k: Code, depth: Value, tiles: Value, panels: Value, rows: Value, rows_bytes: Value
    ) -> None:
        self._k, self._place, self._has_rows = k, k.variable(rows), rows_bytes.differs(0)
        self.is_urgent, turns = (tiles < LANES) & ~self._has_rows, tiles * (depth >> 3)
        size = where(self.is_urgent, depth * (LINE // _STREAMS), depth * LINE)
        size = where(self._has_rows, rows_bytes // panels, size)
        self._pace = ((size + turns - 1) // turns).at_most(LINE)
        self._stream_bytes = size.at_most(self._pace * turns)

    def expect(self, panel: Value) -> None:
        self._place.value = where(self._has_rows, self._place.value, panel)

    def turn(self, is_urgent: bool) -> None:
        for stream in range(_STREAMS if is_urgent else 1):
            self._k.prefetch(self._place.value, self._stream_bytes * stream)
        self._place.value += self._pace


def _add_two_terms(
    a: list[Value], plain: Variable, b: Sequence[Value], paired: Variable, c: Sequence[Value]
) -> None:
    """plain += a0 b0 + a1 b1, and paired += (a0 + c1) (a1 + c0).

    This is assembly on x86, where LLVM would spill the sums, and some orders are 10% slower.
    """
    if not host_has("fma"):
        plain.value = fma(a[1], b[1], fma(a[0], b[0], plain.value))
        paired.value = fma(a[0] + c[1], a[1] + c[0], paired.value)
        return
    text = """vfmadd231ps $8, $2, $0; vaddps $11, $2, $2
        vfmadd231ps $9, $3, $0; vaddps $10, $3, $3; vfmadd231ps $2, $3, $1"""
    operands = [x.llvm for x in (plain.value, paired.value, *a, *b, *c)]
    builder, vector = a[0].builder, a[0].llvm.type
    signature = ir.FunctionType(ir.LiteralStructType([vector] * 4), [vector] * len(operands))
    results = builder.asm(signature, text, "=&x,=&x,=&x,=&x,0,1,2,3,x,x,x,x", operands, True)
    for index, total in enumerate((plain, paired)):
        total.value = replace(a[0], llvm=builder.extract_value(results, index))


def _paired_sums(
    tile: Tile, height: int, panel: Value, depth: Value, scales: Value, ahead: _Prefetcher
) -> list[list[Value]]:
    """Multiply a tile by a panel, both as they are scaled. The rows' a0 a1 are still included."""
    k, left, starts = tile.k, tile.k.variable(tile.values), load_line(tile.k, scales)
    sums = [[k.variable(start) for start in starts] for _ in range(height)]
    for is_urgent in k.branches(ahead.is_urgent):
        for right in k.range(panel, panel + depth * LINE, LANES * LINE):
            ahead.turn(is_urgent)
            for term in range(0, LANES, 2):
                b = list(zip(load_line(k, right, term), load_line(k, right, term + 1), strict=True))
                for line in (term, term + 1):
                    k.prefetch(right, (LANES + line) * LINE, level=1)
                # The vectors take turns, or the plain one would wait for its own sums.
                paired, plain = term // 2 % 2, 1 - term // 2 % 2
                for i, totals in enumerate(sums):
                    places = (i * VECTOR + 4 * (term + n) for n in (0, 1))
                    a = [k.load(left.value, offset=place).splat(LANES) for place in places]
                    _add_two_terms(a, totals[plain], b[plain], totals[paired], b[paired])
            left.value += TILE_ROWS * VECTOR
    return [[total.value for total in totals] for totals in sums]


def _plain_sums(tile: Tile, panel: Value, depth: Value, ahead: _Prefetcher) -> list[list[Value]]:
    """The same without pairing. A low tile has its last row several times."""
    k, left = tile.k, tile.k.variable(tile.values)
    sums = [[k.variable(k.constant(0, FLOAT32, LANES)) for _ in range(2)] for _ in range(TILE_ROWS)]
    for right in k.range(panel, panel + depth * LINE, LANES * LINE):
        ahead.turn(is_urgent=True)
        for term in range(LANES):
            b = load_line(k, right, term)
            for i, totals in enumerate(sums):
                a = k.load(left.value, offset=i * VECTOR + 4 * term).splat(LANES)
                for total, factor in zip(totals, b, strict=True):
                    total.value = fma(a, factor, total.value)
        left.value += TILE_ROWS * VECTOR
    return [[total.value for total in totals] for totals in sums]


def _store(
    tile: Tile,
    sums: list[list[Value]],
    scales: Value,
    column: Value,
    bias: Value,
    residual: Value,
    epilogue: Words,
) -> None:
    """Undo the scales of a tile's sums, add the bias and the residual, clip and store.

    Every load comes before the first store, as it would wait for the stores' addresses.
    """
    k = tile.k
    for has_residual in k.branches(residual.differs(0)):
        targets, results = [tile.outputs[i] + column for i in range(len(sums))], []
        columns = list(zip(load_line(k, scales, 1), load_line(k, bias + column), strict=True))
        for i, row in enumerate(sums):
            *crosses, scale = (k.load(tile.numbers(i), offset=4 * n).splat(LANES) for n in range(3))
            unscaled = (fma(x, scale, cross) for x, cross in zip(row, crosses, strict=True))
            values = [fma(x, *its) for x, its in zip(unscaled, columns, strict=True)]
            if has_residual:
                values = [*map(Value.__add__, values, load_line(k, tile.residuals[i] + column))]
            results.append(values)
        ending = Epilogue(epilogue)
        for target, values in zip(targets, results, strict=True):
            for j, value in enumerate(values):
                k.store(target, ending.clip(value), offset=j * VECTOR)


@routine
def multiply_paired(
    k: Code,
    count: Int,
    a: Int,
    a_rows: Words,
    terms: Words,
    depth: Int,
    weights: Int,
    panel_bytes: Int,
    scales: Int,
    first_panel: Int,
    end_panel: Int,
    bias: Int,
    out: Int,
    out_rows: Words,
    residual: Int,
    residual_rows: Words,
    epilogue: Words,
    scratch: Int,
    next_panel: Int,
    next_rows: Int,
    next_rows_bytes: Int,
) -> None:
    """out = epilogue(a @ weights + bias + residual), for one row or more and some of the panels.

    `terms` has the offset within a row of each of its vectors. The residual may be 0. What the next
    call reads first is fetched meanwhile: some bytes at `next_rows`, or if none, `next_panel`.
    """
    tiles, panels = (count + TILE_ROWS - 1) // TILE_ROWS, end_panel - first_panel
    tile_bytes = depth * (4 * TILE_ROWS) + TILE_HEADER_BYTES
    # The tiles share the rows evenly, as a very low one would waste the processor.
    low, taller, row = count // tiles, count % tiles, k.variable(0)
    for index in k.range(0, tiles):
        tile, height = Tile(k, scratch + index * tile_bytes), where(index < taller, low + 1, low)
        indices = [row.value + (height - 1).at_most(i) for i in range(TILE_ROWS)]
        sources = [a + a_rows[i] for i in indices]
        targets = [out + out_rows[i] for i in indices]
        addends = [residual + residual_rows[i] for i in indices]
        for i, (target, addend) in enumerate(zip(targets, addends, strict=True)):
            tile.outputs[i], tile.residuals[i] = target, addend
        tile.words[0] = where(scale_rows(tile, sources, terms, depth, scales), height, 0)
        row.value += height
    ahead = _Prefetcher(k, depth, tiles, panels, next_rows, next_rows_bytes)
    for index in k.range(first_panel, end_panel):
        panel, column = weights + index * panel_bytes, index * LINE
        its_scales = column_scales(scales, depth, index)
        ahead.expect(where(index + 1 < end_panel, panel + panel_bytes, next_panel))
        for address in (bias + column + LINE, its_scales + 2 * LINE, its_scales + 3 * LINE):
            k.prefetch(address)
        for address in k.range(scratch, scratch + tiles * tile_bytes, tile_bytes):
            tile = Tile(k, address)
            with k.when(depth <= _SHORT_ROW):
                for i in range(TILE_ROWS):
                    k.prefetch(tile.outputs[i], column, to_write=True)
            for rows in range(TILE_ROWS, -1, -1):
                with k.when(tile.words[0].equals(rows)):
                    if rows:
                        sums = _paired_sums(tile, rows, panel, depth, its_scales, ahead)
                    else:
                        sums = _plain_sums(tile, panel, depth, ahead)
                    _store(tile, sums, its_scales, column, bias, residual, epilogue)
    Epilogue(epilogue).finish(out + first_panel * LINE, out_rows, count, panels * WIDTH)


@flushing_kernel
def paired_product(
    k: Code,
    multiply: Int,
    items: Words,
    row_count: Int,
    blocks: Int,
    shares: Int,
    is_light: Int,
    a: Words,
    terms: Words,
    depth: Int,
    weights: Int,
    panels: Int,
    panel_bytes: Int,
    scales: Int,
    bias: Int,
    out: Words,
    residual: Words,
    epilogue: Words,
    tasks: Int,
    threads: Int,
    following: Words,
) -> None:
    """A batch of products. A task is (item, share of the panels, block of rows).

    `a`, `out` and `residual` are [address, table of the rows' offsets]. Each item has four offsets:
    into a, the scales, the output and the residual.
    If `is_light` is 1 the weights stay in the cache, and the next block's rows are fetched instead.
    A thread's last task fetches its first panel of the `following` product.
    """
    last_task, upcoming = handover(k, tasks, threads, following)
    # Blocks are whole tiles, unless each is all that a thread has.
    unit = where(blocks <= threads, k.constant(1), TILE_ROWS)
    units, rows = (row_count + unit - 1) // unit, Words(k, a[1])
    for group, members in k.grouped_tasks(blocks):
        index, share = group // shares, group % shares
        item, matrix = items.after(index * 4), weights + index * panels * panel_bytes
        first, end = (panels * n // shares for n in (share, share + 1))
        for block in members:
            start, stop, ahead = (
                (units * (block + n) // blocks * unit).at_most(row_count) for n in range(3)
            )
            with k.when(start < stop):
                next_rows, next_end = (rows[n.at_most(row_count - 1)] for n in (stop, ahead))
                next_panel = matrix + where(stop < row_count, first, end) * panel_bytes
                k.call(
                    multiply,
                    *(stop - start, a[0] + item[0], a[1] + start * 8, terms, depth),
                    *(matrix, panel_bytes, scales + item[1], first, end, bias),
                    *(out[0] + item[2], out[1] + start * 8),
                    where(residual[0].equals(0), 0, residual[0] + item[3]),
                    *(residual[1] + start * 8, epilogue, k.scratch),
                    where((group * blocks + block).equals(last_task), upcoming, next_panel),
                    *(a[0] + item[0] + next_rows, (next_end - next_rows).at_least(0) * is_light),
                )
