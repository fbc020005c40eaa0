"""Multiplies a tile of packed rows by a panel, and leaves the 32-bit sums in memory."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import product

from ...jit import INT32, Code, Value
from . import amx
from .dots import Dot

Place = tuple[Value, Value]
"""Where a tile of sums goes: its address, and the bytes from one row to the next."""
_Steps = Iterator[tuple[Value, Value]]
"""A loop along the rows, which yields an offset into them and the address of its weights."""


class TileSums:
    """Emits one instruction's inner loops, for rows of `depth` bytes that lie `stride` apart."""

    def __init__(self, k: Code, dot: Dot, depth: Value, stride: Value) -> None:
        self._k, self.dot, self.depth, self.stride = k, dot, depth, stride
        self._tiles = amx.tiles_for(k, dot) if dot.is_amx else None
        self.low_rows = amx.ROWS if dot.is_amx else dot.group // 4
        """The height of the lower tile, which is for the last few rows."""

    def prepared(self) -> AbstractContextManager[None]:
        """The context in which `multiply` may be called."""
        return self._tiles.configured() if self._tiles else nullcontext()

    def multiply(
        self,
        height: int,
        rows: Value,
        panel: Value,
        to: Place,
        each_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Multiply `height` rows, which is the instruction's `rows` or else `low_rows`.

        `each_step` emits other work for the inner loop. The sums are stored only after that loop.
        """
        by_pairs = self.dot.group == 8
        emit: Callable[[int, Value, _Steps, Place], None] = (
            self._in_tiles if self._tiles else self._in_squares if by_pairs else self._in_vectors
        )
        emit(height, rows, self._steps(panel, each_step), to)

    def _steps(self, panel: Value, each_step: Callable[[], None]) -> _Steps:
        k, weights = self._k, self._k.variable(panel)
        for along in k.range(0, self.depth, self.dot.step):
            yield along, weights.value
            weights.value += self.dot.step * self.dot.panel
            each_step()

    def _in_vectors(self, height: int, rows: Value, steps: _Steps, to: Place) -> None:
        k, dot = self._k, self.dot
        zeros, size = k.constant(0, dot.sums, dot.lanes), 4 * dot.lanes
        tile = [[k.variable(zeros) for _ in range(dot.vectors)] for _ in range(height)]
        starts = [rows + i * self.stride for i in range(height)]
        for along, weights in steps:
            for part in range(0, dot.step, 4):
                places = (part * dot.panel + j * size for j in range(dot.vectors))
                columns = [k.load(weights, INT32, dot.lanes, offset=at) for at in places]
                for start, sums in zip(starts, tile, strict=True):
                    x = k.load(start, INT32, offset=along + part).splat(dot.lanes)
                    for total, column in zip(sums, columns, strict=True):
                        total.value = dot.add(dot, total.value, x, column)
        for i, j in product(range(height), range(dot.vectors)):
            k.store(to[0] + i * to[1], tile[i][j].value, offset=j * size)

    def _in_squares(self, height: int, rows: Value, steps: _Steps, to: Place) -> None:
        """For an instruction whose vector of sums is two rows by two columns."""
        k, dot, zeros = self._k, self.dot, self._k.constant(0, INT32, 4)
        downs, acrosses = range(0, height, 2), range(0, dot.panel, 2)
        tile = {place: k.variable(zeros) for place in product(downs, acrosses)}
        starts = [rows + i * self.stride for i in range(height)]
        for along, weights in steps:
            x = [k.load(start, INT32, 4, offset=along) for start in starts]
            for half, j in product(range(2), acrosses):
                columns = k.load(weights, INT32, 4, offset=8 * (half * dot.panel + j))
                for i in downs:
                    pair = x[i].shuffle([2 * half + lane for lane in (0, 1, 4, 5)], x[i + 1])
                    tile[i, j].value = dot.add(dot, tile[i, j].value, pair, columns)
        for i, j, row in product(downs, acrosses[::2], range(2)):
            picks = [2 * row + lane for lane in (0, 1, 4, 5)]
            sums = tile[i, j].value.shuffle(picks, tile[i, j + 2].value)
            k.store(to[0] + (i + row) * to[1], sums, offset=4 * j)

    def _in_tiles(self, height: int, rows: Value, steps: _Steps, to: Place) -> None:
        """For AMX: tiles 0 to 3 are the sums, 4 and 5 the rows, 6 and 7 the weights."""
        tiles, line = self._tiles, self._k.constant(4 * self.dot.panel)
        assert tiles is not None
        places = list(product(range(height // amx.ROWS), range(2)))
        for i, j in places:
            tiles.zero(2 * i + j)
        for along, weights in steps:
            for i, j in places:
                if j == 0:
                    source = rows + i * amx.ROWS * self.stride + along
                    tiles.load(4 + i, source, self.stride, reused=False)
                if i == 0:
                    tiles.load(6 + j, weights + j * amx.ROW_BYTES, line)
                tiles.multiply(2 * i + j, 4 + i, 6 + j)
        for i, j in places:
            tiles.store(2 * i + j, to[0] + i * amx.ROWS * to[1] + j * amx.ROW_BYTES, to[1])
