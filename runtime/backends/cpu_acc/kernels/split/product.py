"""The kernel, which takes a block of split rows through panels of weights.

AMX works beside the vector units. So while it multiplies by one panel, they split the next panel
and finish the results of the one before.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...jit import FLOAT32, Code, Int, Value, Words, flushing_kernel, where
from ..epilogue import Epilogue
from ..narrow import amx
from ..narrow.amx import ROW_BYTES, ROWS
from ..narrow.dots import DOTS
from .pieces import HIGH, LOW, MIDDLE, STEP_BYTES, TERMS, TILE_BYTES, split_weights

_PANEL = 32
_LINE = 4 * _PANEL
"""The bytes in a row of a panel, or of its sums."""
_SUMS_BYTES = ROWS * _LINE
_PRODUCTS = (LOW, HIGH), (MIDDLE, HIGH), (MIDDLE, MIDDLE), (HIGH, MIDDLE), (HIGH, LOW), (HIGH, HIGH)
"""The pieces of the rows and of the weights. Each product reuses one side of the one before.

The largest comes last, so that a value's pieces add up to it exactly.
"""
_PLACES = (0, 0), (0, 1), (1, 1), (1, 0)
"""The tiles of sums, as (band, half of the panel), in an order that reuses one side too."""


def scratch_bytes(bands: int, steps: int) -> int:
    """The room for two split panels, two panels' sums, and the split bands of 16 rows."""
    return 4 * steps * STEP_BYTES + bands * (2 * _SUMS_BYTES + steps * STEP_BYTES)


class _Block(NamedTuple):
    """A task's rows, and where they and their operands lie in the thread's scratch."""

    k: Code
    first: Value
    size: Value
    bands: Value
    steps: Value

    def weights(self, panel: Value) -> Value:
        """[step][half of the panel][piece] of tiles. Even and odd panels have a place each."""
        return self.k.scratch + (panel & 1) * self.steps * (2 * STEP_BYTES)

    def sums(self, panel: Value) -> Value:
        """[row][column], likewise."""
        start = self.k.scratch + self.steps * (4 * STEP_BYTES)
        return start + (panel & 1) * self.bands * _SUMS_BYTES

    def rows(self, band: Value | int) -> Value:
        """[step][piece] of tiles."""
        start = self.k.scratch + self.steps * (4 * STEP_BYTES) + self.bands * (2 * _SUMS_BYTES)
        return start + band * self.steps * STEP_BYTES


class _SideWork:
    """Work on a panel that is done a few items at a time, between AMX's instructions."""

    def __init__(self, k: Code, do: Callable[[Value, Value, Value], None], pace: Value) -> None:
        """`do` takes the panel, and the first and the end of some items."""
        self._do, self._pace = do, pace
        self._panel, self._done, self._count = (k.variable(0) for _ in range(3))

    def begin(self, panel: Value, count: Value) -> None:
        self._panel.value, self._done.value, self._count.value = panel, count.like(0), count

    def advance(self) -> None:
        self._up_to((self._done.value + self._pace).at_most(self._count.value))

    def complete(self) -> None:
        self._up_to(self._count.value)

    def _up_to(self, end: Value) -> None:
        self._do(self._panel.value, self._done.value, end)
        self._done.value = end


def _split_pair(block: _Block, panel: Value, source: Value, coming: Value, pair: Value) -> None:
    """Split one pair of a panel's rows, and fetch as much of the panel at `coming`."""
    for line in range(0, 2 * _LINE, 64):
        block.k.prefetch(coming + pair * (2 * _LINE), line)
    step, row = pair >> 4, pair & (ROWS - 1)
    target = block.weights(panel) + step * (2 * STEP_BYTES) + row * ROW_BYTES
    split_weights(block.k, target, source + (step * TERMS + row) * _LINE)


