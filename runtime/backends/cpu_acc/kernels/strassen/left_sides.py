"""Scales pairs of rows, and stores their seven left sides in the thread's scratch."""

from typing import NamedTuple

from ...jit import FLOAT32, INT32, Code, Int, Value, Words, fma, routine

PRODUCTS = 7
MAX_HALF = 128
"""The most terms in half a chunk. A right side then stays in the first-level cache."""
_EXPONENT, _TWICE_THE_BIAS = 0x7F800000, 0x7F000000


class Scratch(NamedTuple):
    """The addresses of a thread's working memory."""

    right: Value
    """Two right sides, each [half a chunk][panel]. One is made while the other is used."""
    products: Value
    """[product][pair][panel]"""
    lengths: Value
    """[row], as powers of two."""
    left: Value
    """[chunk][product][pair][half a chunk]"""

    @classmethod
    def at(cls, k: Code, start: Value, pairs: Value) -> "Scratch":
        products = start + 2 * MAX_HALF * 4 * k.isa.panel
        lengths = products + pairs * (PRODUCTS * 4 * k.isa.panel)
        return cls(start, products, lengths, lengths + ((pairs * 8 + 63) & -64))


def scratch_bytes(panel: int, pairs: int, chunks: int) -> int:
    """The size of a `Scratch`."""
    return 8 * MAX_HALF * panel + 64 + pairs * (8 + 4 * PRODUCTS * (panel + chunks * MAX_HALF))


def rows_of(pair: Value, count: Value) -> list[Value]:
    """The indices of two rows. An odd one out is paired with itself."""
    return [pair * 2, (pair * 2 + 1).at_most(count - 1)]


def _length(k: Code, row: Value, depth: Value) -> tuple[Value, Value]:
    """A row's length rounded down to a power of two, and whether float32 could measure it."""
    lanes = k.isa.lanes
    squares = [k.variable(k.constant(0, FLOAT32, lanes)) for _ in range(2)]
    bits = k.variable(k.constant(0, INT32, lanes))
    for offset in k.range(0, depth * 4, 8 * lanes):
        for i, total in enumerate(squares):
            x = k.load(row + offset, FLOAT32, lanes, offset=4 * lanes * i)
            total.value, bits.value = fma(x, x, total.value), bits.value | x.view(INT32)
    square = k.reduce_lanes(squares[0].value + squares[1].value, Value.__add__).lane(0)
    is_zero = (k.reduce_lanes(bits.value, Value.__or__).lane(0) & _EXPONENT).equals(0)
    length = (square.intrinsic("sqrt").view(INT32) & _EXPONENT).view(FLOAT32)
    return length, is_zero | ((square > 2.0**-100) & (square < 2.0**100))


def _left_sides(a11: Value, a12: Value, a21: Value, a22: Value) -> list[Value]:
    return [a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22]


@routine
def pack_pairs(
    k: Code, scratch: Int, a: Int, rows: Words, count: Int, chunks: Int, half: Int
) -> None:
    """Scale `count` rows and store their seven left sides. Returns 0 if one cannot be scaled."""
    lanes, pairs = k.isa.lanes, (count + 1) >> 1
    memory, side_bytes = Scratch.at(k, scratch, pairs), pairs * (4 * MAX_HALF)
    for pair in k.range(0, pairs):
        sources, factors = [a + rows[index] for index in rows_of(pair, count)], []
        coming = [a + rows[index] for index in rows_of((pair + 2).at_most(pairs - 1), count)]
        for i, source in enumerate(sources):
            length, is_measured = _length(k, source, 2 * half * chunks)
            with k.when(~is_measured):
                k.return_value(0)
            k.store(memory.lengths + pair * 8, length, offset=4 * i)
            factors.append((_TWICE_THE_BIAS - length.view(INT32)).view(FLOAT32))
        for chunk in k.range(0, chunks):
            target = memory.left + chunk * PRODUCTS * side_bytes + pair * (4 * MAX_HALF)
            for offset in k.range(0, half * 4, 4 * lanes):
                places = [(chunk * 2 + i) * half * 4 + offset for i in range(2)]
                for row in coming:
                    for place in places:
                        k.prefetch(row, place)
                quadrants = (
                    k.load(source, FLOAT32, lanes, offset=place) * factor
                    for source, factor in zip(sources, factors, strict=True)
                    for place in places
                )
                for i, side in enumerate(_left_sides(*quadrants)):
                    k.store(target + offset, side, offset=i * side_bytes)
    k.return_value(1)
