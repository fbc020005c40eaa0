"""The quantisation grid of an 8-bit tensor, and fixed-point requantisation."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike, NDArray

SMALLEST_SCALE, LARGEST_SCALE = 1e-12, 1e12
"""Between these, no product or ratio of three scales overflows float32."""


@dataclass(frozen=True, slots=True)
class Grid:
    """A quantisation grid: real = `scale * (stored - zero_point)`, with stored in [low, high]."""

    scale: np.float32
    zero_point: int
    dtype: np.dtype[Any]
    low: int
    high: int

    @classmethod
    def of(cls, scale: NDArray[Any], zero_point: NDArray[Any]) -> Self:
        """The grid over the whole range of the zero point's type."""
        limits, dtype = np.iinfo(zero_point.dtype), zero_point.dtype
        return cls(np.float32(scale.item()), zero_point.item(), dtype, limits.min, limits.max)

    @property
    def steps(self) -> tuple[int, int]:
        """The bounds of `stored - zero_point`."""
        return self.low - self.zero_point, self.high - self.zero_point

    def clipped(self, low: float, high: float) -> Self:
        """The grid narrowed to the real interval [low, high]."""
        bounds = self.quantise(np.array([low, high], np.float32)).tolist()
        return replace(self, low=min(bounds), high=bounds[1])

    def patterns(self) -> NDArray[Any]:
        """The 256 values of the type, in the order of their bytes."""
        return np.arange(256, dtype=np.uint8).view(self.dtype)

    def saturate(self, steps: ArrayLike) -> NDArray[Any]:
        """Add the zero point to whole steps, clamp them, and cast them to the stored type."""
        stored = np.clip(np.add(steps, self.zero_point), self.low, self.high)
        return np.asarray(stored).astype(self.dtype)

    def quantise(self, real: NDArray[Any]) -> NDArray[Any]:
        """Round real numbers to stored values."""
        with np.errstate(over="ignore"):
            return self.saturate(np.rint(real / self.scale))


def fixed_point(factor: float) -> tuple[int, int]:
    """Split `factor` into a Q31 multiplier and a power-of-two exponent."""
    fraction, exponent = math.frexp(factor)
    multiplier = math.floor(fraction * 2**31 + 0.5)
    return (multiplier, exponent) if multiplier < 2**31 else (multiplier // 2, exponent + 1)


def fixed_shifts(factor: SupportsFloat) -> tuple[int, int, int]:
    """Split `factor` into a Q31 multiplier, a left shift before it and a right shift after.

    The factor is clamped to bounds past which every 8-bit result is saturated or 0 anyway.
    """
    multiplier, exponent = fixed_point(min(max(float(factor), 2.0**-24), 2.0**10))
    return multiplier, max(exponent, 0), max(-exponent, 0)


def shift_rounding(values: NDArray[np.int64], bits: int) -> NDArray[np.int64]:
    """Divide by a power of two. Halves go away from zero."""
    return np.asarray(np.sign(values) * ((abs(values) + (1 << bits >> 1)) >> bits))


def multiply_fixed(values: NDArray[np.int64], factor: float) -> NDArray[np.int64]:
    """Scale 16-bit integers as gemmlowp does, which rounds twice."""
    multiplier, left, right = fixed_shifts(factor)
    return shift_rounding(((values << left) * multiplier + (1 << 30)) >> 31, right)
