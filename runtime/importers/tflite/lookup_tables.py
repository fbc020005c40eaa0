"""Lookup tables for functions of one 8-bit value, rounded exactly as LiteRT does.

One step's difference early in a network grows to dozens at its end, so being close is not enough.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph.rounding import (
    LARGEST_SCALE,
    SMALLEST_SCALE,
    Grid,
    fixed_point,
    multiply_fixed,
    shift_rounding,
)
from .node import Node
from .reader import FileTensor

Table = Callable[[Node, Grid, Grid], NDArray[Any] | None]
"""Builds the output for each input byte; returns None where ordinary rounding is to be used."""


def grid_of(tensor: FileTensor) -> Grid | None:
    """The tensor's quantisation grid; None unless it has 8 bits and one usable scale."""
    found = tensor.quantization
    if found is None or found.axis is not None or tensor.dtype.itemsize != 1:
        return None
    grid = Grid.of(np.array(found.scale), np.array(found.zero_point, tensor.dtype))
    return grid if SMALLEST_SCALE < grid.scale < LARGEST_SCALE else None


def _steps(x: Grid) -> NDArray[np.int64]:
    return x.patterns().astype(np.int64) - x.zero_point


def _clipped(low: float, high: float, node: Node, x: Grid, y: Grid) -> NDArray[Any]:
    return y.clipped(low, high).saturate(multiply_fixed(_steps(x), float(x.scale / y.scale)))


def _leaky_relu(alpha: float, x: Grid, y: Grid) -> NDArray[Any] | None:
    """The table of a leaky ReLU with XNNPACK's slopes, which have 8 fractional bits.

    None if a slope does not fit, since XNNPACK then leaves the operator to other kernels.
    """
    rising = x.scale / y.scale
    falling = rising * np.float32(np.clip(alpha, -LARGEST_SCALE, LARGEST_SCALE))
    if x.dtype != y.dtype or not all(2**-8 <= abs(s) <= 2**7 for s in (rising, falling)):
        return None
    slopes = np.rint(256 * np.where(_steps(x) < 0, falling, rising)).astype(np.int64)
    return y.saturate((_steps(x) * slopes + 128) >> 8)


def _hard_swish(node: Node, x: Grid, y: Grid) -> NDArray[Any] | None:
    """The table of HARD_SWISH: value times gate, each computed as a 16-bit fraction."""

    def short(factor: np.float32) -> tuple[int, int]:
        multiplier, exponent = fixed_point(float(factor))
        return min((multiplier + (1 << 15)) >> 16, 32767), exponent

    def times(a: NDArray[np.int64], b: int) -> NDArray[np.int64]:
        return (a * b + (1 << 14)) >> 15

    def shifted(a: NDArray[np.int64], bits: int) -> NDArray[np.int64]:
        return np.clip(a << bits, -32768, 32767) if bits > 0 else shift_rounding(a, -bits)

    fine, fine_scale = _steps(x) << 7, x.scale / np.float32(128)
    value_multiplier, value_exponent = short(fine_scale / y.scale)
    gate_multiplier, gate_exponent = short(fine_scale / np.float32(3 / 32768))
    if not (-31 < value_exponent <= 0 and -31 < gate_exponent < 16):
        return None
    gate = times(shifted(fine, max(gate_exponent - 1, 0)), gate_multiplier)
    gate = (shifted(gate, min(gate_exponent, 1)) + (1 << 15)) >> 1
    product = gate * times(fine, value_multiplier)
    return y.saturate(shifted(np.sign(product) * (abs(product) >> 15), value_exponent))


TABLES: dict[str, Table] = {
    "RELU": partial(_clipped, 0, np.inf),
    "RELU6": partial(_clipped, 0, 6),
    "RELU_N1_TO_1": partial(_clipped, -1, 1),
    "RELU_0_TO_1": partial(_clipped, 0, 1),
    "LEAKY_RELU": lambda node, x, y: _leaky_relu(node.option("Alpha"), x, y),
    "QUANTIZE": lambda node, x, y: _leaky_relu(1, x, y),
    "HARD_SWISH": _hard_swish,
}
