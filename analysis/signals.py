"""The series of an epoch that are searched for change points, and the causes that each may show."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..pipe.model import Column, facts
from .change import SLOW_FACTOR
from .findings import Cause
from .history.samples import Floats, Samples
from .history.sizes import log_sizes, sizes_of, work_of
from .layer_comparison import log_ns, stalled_ns
from .slower_layers import MIN_LOSS_SHARE
from .statistics.change_points import (
    MIN_SERIES,
    ChangePoint,
    find_rises,
    first_event,
    log_means,
    lower_terciles,
    ratios,
    refined,
    window_edges,
)
from .statistics.cost_model import CostModel, is_trending
from .statistics.layer_regression import MIN_RISE, relative_to_machine, without_stalls
from .window import working_ns

_MIN_PART = 0.015
"""The smallest rise in a part of the latency that is looked into, as a share of a call."""
_CANDIDATE_RISE = 0.8 * MIN_RISE
_MIN_GROWTH = 0.08
_MIN_SLOW_SHARE = 0.005
_MAX_SUSPECTS = 16
_MAX_BUILDS = 3
_FAULT_NS = 2_000
"""The usual cost of a minor page fault, by which counts of faults become a time."""
_STALL_FACTOR, _STALL_NS = 2, 15e6
"""A stall is long if it is this many times a call, and longer than a few time slices."""

_PARTS = {
    Cause.LOCK_WAIT: facts.WAIT,
    Cause.REPLANNING: facts.PLANNING,
    Cause.INPUT_CONVERSION: facts.INPUTS,
    Cause.GC_PAUSE: facts.GC,
}


@dataclass(frozen=True, slots=True)
class Signal:
    """A value for each of `samples`, whose rise dates the findings of `causes`."""

    samples: Samples
    values: Floats
    levels: Callable[[Column], Floats]
    """Gives the level of each window, from the windows' edges."""
    threshold: float
    causes: Collection[Cause] | None = None
    """None for a signal of the whole call, which any cause may raise."""
    layer: str | None = None
    trend: Floats | None = None
    events: NDArray[np.bool_] | None = None
    """The samples that hold a long stall."""

    def change_points(self) -> list[ChangePoint]:
        rises = find_rises(len(self.samples), self.levels, self.threshold, self.trend)
        points = [refined(point, self.values) for point in rises]
        if self.events is not None and all(point.ended is not None for point in points):
            points += first_event(self.events, self.samples.column("count"))
        return list({(x.before.start, x.onset, x.after.stop): x for x in points}.values())


def signals(epoch: Samples) -> Iterator[Signal]:
    """Yield an epoch's signals, those that point to a single cause first."""
    sizes = sizes_of(epoch)
    (logs,), work = log_sizes(sizes), work_of(epoch, sizes)
    trend = _trend(logs)
    if trend is None:  # steady growth, as of a generator's cache, is no incident
        yield Signal(epoch, work, partial(log_means, work), _MIN_GROWTH, {Cause.INPUT_SHAPE})

    own_ns = working_ns(epoch)
    expected_ns = np.exp(CostModel.fit(logs, np.log(own_ns)[:, None]).log_ns(logs)[:, 0])
    count = epoch.column("count")

    def share(total: Column, measured: Column, causes: Collection[Cause]) -> Signal:
        def levels(edges: Column) -> Floats:
            return np.log1p(ratios(total, measured * expected_ns, edges))

        values = total / measured.clip(1) / expected_ns
        events = values > np.maximum(_STALL_NS / expected_ns, _STALL_FACTOR) / measured.clip(1)
        return Signal(epoch, values, levels, _MIN_PART, causes, events=events)

    for cause, fact in _PARTS.items():
        yield share(epoch.total(fact), epoch.measured(fact), {cause})
    yield share(epoch.column("off_cpu_ns"), count, {Cause.CPU_CONTENTION})
    faults = epoch.total(facts.MINOR_FAULTS) + 100 * epoch.total(facts.MAJOR_FAULTS)
    yield share(faults * _FAULT_NS, epoch.measured(facts.MINOR_FAULTS), {Cause.MEMORY_PRESSURE})
    for build in epoch.by_build()[:_MAX_BUILDS]:
        yield from _layer_signals(build)

    residuals = np.log(own_ns / expected_ns)
    yield Signal(epoch, residuals, partial(lower_terciles, residuals), _MIN_GROWTH, trend=trend)
    working = own_ns / expected_ns
    yield Signal(epoch, working, partial(log_means, working), 2 * _MIN_GROWTH, trend=trend)
    latency = (
        (epoch.column("busy_ns") + epoch.total(facts.WAIT)).clip(1) / count.clip(1) / expected_ns
    )
    yield Signal(epoch, latency, partial(log_means, latency), _MIN_GROWTH, trend=trend)
    overrun = epoch.column("duration_ns") / expected_ns
    slow = (overrun > SLOW_FACTOR * np.median(overrun)).astype(float)
    levels = partial(ratios, slow, np.ones(len(slow)))
    yield Signal(epoch, slow, levels, _MIN_SLOW_SHARE)


