"""Finds the change point at which a series rose: as a step, as a ramp, or for a while.

The series is cut into windows, and every such shape is fitted to the windows' levels. Noise on a
shared machine comes in bursts, so tests that assume independent samples cannot be trusted.
The best shape is accepted only if the windows after it lie clearly above those before.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np

from ...pipe.model import Column
from ..history.samples import Floats

WINDOWS = 48
_COARSE_WINDOWS = (16, 8)
"""Window counts to try next, for a rise that the noise in small windows hides."""
_MIN_WINDOWS = 3
"""The fewest windows on each side of a change point."""
_MIN_SAMPLES = 2
"""The fewest samples in a window."""
MIN_SERIES = 2 * _MIN_WINDOWS * _MIN_SAMPLES
"""The shortest series in which a change point can be found."""
_STEP_PREFERENCE = 0.8
"""A ramp or a transient wins only if it leaves less than this share of a plain step's error."""
_SHORT_SIDE = 0.2
"""A side with less than this share of the windows may be noise, so its threshold is higher."""
_MAX_THRESHOLD_FACTOR = 2.5
_MIN_TRANSIENT = 40
"""The fewest samples in a rise that has ended. Shorter ones show among the slowest timelines."""


@dataclass(frozen=True, slots=True)
class ChangePoint:
    """Where a series rose, as indices into it."""

    before: slice
    """The baseline."""
    onset: int
    after: slice
    """Where the rise is at its full height."""
    gradual: bool
    ended: int | None
    """Where the series fell back, if it did."""
    threshold_factor: float
    """What to multiply the usual threshold by. It is above 1 for a short or transient rise."""


