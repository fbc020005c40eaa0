"""Tests whether a layer itself became slower, or only slowed down with the machine.

The other layers of the same inference are the control group. They ran on the same core at nearly
the same time, so whatever slowed the machine slowed them too, though not all by the same factor:
a neighbour that fills the cache may double two layers and spare the rest. So each layer gets a
synthetic control, the mix of the others that best follows its ups and downs.

A residual is the natural logarithm of a time over the time that the cost model expects.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from ..history.samples import Floats
from .change_points import lower_terciles, medians, window_edges

MIN_RISE = 0.16
"""The smallest rise that is reported, as a logarithm (17%)."""
DRIFT = 0.09
"""The rise that the null hypothesis allows, since layers drift as their memory moves."""
FALSE_DISCOVERY_RATE = 0.05
MIN_SAMPLES = 4
NOTABLE_SHARE = 0.009
"""A row with less of the time needs twice the rise: such rows are many, and caches sway them."""
SLICE_NS = 3e6
"""About the time for which the scheduler gives a core to another process."""

_WINDOWS, _FINE_WINDOWS = 12, 64
_MIN_CONTROLS, _MAX_PREDICTORS = 7, 24
_MAX_TESTED = 128
_ONSETS = 4
"""An onset is chosen to suit the data, which counts as so many independent tests of a row."""
_MACHINE_PRIOR, _LAYER_PRIOR = 0.4, 0.25
"""The prior standard deviations of a row's response to the machine, and to any one other row."""
_MAX_SWING = 5
"""A control's shift counts up to this many standard deviations. More is its own regression."""
_MIN_SPREADS, _MIN_WANDERS = 2.5, 4
"""A rise must be this many times the spread among the controls, and that of the row's levels."""
_MIN_STALL_NS = 100_000
_FASTEST = 0.15


@dataclass(frozen=True, slots=True)
class LayerShifts:
    """How each row's residual changed between two sets of samples."""

    excess: Floats
    """Each row's change, with the machine's own change taken out."""
    machine: float
    """The change of the median control layer."""
    detectable: Floats
    """The smallest `excess` that would be called a regression."""
    regressed: NDArray[np.bool_]


def relative_to_machine(residuals: Floats, usual_ns: Floats) -> Floats:
    """Return [samples, rows] of residuals, less each row's response to the machine.

    That is fitted to the steps between windows, of which a lasting change distorts only one.
    """
    machine, edges = _machine_factors(residuals, usual_ns), window_edges(len(residuals))
    relative = residuals - machine[:, None]
    x, y = (np.diff(lower_terciles(series, edges), axis=0) for series in (machine, relative))
    y = y.clip(-2 * np.abs(x[:, None]), 2 * np.abs(x[:, None]))
    sensitivity = np.einsum("i,ij->j", x, y) / (x @ x + MIN_RISE**2)
    relative -= machine[:, None] * sensitivity
    return np.asarray(relative)


def without_stalls(times_ns: Floats, expected_ns: Floats, stalled_ns: Floats) -> Floats:
    """Return [samples, rows] of times, less the time for which each sample was stopped.

    A stall is long and falls in few rows, so it is taken from those that overran the most.
    """
    (hit,) = np.nonzero(stalled_ns > _MIN_STALL_NS)
    if len(hit) > len(times_ns) / 4:
        expected_ns = _with_lasting_rises(times_ns, expected_ns, stalled_ns)
    overruns = times_ns[hit] - expected_ns[hit]
    largest = -np.sort(-overruns, axis=1)
    levels = (largest.cumsum(axis=1) - stalled_ns[hit, None]) / np.arange(1, largest.shape[1] + 1)
    level = levels.max(axis=1, keepdims=True, initial=_MIN_STALL_NS)
    own_ns = times_ns.copy()
    own_ns[hit] -= (overruns - level).clip(0)
    return own_ns


