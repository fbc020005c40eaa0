"""Multiplies a tile of packed rows by a panel, and leaves the 32-bit sums in memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import product

from ...jit import INT32, Code, Value
from . import amx
from .dots import Dot

_AMX_PREFETCHES = 4, 2
"""The streams in which the next panel is fetched, and each one's prefetches in a step."""
_MAX_PACE = 128


class TileSums:
    """Emits the inner loops for one instruction.

    The rows have `depth` bytes, and lie `stride` apart. The sums go to `address`, a panel to a row.
    """

    def __init__(self, k: Code, dot: Dot, depth: Value, stride: Value) -> None:
        self._k, self._dot, self._depth, self._stride = k, dot, depth, stride
        self._tiles = amx.tiles_for(k, dot) if dot.is_amx else None
        self._ahead, self._pace = k.variable(0), k.variable(0)
        self._streams, self._prefetches = _AMX_PREFETCHES if dot.is_amx else (2, 1)
        self._stream_bytes = depth * (dot.panel // self._streams)
        self.address = k.stack(4 * dot.rows * dot.panel)
        self.low_rows = amx.ROWS if dot.is_amx else dot.group // 4
        """The height of the lower tile, which is for the last few rows."""

    def prepared(self) -> AbstractContextManager[None]:
        """The context in which `multiply` may be called."""
        return self._tiles.configured() if self._tiles else nullcontext()

    def prefetch_during(self, rows: Value, panel: Value) -> None:
        """Have the next `rows` fetch another panel, evenly over their tiles."""
        dot = self._dot
        tiles = (rows + dot.rows - 1) // dot.rows
        self._ahead.value = panel
        share = dot.step * dot.panel // (self._streams * self._prefetches)
        self._pace.value = ((share - 1) // tiles + 1).at_most(_MAX_PACE)

    def multiply(self, height: int, rows: Value, panel: Value) -> None:
        """Multiply `height` rows, which is the instruction's `rows` or else `low_rows`."""
        by_pairs = self._dot.group == 8
        emit: Callable[[int, Value, Value], None] = (
            self._in_tiles if self._tiles else self._in_squares if by_pairs else self._in_vectors
        )
        emit(height, rows, panel)

    def _steps(self, panel: Value) -> Iterator[tuple[Value, Value]]:
        """Loop along the rows, yielding an offset into them and the address of its weights."""
        k, weights = self._k, self._k.variable(panel)
        for along in k.range(0, self._depth, self._dot.step):
            for _ in range(self._prefetches):
                for stream in range(self._streams):
                    k.prefetch(self._ahead.value, self._stream_bytes * stream)
                self._ahead.value += self._pace.value
            yield along, weights.value
            weights.value += self._dot.step * self._dot.panel

    def _in_vectors(self, height: int, rows: Value, panel: Value) -> None:
        k, dot = self._k, self._dot
        zeros, size = k.constant(0, dot.sums, dot.lanes), 4 * dot.lanes
        tile = [[k.variable(zeros) for _ in range(dot.vectors)] for _ in range(height)]
        starts = [rows + i * self._stride for i in range(height)]
        for along, weights in self._steps(panel):
            for part in range(0, dot.step, 4):
                places = (part * dot.panel + j * size for j in range(dot.vectors))
                columns = [k.load(weights, INT32, dot.lanes, offset=at) for at in places]
                for start, sums in zip(starts, tile, strict=True):
                    x = k.load(start, INT32, offset=along + part).splat(dot.lanes)
                    for total, column in zip(sums, columns, strict=True):
                        total.value = dot.add(dot, total.value, x, column)
        for i, j in product(range(height), range(dot.vectors)):
            k.store(self.address, tile[i][j].value, offset=(i * dot.vectors + j) * size)

    def _in_squares(self, height: int, rows: Value, panel: Value) -> None:
        """For an instruction whose vector of sums is two rows by two columns."""
        k, dot, zeros = self._k, self._dot, self._k.constant(0, INT32, 4)
        downs, acrosses = range(0, height, 2), range(0, dot.panel, 2)
        tile = {place: k.variable(zeros) for place in product(downs, acrosses)}
        starts = [rows + i * self._stride for i in range(height)]
        for along, weights in self._steps(panel):
            x = [k.load(start, INT32, 4, offset=along) for start in starts]
            for half, j in product(range(2), acrosses):
                columns = k.load(weights, INT32, 4, offset=8 * (half * dot.panel + j))
                for i in downs:
                    pair = x[i].shuffle([2 * half + lane for lane in (0, 1, 4, 5)], x[i + 1])
                    tile[i, j].value = dot.add(dot, tile[i, j].value, pair, columns)
        for i, j, row in product(downs, acrosses[::2], range(2)):
            picks = [2 * row + lane for lane in (0, 1, 4, 5)]
            sums = tile[i, j].value.shuffle(picks, tile[i, j + 2].value)
            k.store(self.address, sums, offset=4 * ((i + row) * dot.panel + j))

    def _in_tiles(self, height: int, rows: Value, panel: Value) -> None:
        """For AMX: tiles 0 to 3 are the sums, 4 and 5 the rows, 6 and 7 the weights."""
        tiles, line = self._tiles, self._k.constant(4 * self._dot.panel)
        assert tiles is not None
        places = list(product(range(height // amx.ROWS), range(2)))
        for i, j in places:
            tiles.zero(2 * i + j)
        for along, weights in self._steps(panel):
            for i, j in places:
                if j == 0:
                    source = rows + i * amx.ROWS * self._stride + along
                    tiles.load(4 + i, source, self._stride, reused=False)
                if i == 0:
                    tiles.load(6 + j, weights + j * amx.ROW_BYTES, line)
                tiles.multiply(2 * i + j, 4 + i, 6 + j)
        for i, j in places:
            tiles.store(2 * i + j, self.address + i * amx.ROWS * line + j * amx.ROW_BYTES, line)