def window_edges(samples: int, windows: int = WINDOWS) -> Column:
    """The bounds of at most `windows` windows of about equal size."""
    count = max(min(windows, samples // _MIN_SAMPLES), 1)
    return np.linspace(0, samples, count + 1).astype(np.int64)


def medians(values: Floats, edges: Column) -> Floats:
    """The median of each window, along the first axis."""
    parts = (np.sort(values[first:stop], axis=0) for first, stop in pairwise(edges.tolist()))
    return np.array([(part[(len(part) - 1) // 2] + part[len(part) // 2]) / 2 for part in parts])


def lower_terciles(values: Floats, edges: Column) -> Floats:
    """Return the 1/3 quantile of each window, which holds even if half of its samples stalled."""
    parts = np.split(values, edges[1:-1])
    return np.array([np.sort(part, axis=0)[(len(part) - 1) // 3] for part in parts])


def sums(values: Floats | Column, edges: Column) -> Floats:
    """Return the sum of each window."""
    return np.add.reduceat(values, edges[:-1], dtype=np.float64)


def ratios(part: Floats | Column, whole: Floats | Column, edges: Column) -> Floats:
    """The quotient of two sums in each window; 0 where there is nothing to divide by."""
    quotients: Floats = sums(part, edges) / sums(whole, edges).clip(1)
    return quotients


def log_means(values: Floats, edges: Column) -> Floats:
    """Return the logarithm of each window's mean."""
    return np.log(ratios(values, np.ones(len(values)), edges))


def find_rise(
    samples: int, levels: Callable[[Column], Floats], threshold: float, overlap: float = 0.1
) -> ChangePoint | None:
    """Return the change point at which a series rose by at least `threshold`, if there is one.

    `samples` is the length of the series, and `levels` maps window edges to their levels.
    `overlap` is the share of each side's windows that may lie at the other side's level.
    """
    if samples < MIN_SERIES:
        return None
    for windows in (WINDOWS, *_COARSE_WINDOWS):
        edges = window_edges(samples, windows)
        if change := _find_in_windows(levels(edges), edges, threshold, overlap):
            return change
    return None


def refine_onset(change: ChangePoint, values: Floats) -> int:
    """Return the sample at which a step began. `change.onset` is only accurate to a window."""
    if change.gradual:
        return change.onset
    old, new = values[change.before], values[change.after]
    low, high = np.median(old), np.median(new)
    if high - low > (new.mean() - old.mean()) / 2:
        votes = values.clip(low, high) - (low + high) / 2
    else:  # the rise lies in rare large values
        votes = values - (old.mean() + new.mean()) / 2
    reach = 2 * len(values) // (len(window_edges(len(values))) - 1)
    first = max(change.onset - reach, 0)
    votes = votes[first : min(change.onset + reach, change.after.stop)]
    return first + int(np.argmin(np.cumsum(votes) - votes))


def _find_in_windows(
    levels: Floats, edges: Column, threshold: float, overlap: float
) -> ChangePoint | None:
    """Fit the best shape to the windows' levels, and return it if the rise is large and clear."""
    # Caches and clocks settle: windows above the early level, at the very start, are warm-up.
    settled = int(np.argmax(levels <= np.median(levels[: len(levels) // 2]) + threshold / 2))
    levels, edges = levels[settled:], edges[settled:]
    count = len(levels)
    if count < 2 * _MIN_WINDOWS or np.ptp(levels) < threshold:
        return None
    start, full, end = _best_shape(levels)
    gradual = full > start
    if gradual:
        start_stop = max(start, _MIN_WINDOWS)
        full = max(min(full - (full - start) // 4, end - _MIN_WINDOWS), start_stop)
    else:
        start_stop = start
    before, after = levels[:start_stop], levels[full:end]

    shorter = min(len(before), len(after)) if not gradual else (end - start) // 2
    threshold_factor = min(max(_SHORT_SIDE * count / max(shorter, 1), 1), _MAX_THRESHOLD_FACTOR)
    threshold_factor = _MAX_THRESHOLD_FACTOR if end < count else threshold_factor
    rise = np.median(after) - np.median(before)
    gap = np.quantile(after, overlap) - np.quantile(before, 1 - overlap)
    if rise < threshold * threshold_factor or gap < rise / 3:
        return None
    at = edges.tolist()
    if end < count and at[end] - at[start] < _MIN_TRANSIENT:
        return None
    return ChangePoint(
        before=slice(at[0], at[start_stop]),
        onset=at[start],
        after=slice(at[full], at[end]),
        gradual=gradual,
        ended=at[end] if end < count else None,
        threshold_factor=threshold_factor,
    )


def _best_shape(levels: Floats) -> tuple[int, int, int]:
    """Return the windows in which the best-fitting rise starts, is complete, and ends."""
    padded = np.concatenate([levels[1:2], levels, levels[-2:-1]])
    smooth = np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)  # drops lone spikes
    smooth -= smooth.mean()
    shapes, templates = _templates(len(levels))
    errors = smooth @ smooth - np.maximum(templates @ smooth, 0) ** 2
    is_step = (shapes[:, 0] == shapes[:, 1]) & (shapes[:, 2] == len(levels))
    start, full, end = shapes[
        np.argmin(np.where(is_step, errors * _STEP_PREFERENCE, errors))
    ].tolist()
    # A step with a burst of noise beside it can pass for a ramp, but most of it comes at once.
    step = int(shapes[np.argmin(np.where(is_step, errors, np.inf)), 0])
    jump = smooth[step + 1] - smooth[step - 2]
    rise = np.median(smooth[full - 1 :]) - np.median(smooth[: start + 1])
    if full > start and jump > 0.6 * rise:
        return step, step, end
    return start, full, end


@lru_cache(maxsize=4)
def _templates(count: int) -> tuple[Column, Floats]:
    """Every shape over `count` windows, and its curve with mean 0 and length 1."""
    last = count - _MIN_WINDOWS
    steps = [
        (start, start, end)
        for start in range(_MIN_WINDOWS, last + 1)
        for end in (*range(start + _MIN_WINDOWS, last + 1), count)
    ]
    ramps = [
        (start, full, count)
        for start in range(last)
        for full in range(start + _MIN_WINDOWS + 1, count + 1)
    ]
    shapes = np.array(steps + ramps)
    start, full, end = shapes.T[:, :, None]
    middles = np.arange(count) + 0.5
    curves = np.clip((middles - start) / np.maximum(full - start, 0.5), 0, 1) * (middles < end)
    curves -= curves.mean(axis=1, keepdims=True)
    return shapes, curves / np.linalg.norm(curves, axis=1, keepdims=True)
