"""Transcendental functions of float32 vectors, each within a few units in the last place."""

import math
from collections.abc import Sequence

import numpy as np

from ..jit import FLOAT32, INT32, Value, fma, where

_FLOAT64 = np.dtype("float64")
_PI_LOW = math.sin(math.pi)  # what the double nearest to pi lacks
_LN2_HIGH = 0.693359375  # short enough that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127
"""Adding it rounds to a whole number, and leaves that as a biased exponent in the low bits."""

# The rational approximation of erf on [-4, 4] that the Eigen library published.
_ERF_ODD = (
    -1.60960333262415e-02,
    -2.95459980854025e-03,
    -7.34990630326855e-04,
    -5.69250639462346e-05,
    -2.10102402082508e-06,
    2.77068142495902e-08,
    -2.72614225801306e-10,
)
_ERF_EVEN = (
    -1.42647390514189e-02,
    -7.37332916720468e-03,
    -1.68282697438203e-03,
    -2.13374055278905e-04,
    -1.45660718464996e-05,
)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """exp(x) as a factor near 1, and the biased exponent of a power of two."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    rest = fma(whole, -_LN2_LOW, fma(whole, -_LN2_HIGH, x))
    return polynomial(rest, [1 / math.factorial(n) for n in range(7)]), shifted.view(INT32)


def exp_of_negative(x: Value) -> Value:
    """exp for x <= 0, which is cheaper. A result that would be subnormal is 0."""
    factor, exponent = _exp_parts(x.at_least(-88))
    return factor * (exponent << 23).view(FLOAT32)


def exp(x: Value) -> Value:
    factor, exponent = _exp_parts(x.clip(-105, 90))
    whole = exponent - x.like(_ROUNDER).view(INT32)
    # In two steps, so that the result overflows and underflows as it should.
    for half in (whole >> 1, whole - (whole >> 1)):
        factor = factor * ((half + 127) << 23).view(FLOAT32)
    return factor


def log(x: Value) -> Value:
    is_tiny = x < 2.0**-126
    bits = where(is_tiny, x * 2.0**24, x).view(INT32)
    exponent = (bits - x.like(math.sqrt(0.5)).view(INT32)) >> 23
    near_one = (bits - (exponent << 23)).view(FLOAT32)
    ratio = (near_one - 1) / (near_one + 1)
    series = ratio * polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    whole = where(is_tiny, exponent - 24, exponent).to(FLOAT32)
    special = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), fma(whole, math.log(2), series), special)


def sine(x: Value, quarter_turns: int = 0) -> Value:
    """sin(x + quarter_turns * pi / 2), so one quarter turn gives the cosine.

    The argument is reduced in double precision.
    """
    wide = x.to(_FLOAT64)
    turns = fma(wide, 1 / math.pi, quarter_turns / 2).intrinsic("rint")
    whole = turns - quarter_turns / 2
    rest = fma(whole, -_PI_LOW, fma(whole, -math.pi, wide)).to(FLOAT32).clip(-1.6, 1.6)
    value = rest * polynomial(
        rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    )
    return where((turns * 0.5).differs((turns * 0.5).intrinsic("rint")), -value, value).clip(-1, 1)


def arctangent(x: Value) -> Value:
    """The series at 0, after two identities have brought the argument under tan(pi / 8)."""
    is_steep = abs(x) > 1
    slope = where(is_steep, 1 / abs(x), abs(x))
    is_turned = slope > math.tan(math.pi / 8)
    rest = where(is_turned, (slope - 1) / (slope + 1), slope)
    angle = rest * polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(8)])
    angle = where(is_turned, angle + math.pi / 4, angle)
    return where(is_steep, math.pi / 2 - angle, angle).intrinsic("copysign", x)


def sigmoid(x: Value) -> Value:
    small = exp_of_negative(-abs(x))
    return where(x >= 0, 1, small) / (small + 1)


def tanh(x: Value) -> Value:
    small = exp_of_negative(abs(x) * -2)
    far = ((1 - small) / (1 + small)).intrinsic("copysign", x)
    near = x * polynomial(x * x, (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return where(abs(x) < 0.25, near, far)


def softplus(x: Value) -> Value:
    small = exp_of_negative(-abs(x))
    return x.at_least(0) + where(small < 1e-3, small * fma(small, -0.5, 1), log(small + 1))


def erf(x: Value) -> Value:
    x = x.clip(-4, 4)
    return x * polynomial(x * x, _ERF_ODD) / polynomial(x * x, _ERF_EVEN)


def gelu(x: Value) -> Value:
    # Far to the left, erf's last bit would be multiplied by a large x.
    return x * where(x < -5.5, 0, fma(erf(x * math.sqrt(0.5)), 0.5, 0.5))


def gelu_tanh(x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * fma(x * x, 0.044715 * slope, slope))
