"""Finds the change point at which a series rose: as a step, as a ramp, or for a while.

The series is cut into windows, and every such shape is fitted to the windows' levels by least
squares. A change point is only a candidate: the causes test the two sides of it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ...pipe.model import Column
from ..history.samples import Floats

WINDOWS = 48
_COARSE_WINDOWS = (16, 8)
"""Window counts to try next, for a rise that the noise in small windows hides."""
_RECENT = 6
"""The last of so many parts of a series is also searched by itself."""
_MIN_WINDOWS = 3
"""The fewest windows on each side of a change point."""
_JUMP_WINDOWS = 5
_MIN_SAMPLES = 2
"""The fewest samples in a window."""
_MIN_SIDE = _MIN_WINDOWS * _MIN_SAMPLES
MIN_SERIES = 2 * _MIN_SIDE
"""The shortest series in which a change point can be found."""
_STEP_PREFERENCE = 0.8
"""A ramp or a transient wins only if it leaves less than this share of a plain step's error."""
_SHORT_SIDE = 0.2
"""A side with less than this share of the windows may be noise, so its threshold is higher."""
_MAX_CAUTION = 2.5
_MIN_TRANSIENT = 40
"""The fewest samples in a rise that has ended. Shorter ones show among the slowest timelines."""
MIN_EVENTS = 3
"""The fewest stalls that are a change. One or two are outliers."""
_CHANCE = 0.05