def _multiply_bands(
    block: _Block,
    tiles: amx.Tiles,
    bands: list[Value],
    panel: Value,
    side_work: tuple[_SideWork, _SideWork],
) -> None:
    """Multiply one or two bands by a panel.

    Tiles 0 to 3 are the sums, 4 and 5 the rows, 6 and 7 the weights.
    """
    k, places = block.k, _PLACES[: 2 * len(bands)]
    for i, j in places:
        tiles.zero(2 * i + j)
    for offset in k.range(0, block.steps * STEP_BYTES, STEP_BYTES):
        held: dict[int, int] = {}
        rows = [block.rows(band) + offset for band in bands]
        halves = [block.weights(panel) + 2 * offset + j * STEP_BYTES for j in range(2)]
        for index, (left, right) in enumerate(_PRODUCTS):
            for i, j in places[::-1] if index % 2 else places:
                for tile, source, piece in ((4 + i, rows[i], left), (6 + j, halves[j], right)):
                    if held.get(tile) != piece:
                        tiles.load(tile, source + piece * TILE_BYTES, k.constant(ROW_BYTES))
                        held[tile] = piece
                tiles.multiply(2 * i + j, 4 + i, 6 + j)
            if index % 3 == 1:
                side_work[index // 3].advance()
    for i, j in places:
        target = block.sums(panel) + bands[i] * _SUMS_BYTES + j * ROW_BYTES
        tiles.store(2 * i + j, target, k.constant(_LINE))


def _multiply_block(
    block: _Block,
    tiles: amx.Tiles,
    low: Value,
    high: Value,
    split: Callable[[_Block, Value, Value, Value], None],
    finish: Callable[[_Block, Value, Value, Value], None],
) -> None:
    """Multiply the split rows by the panels from `low` to `high`."""
    k, turns, pairs = block.k, (block.bands + 1) >> 1, block.steps * ROWS
    weights = _SideWork(k, partial(split, block), (ROWS - 1) // turns + 1)
    results = _SideWork(k, partial(finish, block), (block.size - 1) // (turns * block.steps) + 1)
    weights.begin(low, pairs)
    for panel in k.range(low, high):
        weights.complete()
        weights.begin(panel + 1, where(panel + 1 < high, pairs, 0))
        for band in k.range(0, block.bands, 2):
            for is_tall in k.branches(band + 1 < block.bands):
                bands = [band, band + 1] if is_tall else [band]
                _multiply_bands(block, tiles, bands, panel, (weights, results))
        results.complete()
        results.begin(panel, block.size)
    results.complete()


@flushing_kernel
def split_product(
    k: Code,
    split_rows: Int,
    row_count: Int,
    blocks: Int,
    groups: Int,
    a: Words,
    taps: Int,
    tap_count: Int,
    depth: Int,
    weights: Int,
    panel_bytes: Int,
    columns: Int,
    bias: Int,
    out: Words,
    residual: Words,
    epilogue: Words,
) -> None:
    """out = epilogue(a @ weights + bias + residual). A task is (block of rows, group of panels).

    `a`, `out` and `residual` are [address, table of the rows' offsets].
    """
    tiles, ending = amx.tiles_for(k, DOTS["tdpbf16ps"]), Epilogue(epilogue)
    bands, panels = (row_count + ROWS - 1) // ROWS, (columns + _PANEL - 1) // _PANEL

    def split(block: _Block, panel: Value, first: Value, end: Value) -> None:
        source = weights + panel * panel_bytes
        for pair in k.range(first, end):
            _split_pair(block, panel, source, source + panel_bytes, pair)

    def finish(block: _Block, panel: Value, first: Value, end: Value) -> None:
        left, width = panel * _LINE, (columns - panel * _PANEL).at_most(_PANEL)
        out_rows, residual_rows = (Words(k, x[1]).after(block.first) for x in (out, residual))
        mask = k.mask(width, _PANEL)
        for row in k.range(first, end):
            sums = k.load(block.sums(panel), FLOAT32, _PANEL, offset=row * _LINE)
            total = k.variable(sums + k.load(bias + left, FLOAT32, _PANEL))
            with k.when(residual[0].differs(0)):
                source = residual[0] + residual_rows[row] + left
                total.value += k.load(source, FLOAT32, _PANEL, mask=mask)
                for line in (_LINE, _LINE + 64):
                    k.prefetch(source, line)
            target = out[0] + out_rows[row] + left
            k.store(target, ending.clip(total.value), mask=mask)
            for line in (_LINE, _LINE + 64):
                k.prefetch(target, line, to_write=True)
        with k.when(first < end):
            ending.finish(out[0] + left, out_rows.after(first), end - first, width)

    with tiles.configured():
        for task in k.tasks():
            top, bottom = (bands * (task // groups + i) // blocks for i in range(2))
            low, high = (panels * (task % groups + i) // groups for i in range(2))
            first, end = top * ROWS, (bottom * ROWS).at_most(row_count)
            block = _Block(k, first, end - first, bottom - top, tap_count * depth // TERMS)
            with k.when((top < bottom) & (low < high)):
                source = a[0], a[1] + first * 8, block.size, taps, tap_count, depth
                k.call(split_rows, block.rows(0), *source)
                _multiply_block(block, tiles, low, high, split, finish)
