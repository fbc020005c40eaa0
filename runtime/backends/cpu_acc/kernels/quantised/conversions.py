"""Converts between float32 and quantised values, and measures a range to quantise to."""

import numpy as np

from ...jit import FLOAT32, INT32, Code, Int, Value, kernel, where
from .vector_ops import UINT8, clip_and_round, overlapping_indices

RANGE_PIECE = 8192
"""How many values one task of `measure_range` reads."""


def quantise(x: Value, scale: Value, zero_point: Value) -> Value:
    """round(x / scale) + zero_point, saturated to the zero point's type."""
    limits, zero = np.iinfo(zero_point.dtype), zero_point.to(FLOAT32)
    return clip_and_round(x / scale, limits.min - zero, limits.max - zero) + zero_point.to(INT32)


def dequantise(x: Value, scale: Value, zero_point: Value) -> Value:
    return (x.to(INT32) - zero_point.to(INT32)).to(FLOAT32) * scale


def _minimum(a: Value, b: Value) -> Value:
    return where(b < a, b, a)


def _maximum(a: Value, b: Value) -> Value:
    return where(b > a, b, a)


@kernel
def measure_range(k: Code, x: Int, size: Int, pieces: Int, ranges: Int, *, lanes: int) -> None:
    """Find the least and the greatest value, 0 included. A task is one piece of an item."""
    for task in k.tasks():
        item, start = x + task // pieces * size * 4, task % pieces * RANGE_PIECE
        low, high = (k.variable(k.constant(0, FLOAT32, lanes)) for _ in range(2))
        for index in overlapping_indices(k, start, (start + RANGE_PIECE).at_most(size), lanes):
            values = k.load(item, FLOAT32, lanes, offset=index * 4)
            low.value, high.value = _minimum(low.value, values), _maximum(high.value, values)
        k.store(ranges, k.reduce_lanes(low.value, _minimum).lane(0), offset=task * 8)
        k.store(ranges, k.reduce_lanes(high.value, _maximum).lane(0), offset=task * 8 + 4)


@kernel
def choose_scale(k: Code, ranges: Int, pieces: Int, scales: Int, zero_points: Int) -> None:
    """Work out the uint8 scale and zero point from the pieces' ranges. A task is an item."""
    for item in k.tasks():
        low, high = (k.variable(k.constant(0, FLOAT32)) for _ in range(2))
        for piece in k.range(item * pieces, (item + 1) * pieces):
            low.value = _minimum(low.value, k.load(ranges, offset=piece * 8))
            high.value = _maximum(high.value, k.load(ranges, offset=piece * 8 + 4))
        scale = where(high.value > low.value, (high.value - low.value) / 255, 1)
        k.store(scales, scale, offset=item * 4)
        zero_point = quantise(-low.value, scale, k.constant(0, UINT8))
        k.store(zero_points, zero_point.to(UINT8), offset=item)