_Shape = tuple[int, int, int]
"""The windows in which a rise starts, is complete, and ends."""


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
    caution: float
    """What to multiply the usual threshold by. It is above 1 for a short or transient rise."""
    window: int
    """How many samples `onset` may be off by."""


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
    return np.array([np.sort(part, axis=0)[(len(part) - 1) // 3].copy() for part in parts])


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


def find_rises(
    samples: int, levels: Callable[[Column], Floats], threshold: float, trend: Floats | None = None
) -> list[ChangePoint]:
    """Return where a series rose by at least `threshold`: by the best shape, and as a plain step.

    `samples` is the length of the series, and `levels` maps window edges to their levels. `trend`
    has [samples, terms] that the series may follow without that being a change, such as its sizes.
    """
    points: list[ChangePoint] = []
    for windows in (WINDOWS, *_COARSE_WINDOWS) if samples >= MIN_SERIES else ():
        edges = window_edges(samples, windows)
        found = levels(edges)
        if trend is not None:
            points += _largest_jump(found, edges, threshold) if windows == WINDOWS else ()
            found = _detrended(found, medians(trend, edges))
        points += _find_in_windows(found, edges, threshold)
        if any(point.ended is None for point in points):
            return points
    if trend is None and samples >= _RECENT * MIN_SERIES:
        # A change of a moment ago fills too few of those windows.
        edges = np.append(0, samples - window_edges(samples // _RECENT)[::-1])
        recent = _find_in_windows(levels(edges)[1:], edges[1:], threshold * _MAX_CAUTION)
        points += [replace(point, caution=_MAX_CAUTION) for point in recent if point.ended is None]
    return points


def first_event(events: NDArray[np.bool_], weights: Column) -> list[ChangePoint]:
    """Return the first of some rare events, if they would hardly all have come so late by chance.

    Most windows lack such an event, so `find_rises` misses them. `weights` are the samples' counts.
    """
    onset, count = int(events.argmax()), int(events.sum())
    late = weights[onset:].sum() / max(weights.sum(), 1)
    if count < MIN_EVENTS or late ** (count - 1) > _CHANCE:
        return []
    if not _MIN_SIDE <= onset <= len(events) - _MIN_SIDE:
        return []
    return [ChangePoint(slice(0, onset), onset, slice(onset, len(events)), False, None, 1, 0)]


def refined(change: ChangePoint, values: Floats) -> ChangePoint:
    """Return a step with its onset at the very sample, where `find_rises` gives only the window."""
    if change.gradual:
        return change
    old, new = values[change.before], values[change.after]
    near = max(8 * change.window, 2 * _MIN_SIDE)
    low, high = np.median(old[-near:]), np.median(new[:near])
    if high - low > (new.mean() - old.mean()) / 2:
        votes = values.clip(low, high) - (low + high) / 2
    else:  # the rise lies in rare large values
        votes = values - (old.mean() + new.mean()) / 2
    reach = 2 * change.window
    first = max(change.onset - reach, change.before.start + _MIN_SIDE)
    votes = votes[first : min(change.onset + reach, change.after.stop - _MIN_SIDE) + 1]
    onset = first + int(np.argmin(np.cumsum(votes) - votes))
    sides = slice(change.before.start, onset), slice(onset, change.after.stop)
    return replace(change, before=sides[0], onset=onset, after=sides[1])


def _largest_jump(levels: Floats, edges: Column, threshold: float) -> Iterator[ChangePoint]:
    """Yield the largest rise from a few windows to the next few. No smooth trend can hide it."""
    if len(levels) < 2 * _JUMP_WINDOWS + 2:
        return
    runs = np.sort(np.lib.stride_tricks.sliding_window_view(levels, _JUMP_WINDOWS), axis=1)
    old, new = runs[:-_JUMP_WINDOWS], runs[_JUMP_WINDOWS:]
    jumps = (new - old)[:, 1:-1].mean(axis=1)
    best, at = int(jumps.argmax()), edges.tolist()
    if jumps[best] >= threshold and new[best, 1] > old[best, -2]:
        onset = at[best + _JUMP_WINDOWS]
        yield ChangePoint(slice(0, onset), onset, slice(onset, at[-1]), False, None, 1, at[1])


def _detrended(levels: Floats, terms: Floats) -> Floats:
    """Remove the trend's part of the levels, fitted together with the step that suits them best."""
    count, fits = len(levels), []
    for start in range(_MIN_WINDOWS, count - _MIN_WINDOWS + 1):
        design = np.column_stack([np.ones(count), np.arange(count) >= start, terms])
        weights = np.linalg.lstsq(design, levels)[0]
        if weights[1] > 0:
            fits.append((np.abs(levels - design @ weights).sum(), start, terms @ weights[2:]))
    return np.asarray(levels - min(fits)[2] if fits else np.zeros(count))


def _find_in_windows(levels: Floats, edges: Column, threshold: float) -> Iterator[ChangePoint]:
    """Fit shapes to the windows' levels, and yield those whose rise is large and clear."""
    # Caches and clocks settle: windows above the early level, at the very start, are warm-up.
    settled = int(np.argmax(levels <= np.median(levels[: len(levels) // 2]) + threshold / 2))
    early, levels, edges = levels[:settled], levels[settled:], edges[settled:]
    if len(levels) >= 2 * _MIN_WINDOWS and np.ptp(levels) >= threshold:
        for shape in dict.fromkeys(_best_shapes(levels)):
            if point := _if_clear(shape, levels, edges, threshold, early):
                yield point


def _if_clear(
    shape: _Shape, levels: Floats, edges: Column, threshold: float, early: Floats
) -> ChangePoint | None:
    (start, full, end), count = shape, len(levels)
    gradual = full > start
    if gradual:
        start_stop = max(start, _MIN_WINDOWS)
        full = max(min(full - (full - start) // 4, end - _MIN_WINDOWS), start_stop)
    else:
        start_stop = start
    before, after = levels[:start_stop], levels[full:end]

    shorter = min(len(before), len(after)) if not gradual else (end - start) // 2
    caution = min(max(_SHORT_SIDE * count / max(shorter, 1), 1), _MAX_CAUTION)
    rise = np.median(after) - np.median(before)
    returned = len(early) > count / 16 and abs(np.median(early) - np.median(after)) < rise / 2
    if end < count or returned:  # a series that goes back and forth may do so by itself
        caution = _MAX_CAUTION
    if rise < threshold * caution or np.quantile(after, 0.25) <= np.quantile(before, 0.75):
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
        caution=caution,
        window=at[1] - at[0],
    )


def _best_shapes(levels: Floats) -> list[_Shape]:
    """Return the shape that fits best, and then the best lasting step."""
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
        start = full = step
    return [(start, full, end), (step, step, len(levels))]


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
