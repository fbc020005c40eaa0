"""Conversions between float32 and the bits of float16 and bfloat16, rounding to nearest even.

They use integer arithmetic, so they need no special instruction and keep subnormal halves.
"""

import numpy as np

from ..jit import FLOAT32, INT32, Value, where

_BITS = np.dtype("uint16")
_REBIAS = (127 - 15) << 23
"""The difference of the two formats' exponent biases, at a float32's exponent."""
_INFINITY = 0x7F800000


def from_float16(bits: Value) -> Value:
    wide = bits.to(INT32)
    size = wide & 0x7FFF
    subnormal = (size.to(FLOAT32) * 2.0**-24).view(INT32)
    normal = where(size >= 0x7C00, (size << 13) | _INFINITY, (size << 13) + _REBIAS)
    return (where(size < 0x0400, subnormal, normal) | ((wide & 0x8000) << 16)).view(FLOAT32)


def to_float16(x: Value) -> Value:
    x = x.to(FLOAT32)
    size, magnitude = x.view(INT32) & 0x7FFFFFFF, abs(x)
    # Floats from 0.5 to 1 are 2**-24 apart, as subnormal halves are, so the sum does the rounding.
    subnormal = (magnitude + 0.5).view(INT32) - 0x3F000000
    normal = ((size - _REBIAS + 0xFFF + ((size >> 13) & 1)) >> 13).at_most(0x7C00)
    result = where(size > _INFINITY, 0x7E00, where(magnitude < 2.0**-14, subnormal, normal))
    return (result | ((x.view(INT32) >> 16) & 0x8000)).to(_BITS)


def from_bfloat16(bits: Value) -> Value:
    return (bits.to(INT32) << 16).view(FLOAT32)


def to_bfloat16(x: Value) -> Value:
    x = x.to(FLOAT32)
    bits = x.view(INT32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(x.differs(x), (bits >> 16) | 0x40, rounded).to(_BITS)


FROM_HALF = {"float16": from_float16, "bfloat16": from_bfloat16}
TO_HALF = {"float16": to_float16, "bfloat16": to_bfloat16}
