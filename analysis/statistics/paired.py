"""Judges a slowdown from pairs of times that were taken in turns, so that drift cancels out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

ERROR_RATE = 0.002
"""Of each look at the interval. Looks come as the pairs grow by half, so there are about ten."""
MIN_PAIRS = 16


@dataclass(frozen=True, slots=True)
class Slowdown:
    """The median of B's time over A's, less 1, and its interval."""

    median: float
    low: float
    high: float
    pairs: int

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Slowdown":
        """Use the sign test's interval, which assumes nothing of the noise. Give `MIN_PAIRS`."""
        ordered, count = np.sort(ratios) - 1, len(ratios)
        outside = int((bdtr(np.arange(count), count, 0.5) <= ERROR_RATE / 2).sum()) - 1
        low, high = ordered[[outside, -1 - outside]].tolist()
        return cls(float(np.median(ordered)), low, high, count)
