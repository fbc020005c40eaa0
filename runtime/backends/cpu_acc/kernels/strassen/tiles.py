"""Takes the seven products of the packed rows and two panels, in register tiles."""

from collections.abc import Callable

from ...jit import FLOAT32, Code, Int, Value, Words, fma, routine, where
from .left_sides import MAX_HALF, PRODUCTS, Scratch

_HEIGHTS = range(8, 13)
FEWEST_ROWS = 48
"""From here on, the pairs can always be cut evenly into tiles of those heights."""
_UNROLL = 4
_MAKING_TILES = 4
"""During so many of a product's last tiles, the next product's right side is made."""
_RIGHT_SIDES = (
    *((0, 3, 1), (0, 0, 0), (2, 3, -1), (1, 0, -1)),
    *((3, 3, 0), (0, 2, 1), (1, 3, 1)),
)
"""Each product's `first + sign * second`, with the quadrants numbered down and then across."""


class _RightSides:
    """Makes the right sides of two panels, a row at a time.

    Made all at once, a side would leave the multipliers waiting for the second-level cache.
    """

    def __init__(self, k: Code, panel: Value, panel_bytes: Value, half: Value) -> None:
        self._k, self._panel, self._size = k, panel, half * (4 * k.isa.panel)
        self._table = Words(k, k.stack(24 * PRODUCTS))
        for i, (*quadrants, sign) in enumerate(_RIGHT_SIDES):
            for j, quadrant in enumerate(quadrants):
                self._table[3 * i + j] = quadrant % 2 * self._size + quadrant // 2 * panel_bytes
            k.store(self._table.after(3 * i + 2).address, k.constant(sign, FLOAT32))
        self._first, self._second, self._target = (k.variable(0) for _ in range(3))
        self._sign = k.variable(k.constant(0, FLOAT32, k.isa.lanes))
        self.offset = k.variable(0)
        """Of the next row to make, from the side's end. It is negative until all are made."""

    def begin(self, index: Value, target: Value) -> None:
        """Start on a side. The index runs on from one chunk to the next."""
        side = self._table.after(index % PRODUCTS * 3)
        chunk = self._panel + index // PRODUCTS * 2 * self._size
        self._first.value, self._second.value = (chunk + side[i] + self._size for i in range(2))
        self._target.value, self.offset.value = target + self._size, -self._size
        self._sign.value = side.real(2)

    def make_row(self) -> None:
        k, lanes = self._k, self._k.isa.lanes
        for start in range(0, 4 * k.isa.panel, 4 * lanes):
            place, sources = self.offset.value + start, (self._first, self._second)
            first, second = (k.load(x.value, FLOAT32, lanes, offset=place) for x in sources)
            k.store(self._target.value, fma(second, self._sign.value, first), offset=place)
        self.offset.value += 4 * k.isa.panel

    def finish(self) -> None:
        for _ in self._k.repeat(lambda: self.offset.value < 0):
            self.make_row()


def _tile(
    k: Code, height: int, left: Value, right: Value, half: Value, each_turn: Callable[[Value], None]
) -> list[Value]:
    """Multiply `height` packed rows by a right side, and give the sums row by row."""
    lanes, vectors = k.isa.lanes, k.isa.tile_vectors
    sums = [k.variable(k.constant(0, FLOAT32, lanes)) for _ in range(height * vectors)]
    for offset in k.range(0, half * 4, 4 * _UNROLL):
        each_turn(offset)
        for step in range(_UNROLL):
            start = (offset + 4 * step) * k.isa.panel
            places = (start + 4 * lanes * j for j in range(vectors))
            weights = [k.load(right, FLOAT32, lanes, offset=place) for place in places]
            for i in range(height):
                x = k.load(left + offset, offset=4 * (i * MAX_HALF + step)).splat(lanes)
                for total, weight in zip(sums[i * vectors :], weights, strict=False):
                    total.value = fma(x, weight, total.value)
    return [total.value for total in sums]


def _accumulate(k: Code, target: Value, sums: list[Value], is_first: Value) -> None:
    for overwrites in k.branches(is_first):
        for i, total in enumerate(sums):
            place = 4 * total.lanes * i
            if not overwrites:
                total += k.load(target, FLOAT32, total.lanes, offset=place)
            k.store(target, total, offset=place)


@routine
def multiply_pairs(
    k: Code,
    scratch: Int,
    count: Int,
    chunks: Int,
    half: Int,
    panel: Int,
    panel_bytes: Int,
    next_panel: Int,
    results: Int,
    result_rows: Words,
) -> None:
    """Leave the products of `count` packed rows and two panels in the scratch.

    Meanwhile it fetches the next tile's rows, the next chunk's weights, and the rows of `results`.
    """
    line, pairs, tallest = 4 * k.isa.panel, (count + 1) >> 1, _HEIGHTS[-1]
    memory, chunk_bytes = Scratch.at(k, scratch, pairs), 2 * half * line
    tiles, sides = (pairs + tallest - 1) // tallest, _RightSides(k, panel, panel_bytes, half)
    low, taller = pairs // tiles, pairs % tiles
    pace = ((chunk_bytes - 1) // ((PRODUCTS - 1) * tiles * (half // _UNROLL)) + 1).at_most(64)
    rows_a_tile = (count - 1) // (PRODUCTS * tiles * chunks) + 1
    left, ahead, fetched, made_up_to = (k.variable(x) for x in (memory.left, 0, 0, 0))

    def each_turn(offset: Value) -> None:
        k.prefetch(ahead.value)
        k.prefetch(ahead.value, panel_bytes)
        ahead.value += pace
        for place in range(0, 4 * _UNROLL * tallest, 64):
            k.prefetch(left.value + offset * tallest, place, level=1)
        with k.when(sides.offset.value < made_up_to.value):
            sides.make_row()

    def fetch_results() -> None:
        stop = (fetched.value + rows_a_tile).at_most(count)
        for row in k.range(fetched.value, stop):
            for place in range(0, 2 * line, 64):
                k.prefetch(results + result_rows[row], place)
        fetched.value = stop

    sides.begin(k.constant(0), memory.right)
    for index in k.range(0, PRODUCTS * chunks):
        chunk, product = index // PRODUCTS, index % PRODUCTS
        right, spare = (memory.right + ((index + i) & 1) * (MAX_HALF * line) for i in range(2))
        sides.finish()
        with k.when(index + 1 < PRODUCTS * chunks):
            sides.begin(index + 1, spare)
        with k.when(product.equals(0)):
            ahead.value = where(chunk + 1 < chunks, panel + (chunk + 1) * chunk_bytes, next_panel)
        out = k.variable(memory.products + product * pairs * line)
        for tile in k.range(0, tiles):
            made_up_to.value = where(tiles - tile <= _MAKING_TILES, 0, -chunk_bytes)
            fetch_results()
            rows, target, height = left.value, out.value, where(tile < taller, low + 1, low)
            left.value, out.value = rows + height * (4 * MAX_HALF), target + height * line
            for known in _HEIGHTS:
                with k.when(height.equals(known)):
                    sums = _tile(k, known, rows, right, half, each_turn)
                    _accumulate(k, target, sums, chunk.equals(0))
