"""Scales both sides of a paired product to a size of 1, and sums what pairing adds to each.

A panel's first vector pairs the terms 0 and 1 of every four, and its second the terms 2 and 3.

The scales of a matrix are [each term's scale, up to a whole line][for each panel: a line of minus
the sums of b0 b1, and a line of the columns' scales].
"""

from functools import reduce
from typing import NamedTuple

from ...jit import FLOAT32, INT32, Code, Int, Value, Words, fma, routine, where

TILE_ROWS, LANES, WIDTH = 5, 8, 16
"""Ten sums, four vectors of weights and two of a row fill the sixteen registers."""
VECTOR, LINE = 4 * LANES, 4 * WIDTH
TILE_HEADER_BYTES = 256
LEAST_SCALE = 2.0**-100
"""The scale of a term whose weights are all zero."""

_LEAST_SQUARE, _MOST_SQUARE = 2.0**-80, 2.0**80
"""The range of a row's mean square in which none of its sums underflows or overflows."""
_RMS_OVER_MEAN = 1.25
"""A normal distribution's root mean square over its mean magnitude, which cannot underflow."""
_NEGLIGIBLE, _MOST_NEGLIGIBLE = 2.0**-7, 1 / 8
"""A scaled weight that counts as zero, and the share of them that makes a column sparse."""
_STEPS_AHEAD = 8
"""How far ahead rows are prefetched as they are copied, in vectors."""
_ONE = 127 << 23


def load_line(k: Code, address: Value, index: int = 0) -> list[Value]:
    """The two vectors of a panel's line."""
    return [k.load(address, FLOAT32, LANES, offset=index * LINE + j * VECTOR) for j in (0, 1)]


def column_scales(scales: Value, depth: Value, panel: Value) -> Value:
    """The address of a panel's two lines among the scales of a matrix."""
    return scales + ((depth * 4 + LINE - 1) & -LINE) + panel * (2 * LINE)


def _reciprocal(power_of_two: Value) -> Value:
    return (2 * _ONE - power_of_two.view(INT32)).view(FLOAT32)


@routine
def scale_weights(
    k: Code, first: Int, panels: Int, panel_bytes: Int, depth: Int, scales: Int
) -> None:
    """Divide panels in place by their terms' scales, which are given, and by their columns' own.

    Fills in the rest of `scales`. Gives 1, with the panels spoilt, if a column is sparse or not
    finite: pairing would mix into its result the values that it is meant to leave out.
    """
    zero = k.constant(0, FLOAT32, WIDTH)
    for index in k.range(0, panels):
        panel, sizes = first + index * panel_bytes, k.variable(zero)
        for term in k.range(0, depth):
            line = k.load(panel + term * LINE, FLOAT32, WIDTH)
            line *= _reciprocal(k.load(scales + term * 4))
            k.store(panel + term * LINE, line)
            sizes.value += abs(line)
        size = sizes.value * (_RMS_OVER_MEAN / depth.to(FLOAT32))
        scale = ((size.at_least(LEAST_SCALE).view(INT32) + (1 << 22)) & (255 << 23)).view(FLOAT32)
        factor, crosses, excess = _reciprocal(scale), k.variable(zero), k.variable(zero)
        for start in k.range(0, depth, 4):
            at = panel + start * LINE
            lines = [k.load(at, FLOAT32, WIDTH, offset=i * LINE) * factor for i in range(4)]
            for i, line in enumerate(lines):
                k.store(at, line, offset=i * LINE)
                is_in_use = abs(k.load(scales + start * 4, offset=4 * i)) > LEAST_SCALE
                count = where(abs(line) < _NEGLIGIBLE, zero.like(1), 0) - _MOST_NEGLIGIBLE
                excess.value += count * is_in_use.to(FLOAT32)
            own = [*range(LANES), *range(WIDTH + LANES, 2 * WIDTH)]
            b0, b1 = (lines[i].shuffle(own, lines[i + 2]) for i in (0, 1))
            crosses.value = fma(-b0, b1, crosses.value)
        is_unfit = ~(size < 1 / LEAST_SCALE) | ((excess.value > 0) & (size > 0))
        k.fail_if(k.reduce_lanes(is_unfit, Value.__or__).lane(0))
        target = column_scales(scales, depth, index)
        k.store(target, crosses.value)
        k.store(target, where(size > 0, scale, 0), offset=LINE)


