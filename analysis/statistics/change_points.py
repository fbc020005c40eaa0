"""Finds when a series rose: as a step, as a ramp, or for a while.

The series is cut into windows, and every such shape is fitted to the windows' levels. Noise on a
shared machine comes in spells, so no test that takes samples to be independent can be trusted.
The best shape is believed only if the windows after it lie clear of those before.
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
"""Further looks, for a rise that the noise in small windows hides."""
_MIN_WINDOWS = 3
"""On each side of a change."""
_MIN_SAMPLES = 2
"""In a window."""
MIN_SERIES = 2 * _MIN_WINDOWS * _MIN_SAMPLES
_RAMP_GAIN = 0.8
"""A ramp or a spell must leave no more than this share of the error that a plain step leaves."""
_BRIEF = 0.2
"""A side with less than this share of the windows may be a mere spell of noise."""
_BRIEF_PENALTY = 2.5
_MIN_SPELL = 40
"""Samples in a rise that is over. Shorter ones are left to the slowest timelines."""


@dataclass(frozen=True, slots=True)
class Change:
    """Places in a series."""

    before: slice
    onset: int
    after: slice
    """Where the rise is at its full height."""
    gradual: bool
    ended: int | None
    caution: float
    """How many times the usual least effect to ask of it."""


def window_edges(samples: int, windows: int = WINDOWS) -> Column:
    """The bounds of at most `windows` windows of about equal size."""
    count = max(min(windows, samples // _MIN_SAMPLES), 1)
    return np.linspace(0, samples, count + 1).astype(np.int64)


def medians(values: Floats, edges: Column) -> Floats:
    """The median of each window, along the first axis."""
    parts = (np.sort(values[first:stop], axis=0) for first, stop in pairwise(edges.tolist()))
    return np.array([(part[(len(part) - 1) // 2] + part[len(part) // 2]) / 2 for part in parts])


def lows(values: Floats, edges: Column) -> Floats:
    """A third of the way up each window: a level that holds even if half of it was stalled."""
    parts = np.split(values, edges[1:-1])
    return np.array([np.sort(part, axis=0)[(len(part) - 1) // 3] for part in parts])


def sums(values: Floats | Column, edges: Column) -> Floats:
    return np.add.reduceat(values, edges[:-1], dtype=np.float64)


def ratios(part: Floats | Column, whole: Floats | Column, edges: Column) -> Floats:
    """The quotient of two sums in each window; 0 where there is nothing to divide by."""
    quotients: Floats = sums(part, edges) / sums(whole, edges).clip(1)
    return quotients


def log_means(values: Floats, edges: Column) -> Floats:
    return np.log(ratios(values, np.ones(len(values)), edges))


def find_rise(
    samples: int, levels: Callable[[Column], Floats], least: float, overlap: float = 0.1
) -> Change | None:
    """The rise of at least `least` in a series whose windows' `levels` follow from their edges.

    A share of each side's windows, `overlap`, may be as the other side's are.
    """
    if samples < MIN_SERIES:
        return None
    for windows in (WINDOWS, *_COARSE_WINDOWS):
        edges = window_edges(samples, windows)
        if change := _find(levels(edges), edges, least, overlap):
            return change
    return None


def sharpen(change: Change, values: Floats) -> int:
    """The onset of a step to the very sample, where single samples tell the two sides apart."""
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


def _find(levels: Floats, edges: Column, least: float, overlap: float) -> Change | None:
    # Caches and clocks settle: windows above the early level, at the very start, are warm-up.
    settled = int(np.argmax(levels <= np.median(levels[: len(levels) // 2]) + least / 2))
    levels, edges = levels[settled:], edges[settled:]
    count = len(levels)
    if count < 2 * _MIN_WINDOWS or np.ptp(levels) < least:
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
    caution = min(max(_BRIEF * count / max(shorter, 1), 1), _BRIEF_PENALTY)
    caution = _BRIEF_PENALTY if end < count else caution
    rise = np.median(after) - np.median(before)
    gap = np.quantile(after, overlap) - np.quantile(before, 1 - overlap)
    if rise < least * caution or gap < rise / 3:
        return None
    at = edges.tolist()
    if end < count and at[end] - at[start] < _MIN_SPELL:
        return None
    return Change(
        before=slice(at[0], at[start_stop]),
        onset=at[start],
        after=slice(at[full], at[end]),
        gradual=gradual,
        ended=at[end] if end < count else None,
        caution=caution,
    )


def _best_shape(levels: Floats) -> tuple[int, int, int]:
    """The windows in which the rise starts, is complete, and is over."""
    padded = np.concatenate([levels[1:2], levels, levels[-2:-1]])
    smooth = np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)  # drops lone spikes
    smooth -= smooth.mean()
    shapes, templates = _templates(len(levels))
    errors = smooth @ smooth - np.maximum(templates @ smooth, 0) ** 2
    is_step = (shapes[:, 0] == shapes[:, 1]) & (shapes[:, 2] == len(levels))
    start, full, end = shapes[np.argmin(np.where(is_step, errors * _RAMP_GAIN, errors))].tolist()
    # A step with a spell of noise beside it can pass for a ramp, but most of it comes at once.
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