def _with_lasting_rises(times_ns: Floats, expected_ns: Floats, stalled_ns: Floats) -> Floats:
    """Return the expected times, plus what even a row's fastest runs add, which is then no stall.

    That holds for rows that used to escape stalls. A rise that is as long as a stall counts only
    as far as the stalls leave time to account for.
    """
    factors = np.quantile(times_ns / expected_ns, _FASTEST, axis=0)
    fits = np.minimum(factors, 2) * expected_ns.mean(axis=0) < SLICE_NS
    rises_ns = expected_ns * (factors - 1).clip(0) * fits
    left_ns = np.median((times_ns - expected_ns).sum(axis=1) - stalled_ns)
    share = np.clip(left_ns / max(np.median(rises_ns.sum(axis=1)), 1), 0, 1)
    return np.asarray(expected_ns + np.where(rises_ns < SLICE_NS / 4, 1, share) * rises_ns)


def find_regressions(
    before: Floats, after: Floats, usual_ns: Floats, margin: Floats
) -> LayerShifts:
    """Test each row's residuals for a rise. `margin` is what else may have added to each.

    The rises are tested with Student's t, at a false discovery rate over all rows.
    """
    machine, levels = zip(*(_levels(side, usual_ns) for side in (before, after)), strict=True)
    shift = float(np.median(machine[1]) - np.median(machine[0]))
    raw = np.median(levels[1], axis=0) - np.median(levels[0], axis=0)
    controls = _control_layers(usual_ns)
    doubts = np.broadcast_to(margin - margin.min(), raw.shape)[controls]
    # The rows' responses are learnt within each side, and say little of a larger slowdown.
    margin = margin + _MACHINE_PRIOR * max(shift - max(map(np.ptp, machine)), 0)

    excess, error, wander = raw.copy(), np.full(len(raw), np.inf), np.zeros(len(raw))
    predictors = [np.column_stack([m, x]) for m, x in zip(machine, levels, strict=True)]
    notable = usual_ns >= NOTABLE_SHARE * usual_ns.sum()
    margin = margin + MIN_RISE * ~notable
    priority = usual_ns * np.maximum(notable * MIN_RISE, raw * (raw > MIN_RISE))
    for row in np.argsort(-priority)[: min(np.count_nonzero(priority), _MAX_TESTED)].tolist():
        excess[row], error[row], wander[row] = _against_synthetic_control(
            predictors, row + 1, [0, *np.argsort(-usual_ns)[:_MAX_TESTED] + 1]
        )
    error = np.maximum(error, np.hypot(*(_sampling_error(x, usual_ns) for x in (before, after))))
    # The more the machine slowed, the less the rows' own noise says of how they respond to it.
    own, plain = (_spread(np.abs(shifts[controls]) - doubts) for shifts in (excess, raw))
    spread = max(own, plain * min(2 * abs(shift), 1))
    least = np.maximum(MIN_RISE, np.maximum(_MIN_SPREADS * spread, _MIN_WANDERS * wander)) + margin

    freedom = max(sum(len(window_edges(len(side), _WINDOWS)) - 2 for side in (before, after)), 1)
    p_values = stdtr(freedom, (DRIFT + margin - excess) / error)
    tests = _ONSETS * max(int(np.isfinite(error).sum()), 1)
    regressed = (
        (excess > least) & (raw + abs(shift) > DRIFT + margin) & _discoveries(p_values, tests)
    )
    critical = -stdtrit(freedom, FALSE_DISCOVERY_RATE / tests)
    detectable = np.maximum(least, DRIFT + margin + critical * error)
    return LayerShifts(excess, shift, detectable, regressed)


