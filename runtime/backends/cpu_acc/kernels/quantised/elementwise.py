"""Formulas on two 8-bit operands, and the kernel that maps bytes through a lookup table."""

from ...jit import FLOAT32, INT32, INT64, Code, Int, Value, kernel, where
from .vector_ops import UINT8, clip_and_round, overlapping_indices

LOOKUP_PIECE = 4096
"""How many values one task of `look_up` maps."""


def _clamped(stored: Value, low: Value, high: Value) -> Value:
    return stored.intrinsic("smax", low).intrinsic("smin", high)


def weighted_sum(
    a: Value, b: Value, first: Value, second: Value, offset: Value, shift: Value, *result: Value
) -> Value:
    """Quantised Add or Sub: (a * first + b * second + offset) >> shift.

    `result` is the output's zero point, and the least and most steps from it.
    """
    zero_point, low, high = result
    steps = (a.to(INT32) * first + b.to(INT32) * second + offset) >> shift
    return _clamped(steps, low, high) + zero_point


def scaled_product(
    a: Value, b: Value, a_zero: Value, b_zero: Value, factor: Value, *result: Value
) -> Value:
    """Quantised Mul: (a - a_zero) * (b - b_zero) * factor. `result` is as in `weighted_sum`."""
    zero_point, low, high = result
    steps = ((a.to(INT32) - a_zero) * (b.to(INT32) - b_zero)).to(FLOAT32) * factor
    return clip_and_round(steps, low.to(FLOAT32), high.to(FLOAT32)) + zero_point


def prelu(a: Value, b: Value, a_zero: Value, b_zero: Value, *rest: Value) -> Value:
    """Quantised PRelu of `a` with the slopes `b`, in fixed point.

    `rest` has the `fixed_shifts` of each side, and then the result's range.
    """
    zero_point, low, high = rest[6:]
    x = a.to(INT32) - a_zero
    multiplier, left, right = (where(x < 0, rest[3 + i], rest[i]) for i in range(3))
    x = where(x < 0, x * (b.to(INT32) - b_zero), x) << left
    upper = ((x.to(INT64) * multiplier.to(INT64) + (1 << 30)) >> 31).to(INT32)
    size = (abs(upper) + (upper.like(1) << right >> 1)) >> right
    return _clamped(where(upper < 0, -size, size), low, high) + zero_point


@kernel
def look_up(k: Code, x: Int, y: Int, size: Int, table: Int, *, lanes: int) -> None:
    """Map each byte through a table of 256 entries. A task is LOOKUP_PIECE bytes."""
    for task in k.tasks():
        for index in overlapping_indices(
            k, task * LOOKUP_PIECE, ((task + 1) * LOOKUP_PIECE).at_most(size), lanes
        ):
            for lane in range(lanes):
                entry = k.load(x + index, UINT8, offset=lane).to(INT64)
                k.store(y + index, k.load(table, UINT8, offset=entry), offset=lane)