def _layer_signals(build: Samples) -> Iterator[Signal]:
    """Yield the residuals, against the control layers, of the rows that rose by the most time."""
    rows = build.setup.rows
    if len(rows) < 2 or len(build) < MIN_SERIES:
        return
    (logs,) = log_sizes(sizes_of(build))
    residuals, usual_ns = _layer_residuals(build, logs)
    residuals = relative_to_machine(residuals, usual_ns)

    levels = lower_terciles(residuals, window_edges(len(build)))
    lowest = np.minimum.accumulate(np.maximum(levels[:-1], levels[1:]))
    rises = np.sort(levels[1:] - lowest, axis=0)[-min(3, len(lowest))]
    if (trend := _trend(logs)) is not None and len(levels) > 4:
        # The cost model has taken part of a step for growth, but the jump at its onset remains.
        low, high = np.minimum(levels[:-1], levels[1:]), np.maximum(levels[:-1], levels[1:])
        rises = np.maximum(rises, (low[3:] - high[:-3]).max(axis=0))
    loss_ns = usual_ns * np.expm1(rises) * (rises > _CANDIDATE_RISE)
    suspects = np.argsort(-loss_ns)[:_MAX_SUSPECTS]
    causes = Cause.LAYER_SLOWER, Cause.MEMORY_PRESSURE, Cause.INPUT_VALUES
    for column in suspects[loss_ns[suspects] > MIN_LOSS_SHARE * usual_ns.sum()].tolist():
        series = residuals[:, column]
        levels_of = partial(lower_terciles, series)
        yield Signal(build, series, levels_of, _CANDIDATE_RISE, causes, rows[column].name, trend)


def _layer_residuals(build: Samples, logs: Floats) -> tuple[Floats, Floats]:
    """Return [samples, rows] of log times over those expected, and each row's usual time."""
    times_ns = build.layer_ns()
    expected_ns = np.exp(CostModel.fit(logs, log_ns(times_ns)).log_ns(logs))
    usual_ns = expected_ns.mean(axis=0)
    # A wait that lasts may be a layer's own, so only the preemption that was measured is taken out.
    preempted = build.mean(facts.RUN_QUEUE) * build.column("count").sum()
    preempted = min(preempted / max(build.column("off_cpu_ns").sum(), 1), 1)
    times_ns = without_stalls(times_ns, expected_ns, stalled_ns(build, 0) * preempted)
    residuals = log_ns(times_ns)
    residuals -= np.log(expected_ns, out=expected_ns)  # each of these can take 80 MB
    return residuals, usual_ns


def _trend(logs: Floats) -> Floats | None:
    """Return the terms that a time may follow if sizes keep growing, and otherwise None."""
    if not is_trending(logs):
        return None
    size = logs[:, np.ptp(logs, axis=0).argmax()]
    bend = (size - np.median(np.unique(size))).clip(0)  # as the cost model has
    return np.column_stack([size, bend, np.exp(size - size.max())])