def _against_synthetic_control(
    sides: list[Floats], column: int, candidates: list[int]
) -> tuple[float, float, float]:
    """Return a column's shift that the others do not predict, its standard error, and its wander.

    Their weights come from ridge regression on the variation within each side, so that the shift
    itself has no say in them. Column 0 is the machine factor.
    """
    others = [other for other in candidates if other != column]
    sides = [side[:, [column, *others]] for side in sides]
    centres = [np.median(side, axis=0) for side in sides]
    within = np.vstack([side - centre for side, centre in zip(sides, centres, strict=True)])
    limits = 1e-3 + 3 * np.sqrt(_variance(within))
    within = within.clip(-limits, limits)
    likeness = np.abs(np.einsum("i,ij->j", within[:, 0], within)) / np.linalg.norm(
        within, axis=0
    ).clip(1e-9)
    likeness[:2] = np.inf
    used = np.argsort(-likeness, kind="stable")[1 : 2 + min(len(within) // 8, _MAX_PREDICTORS)]
    x, y = within[:, used], within[:, 0]

    noise = y.var() + 1e-6
    priors = np.diag([_MACHINE_PRIOR**-2, *[_LAYER_PRIOR**-2] * (len(used) - 1)])
    for _ in range(2):  # the second round knows how much of the noise the controls explain
        covariance = np.linalg.inv(x.T @ x / noise + priors)
        weights = covariance @ x.T @ y / noise
        noise = (y - x @ weights).var() + 1e-6

    moved = (centres[1] - centres[0])[used]
    swings = np.append(np.inf, _MAX_SWING * x[:, 1:].std(axis=0))
    own_moves = moved - (counted := moved.clip(-swings, swings))
    left = [side[:, 0] - side[:, used] @ weights for side in sides]
    coarse = [medians(side, window_edges(2 * len(side), _WINDOWS) // 2) for side in left]
    excess = np.median(coarse[1]) - np.median(coarse[0]) + own_moves @ weights
    variances = [_variance(side) for side in coarse]
    scatter = sum(1.5 * v / len(side) for v, side in zip(variances, coarse, strict=True))
    error = np.sqrt(scatter + counted @ covariance @ counted + 1e-9)
    # Neighbouring levels differ by chance alone. The error covers that, so the wander need not.
    chance = [
        0.75 * float(_variance(np.diff(side))) * len(few) / len(side) if len(side) > 2 else 0
        for side, few in zip(left, coarse, strict=True)
    ]
    wander = np.sqrt(max(np.mean(variances) - np.mean(chance), np.mean(variances) / 4))
    return float(excess), float(error), float(wander)


def _machine_factors(residuals: Floats, usual_ns: Floats) -> Floats:
    """Return how much slower the machine ran in each sample: the control layers' lower median."""
    controls = _control_layers(usual_ns)
    middle = (len(controls) - 1) // 2
    return np.partition(residuals[:, controls], middle, axis=1)[:, middle]


def _control_layers(usual_ns: Floats) -> NDArray[np.intp]:
    """Return the indices of the more expensive half of the rows, and of at least seven.

    Very short layers are left out because they hardly respond to the state of the machine.
    """
    return np.argsort(-usual_ns)[: max(len(usual_ns) // 2, _MIN_CONTROLS)]


def _levels(residuals: Floats, usual_ns: Floats) -> tuple[Floats, Floats]:
    """Return each window's machine factor, and its rows' residuals relative to the machine."""
    machine, edges = (
        _machine_factors(residuals, usual_ns),
        window_edges(len(residuals), _FINE_WINDOWS),
    )
    return lower_terciles(machine, edges), lower_terciles(residuals - machine[:, None], edges)


def _sampling_error(residuals: Floats, usual_ns: Floats) -> Floats:
    """Return the error of each row's median. With few samples, its windows can agree by chance."""
    relative = residuals - _machine_factors(residuals, usual_ns)[:, None]
    low, high = np.quantile(relative, [0.15, 0.7], axis=0)
    return np.asarray((high - low) / np.sqrt(len(residuals)))


def _spread(sizes: Floats) -> float:
    """Return the upper quartile of the shifts' sizes, which a few regressions do not move."""
    return max(float(np.sort(sizes)[(len(sizes) - 1) * 3 // 4]), 0)


def _variance(levels: Floats) -> Floats:
    """Estimate each column's variance from its mean absolute deviation, which resists bursts."""
    return np.asarray(np.pi / 2 * np.abs(levels - np.median(levels, axis=0)).mean(axis=0) ** 2)


def _discoveries(p_values: Floats, tests: int) -> NDArray[np.bool_]:
    """Return a mask of the p-values that the Benjamini-Hochberg procedure accepts."""
    ordered = np.sort(p_values)
    limits = FALSE_DISCOVERY_RATE * np.arange(1, len(ordered) + 1) / tests
    return np.asarray(p_values <= ordered[ordered <= limits].max(initial=-1))
