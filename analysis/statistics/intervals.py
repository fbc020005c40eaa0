"""Confidence intervals and significance tests for the difference between two sets of times."""

from typing import Any

import numpy as np
from scipy.special import bdtrc, stdtr, stdtrit

from ..history.samples import Floats
from .change_points import MIN_EVENTS, medians, window_edges

_BLOCKS = 10
_SIGNIFICANCE = 0.02
_FAR_ABOVE = 5
FLOOR_QUANTILE = 0.1
"""The quantile that represents the fastest runs. Noise only adds time, so they have the least."""


def median_difference(before_ns: Floats | None, after_ns: Floats | None) -> dict[str, Any]:
    """Return both medians, their difference and its 95% confidence interval, as JSON.

    Consecutive inferences are correlated, so the error is taken from the medians of long blocks.
    """
    old_ns, new_ns = (
        None if t is None else round(float(np.median(t))) for t in (before_ns, after_ns)
    )
    delta_ns = (new_ns or 0) - (old_ns or 0)
    blocks = [
        medians(t, window_edges(len(t), _BLOCKS)) for t in (before_ns, after_ns) if t is not None
    ]
    interval_ns = None
    if (fewest := min(map(len, blocks))) > 1:
        error_ns = stdtrit(fewest - 1, 0.975) * np.sqrt(sum(b.var(ddof=1) / len(b) for b in blocks))
        interval_ns = [round(delta_ns - error_ns), round(delta_ns + error_ns)]
    return {
        "before_ns": old_ns,
        "after_ns": new_ns,
        "delta_ns": delta_ns,
        "interval_ns": interval_ns,
    }


def beyond_noise(before_ns: Floats, after_ns: Floats) -> bool:
    """Whether a rise is significant, or even the fastest runs are slower than the old median."""
    low_ns, _ = median_difference(before_ns, after_ns)["interval_ns"] or (0, 0)
    return bool(low_ns > 0 or np.quantile(after_ns, FLOOR_QUANTILE) > np.median(before_ns))


def p_of_rise(before: Floats, after: Floats) -> float:
    """Return the p-value of Welch's test that the mean rose. Give it the means of long blocks."""
    if (fewest := min(len(before), len(after))) < 2:
        return 1.0
    error = np.sqrt(sum(side.var(ddof=1) / len(side) for side in (before, after)))
    return float(stdtr(fewest - 1, (before.mean() - after.mean()) / max(error, 1e-9)))


def has_risen(before: Floats, after: Floats) -> bool:
    """Whether the means of long blocks rose significantly.

    Rare stalls inflate the variance and defeat Welch's test. So a rise also counts if that test
    finds it in the ranks, or if several blocks are far above all earlier ones.
    """
    ranks = np.sort(both := np.concatenate([before, after])).searchsorted(both).astype(float)
    by_ranks = p_of_rise(ranks[: len(before)], ranks[len(before) :])
    far_above = (after > _FAR_ABOVE * before.max()).sum() >= MIN_EVENTS
    return bool(
        far_above or p_of_rise(before, after) < _SIGNIFICANCE or by_ranks < _SIGNIFICANCE / 4
    )


def p_of_more_events(before: np.ndarray, after: np.ndarray) -> float:
    """Return the p-value of the conditional binomial test that a mask is true more often."""
    events = int(before.sum()), int(after.sum())
    if not events[1]:
        return 1.0
    return float(bdtrc(events[1] - 1, sum(events), len(after) / (len(before) + len(after))))
