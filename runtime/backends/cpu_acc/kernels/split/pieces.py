"""Splits float32 values into three bfloat16 pieces, and stores those as AMX's tiles.

A step of a product is 32 terms. Each word of a tile holds two: a term, and the 16th after it.
"""

import math

from ...jit import FLOAT32, INT32, Code, Int, Value, Words, routine, where
from ..narrow.amx import ROW_BYTES, ROWS

TERMS = 32
HIGH, MIDDLE, LOW = range(3)
TILE_BYTES = ROWS * ROW_BYTES
STEP_BYTES = 3 * TILE_BYTES
"""The pieces of one step, for 16 rows or for 16 columns."""

MODERATE = 2.0**60
"""Values under this do not overflow when multiplied. Every weight must be under it."""

_UPPER_HALF, _HALF_A_UNIT = -0x10000, 0x8000


def _truncated(x: Value) -> Value:
    return (x.view(INT32) & _UPPER_HALF).view(FLOAT32)


def _pieces_of_weight(x: Value) -> list[Value]:
    """Three values whose upper 16 bits add up to `x`."""
    rest = x - _truncated(x)
    return [x, rest, rest - _truncated(rest)]


def _pieces_of_input(x: Value) -> list[Value]:
    """The same, but rounded, so that the products that are left out are smaller and unbiased.

    - A huge value is not rounded. Pieces of unlike signs would overflow to a NaN.
    - An infinity or a NaN is all in the low piece, which meets only a weight's high piece. The
      others may be zero, and would make a NaN of an infinity.
    """
    finite = where(abs(x) < math.inf, x, 0)
    rounder = where(abs(x) < MODERATE, x.view(INT32).like(_HALF_A_UNIT), 0)
    high = _truncated(finite.view(INT32) + rounder)
    middle = _truncated((finite - high).view(INT32) + rounder)
    return [high, middle, x - high - middle]


def _store(k: Code, target: Value, firsts: list[Value], seconds: list[Value]) -> None:
    """Store the pieces' upper 16 bits in pairs, as one row of each piece's tile."""
    for piece, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        words = (first.view(INT32) >> 16) & 0xFFFF | second.view(INT32) & _UPPER_HALF
        k.store(target, words, offset=piece * TILE_BYTES)


def split_weights(k: Code, target: Value, source: Value) -> None:
    """Split a row of a panel and the 16th after it, into the tiles of its two halves."""
    for half in range(2):
        places = (half * ROW_BYTES + row * 2 * ROW_BYTES for row in (0, ROWS))
        firsts, seconds = (_pieces_of_weight(k.load(source, FLOAT32, 16, offset=x)) for x in places)
        _store(k, target + half * STEP_BYTES, firsts, seconds)


@routine
def split_rows(
    k: Code, target: Int, a: Int, rows: Words, count: Int, taps: Words, tap_count: Int, depth: Int
) -> None:
    """Split `count` rows, of `depth` values at each tap, into [16 rows][step][piece] of tiles."""
    band_bytes = tap_count * (depth // TERMS) * STEP_BYTES
    for row in k.range(0, count):
        place = k.variable(target + row // ROWS * band_bytes + row % ROWS * ROW_BYTES)
        start, coming = (a + rows[(row + i).at_most(count - 1)] for i in (0, 2))
        for tap in k.range(0, tap_count):
            for offset in k.range(taps[tap], taps[tap] + 4 * depth, 4 * TERMS):
                pieces = []
                for line in (0, ROW_BYTES):
                    k.prefetch(coming + offset, line)
                    x = k.load(start + offset, FLOAT32, 16, offset=line)
                    pieces.append(_pieces_of_input(x))
                _store(k, place.value, *pieces)
                place.value += STEP_BYTES
