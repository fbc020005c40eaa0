"""Learns expected times from sizes, by robust regression.

The logarithm of a time is a sum of piecewise linear functions of the logarithms of the sizes, so
it can follow a linear cost, a quadratic one, and the bend where a tensor outgrows a cache. The fit
is an M-quantile below the median, because noise only ever adds time.
"""

from dataclasses import dataclass

import numpy as np

from ..history.samples import Floats

_MAX_KNOTS, _TRENDING_KNOTS = 10, 3
_SAMPLES_PER_KNOT = 8
_MAX_SIZES = 4
_MAX_FITTED = 1024
_QUANTILE = 0.35
_CLIPS = (1.0, 0.5, 0.5, 0.25, 0.25, 0.12, 0.12, 0.12, 0.06, 0.06, 0.06, 0.06)
"""The residual at which each iteration of Huber's method stops pulling, as a logarithm."""
_RIDGE = 1e-3
_MIN_RISES, _MAX_RESTARTS = 6, 3


@dataclass(frozen=True, slots=True)
class CostModel:
    """The expected times of some rows. Beyond the sizes that it has seen, it stays level."""

    knots: dict[int, Floats]
    """For each column of the sizes that it uses, where its line may bend."""
    coefficients: Floats
    """[terms, rows]"""

    @classmethod
    def fit(cls, log_sizes: Floats, log_ns: Floats) -> "CostModel":
        """Fit [samples, rows] of times to [samples, sizes]: logarithms, in the order of time."""
        chosen = _spread_over(log_sizes)
        log_sizes, log_ns = log_sizes[chosen], log_ns[chosen]
        columns = _independent_columns(log_sizes)
        if not columns:
            return cls({}, np.quantile(log_ns, [_QUANTILE], axis=0))
        count = min(max(len(log_ns) // _SAMPLES_PER_KNOT // len(columns), 2), _MAX_KNOTS)
        count = _TRENDING_KNOTS if is_trending(log_sizes) else count
        knots = {column: _knots(log_sizes[:, column], count) for column in columns}
        terms = _terms(knots, log_sizes)
        penalty = np.diag([0, *[_RIDGE] * (terms.shape[1] - 1)])
        solver = np.linalg.solve(_product(terms.T, terms) + penalty, terms.T)
        coefficients = _product(solver, log_ns)
        for clip in _CLIPS:
            residuals = log_ns - _product(terms, coefficients)
            pull = residuals.clip(-2 * (1 - _QUANTILE) * clip, 2 * _QUANTILE * clip)
            coefficients += _product(solver, pull)
        return cls(knots, coefficients)

    def log_ns(self, log_sizes: Floats) -> Floats:
        """Return the logarithms of the expected times, as [samples, rows]."""
        return _product(_terms(self.knots, log_sizes), self.coefficients)


def is_trending(log_sizes: Floats) -> bool:
    """Whether sizes keep growing in small steps, as in one long generation, or a few.

    A flexible line could then follow the passing of time as well, and hide a regression.
    """
    steps = np.diff(log_sizes, axis=0)
    rises, falls = (steps > 0).sum(axis=0), (steps < 0).sum(axis=0).max(initial=0)
    smooth = steps.max(axis=0, initial=0) < np.ptp(log_sizes, axis=0) / 2
    return bool(falls <= _MAX_RESTARTS and (smooth & (rises >= _MIN_RISES * (falls + 1))).any())


def _spread_over(log_sizes: Floats) -> np.ndarray:
    """Return the indices of a bounded number of samples, with the extremes of each size."""
    count = len(log_sizes)
    even = np.linspace(0, count - 1, min(count, _MAX_FITTED)).astype(np.intp)
    return np.unique([*even, *log_sizes.argmin(axis=0), *log_sizes.argmax(axis=0)])


def _independent_columns(log_sizes: Floats) -> list[int]:
    """Return the sizes that vary most, without those that order the samples as another does."""
    spreads = log_sizes.std(axis=0)
    orders: dict[bytes, int] = {}
    for column in np.argsort(-spreads, kind="stable").tolist():
        if np.ptp(log_sizes[:, column]) > 0 and len(orders) < _MAX_SIZES:
            ranks = np.unique(log_sizes[:, column], return_inverse=True)[1]
            orders.setdefault(ranks.tobytes(), column)
    return list(orders.values())


def _knots(values: Floats, count: int) -> Floats:
    distinct = np.unique(values)
    return distinct[np.unique(np.linspace(0, len(distinct) - 1, count).round().astype(np.intp))]


def _terms(knots: dict[int, Floats], log_sizes: Floats) -> Floats:
    """Return a constant, and for each pair of adjacent knots a ramp from 0 to 1 between them."""
    ramps = (
        ((log_sizes[:, [column]] - at[:-1]) / np.diff(at)).clip(0, 1)
        for column, at in knots.items()
    )
    return np.hstack([np.ones((len(log_sizes), 1)), *ramps])


def _product(left: Floats, right: Floats) -> Floats:
    # Not `@`: BLAS would wake its threads, which then compete with the inferences.
    return np.asarray(np.einsum("ij,jk->ik", left.astype(right.dtype), right))