class Tile(NamedTuple):
    """A few rows as they lie in the scratch: a header, and then [depth / LANES][rows][LANES]."""

    k: Code
    address: Value

    @property
    def words(self) -> Words:
        """[height, or 0 for plain sums; each row's output; each row's residual]"""
        return Words(self.k, self.address)

    @property
    def outputs(self) -> Words:
        return self.words.after(1)

    @property
    def residuals(self) -> Words:
        return self.words.after(1 + TILE_ROWS)

    def numbers(self, row: int) -> Value:
        """The address of a row's -a0 a1 times its scale, for each vector, and then of the scale."""
        return self.address + (TILE_HEADER_BYTES // 2 + 16 * row)

    @property
    def values(self) -> Value:
        return self.address + TILE_HEADER_BYTES


def scale_rows(tile: Tile, rows: list[Value], terms: Words, depth: Value, scales: Value) -> Value:
    """Copy rows into a tile, times the terms' scales, and divide each by its own.

    Gives False, and divides none, if one has no scale, as with an infinity or all zeros.
    """
    k, steps, step_bytes = tile.k, depth >> 3, TILE_ROWS * VECTOR
    zero = k.constant(0, FLOAT32, LANES)
    squares, crosses = ([k.variable(zero) for _ in rows] for _ in range(2))
    for step in k.range(0, steps):
        factors, offset = k.load(scales + step * VECTOR, FLOAT32, LANES), terms[step]
        values = [k.load(row, FLOAT32, LANES, offset=offset) * factors for row in rows]
        target = tile.values + step * step_bytes
        for line in range(0, step_bytes, LINE):
            k.prefetch(target, _STEPS_AHEAD * step_bytes + line, to_write=True)
        for i, (row, value) in enumerate(zip(rows, values, strict=True)):
            k.prefetch(row, offset + _STEPS_AHEAD * VECTOR, level=1)
            k.store(target, value, offset=i * VECTOR)
            squares[i].value = fma(value, value, squares[i].value)
            partners = value.shuffle([lane ^ 1 for lane in range(LANES)])
            crosses[i].value = fma(value, partners, crosses[i].value)
    totals = [_totals(x.value, y.value) for x, y in zip(crosses, squares, strict=True)]
    means = [(x.shuffle([2] * 4) + x.shuffle([3] * 4)) * (1 / depth.to(FLOAT32)) for x in totals]
    in_range = [(x.lane(0) > _LEAST_SQUARE) & (x.lane(0) < _MOST_SQUARE) for x in means]
    is_usual = reduce(Value.__and__, in_range)
    with k.when(~is_usual):
        for i in range(TILE_ROWS):
            k.store(tile.numbers(i), k.vector([0, 0, 1, 1], FLOAT32))
    with k.when(is_usual):
        # Halving the exponent gives the power of two that is nearest to the root.
        roots = [(((x.view(INT32) + (128 << 23)) >> 24) << 23).view(FLOAT32) for x in means]
        for i, (total, root) in enumerate(zip(totals, roots, strict=True)):
            scaled = -total * _reciprocal(root)
            k.store(tile.numbers(i), scaled.shuffle([0, 1, 6, 7], root))
        wide = [_reciprocal(root).shuffle([0] * LANES) for root in roots]
        for place in k.range(tile.values, tile.values + steps * step_bytes, step_bytes):
            for i, factor in enumerate(wide):
                value = k.load(place, FLOAT32, LANES, offset=i * VECTOR)
                k.store(place, value * factor, offset=i * VECTOR)
    return is_usual


def _totals(crosses: Value, squares: Value) -> Value:
    """A row's [a0 a1 for the first vector, for the second, half of its squares, the other half]."""
    both = crosses.shuffle([0, 2, 8, 10, 4, 6, 12, 14], squares)
    both += squares.like(0).shuffle([0, 1, 9, 11, 4, 5, 13, 15], squares)
    return both.shuffle(range(4)) + both.shuffle(range(4, 8))
