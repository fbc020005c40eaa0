"""`Change`: two windows of a network, and the measured differences that causes are judged by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..pipe.model import facts
from .findings import Cause, Finding
from .history.samples import Floats, Samples
from .history.sizes import ELEMENTS, log_sizes
from .layer_comparison import LayerComparison
from .slower_layers import SlowerLayers, find_slower_layers
from .statistics.change_points import MIN_EVENTS
from .statistics.cost_model import CostModel
from .statistics.intervals import has_risen, p_of_more_events
from .statistics.size_matching import match_sizes
from .window import Window, working_ns

MIN_SHARE = 0.1
"""The smallest cost that is a finding, as a share of an inference. A layer's may be less."""

SLOW_FACTOR = 2
"""A call belongs to the tail if it took this many times as long as is usual."""
_TAIL_SIGNIFICANCE = 0.005
_MIN_TAIL_SHARE = 0.02
_ONE_OFF = 5
"""A block with this many times the figure of any other holds a single pause, not a trend."""
_SUPERLINEAR = 2
"""Beyond the baseline's sizes, time may grow by this many times more than the work does."""


@dataclass(frozen=True, slots=True)
class Tail:
    """A rise in the number of slow calls."""

    added_ns: float
    """What they add to a mean inference."""
    shares: tuple[float, float]
    p99_ns: tuple[float, float]


class Change:
    """A baseline and a later window.

    `caution` multiplies thresholds, and is above 1 for a change that was brief. `build` chooses
    whose layers to compare if the plans of a network differ in their rows.
    """

    def __init__(
        self, before: Samples, after: Samples, caution: float = 1, build: int | None = None
    ) -> None:
        self.before, self.after = Window(before), Window(after)
        self.caution, self._build = caution, build

    @cached_property
    def layers(self) -> LayerComparison | None:
        """The paired layers; None if a side has no layer times."""
        old, new = (
            {side.setup.build: side for side in window.calls.by_build()}
            for window in (self.before, self.after)
        )
        if not old or not new:
            return None
        build = self._build if self._build in new else next(iter(new))
        return LayerComparison(old.get(build) or next(iter(old.values())), new[build])

    @cached_property
    def slower_layers(self) -> SlowerLayers:
        return find_slower_layers(self)

    @cached_property
    def growth(self) -> float:
        """The factor by which other sizes lengthened an inference."""
        old_ns, new_ns = self.expected_ns
        return float(new_ns.mean() / old_ns.mean())

    @cached_property
    def size_cost_ns(self) -> float:
        """What `growth` adds to a mean inference; negative for smaller inputs."""
        before = self.before
        fixed_ns = before.mean(facts.PLANNING) + before.mean(facts.RESUME)
        return float((before.latency_ns - fixed_ns).mean() * (self.growth - 1))

    @cached_property
    def baseline_ns(self) -> float:
        """The latency of a mean later inference, had only its sizes changed."""
        return max(float(self.before.latency_ns.mean()) + self.size_cost_ns, 1)

    @cached_property
    def expected_ns(self) -> tuple[Floats, Floats]:
        """The working time that the baseline's cost model expects of each side's modelled calls.

        For sizes that it has not seen, that is the measured time, as far as the work allows.
        """
        old, new = sizes = log_sizes(self.before.sizes, self.after.sizes)
        times_ns = [working_ns(window.modelled) for window in (self.before, self.after)]
        model = CostModel.fit(old, np.log(times_ns[0])[:, None])
        old_ns, new_ns = (np.exp(model.log_ns(side)[:, 0]) for side in sizes)
        match = match_sizes(old, new)
        if (seen := match.comparable).all() or self.is_another_model:
            return old_ns, new_ns
        more = np.maximum(*(new / old[match.nearest] for old, new in self._amounts()))
        machine = np.median((times_ns[1] / new_ns / more.clip(1))[seen]) if seen.sum() > 3 else 1
        extreme = np.where(more > 1, more * _SUPERLINEAR, more / _SUPERLINEAR)
        bounds = np.minimum(extreme, 1), np.maximum(extreme, 1)
        return old_ns, new_ns * np.where(seen, 1, (times_ns[1] / machine / new_ns).clip(*bounds))

    @cached_property
    def tail(self) -> Tail | None:
        """The rise in slow calls, if they became clearly more frequent, and the p99 rose too."""
        latencies_ns, overruns_ns, slow = [], [], []
        for window, expected_ns in zip((self.before, self.after), self.expected_ns, strict=True):
            calls = window.modelled
            latencies_ns.append(ns := calls.column("duration_ns") + calls.fact(facts.WAIT).clip(0))
            usual_ns = expected_ns * np.median(ns / expected_ns)
            slow.append(ns > SLOW_FACTOR * usual_ns)
            overruns_ns.append(float(((ns - usual_ns) * slow[-1]).mean()))
        added_ns = overruns_ns[1] - overruns_ns[0] * self.growth
        old_ns, new_ns = (float(np.quantile(ns, 0.99)) for ns in latencies_ns)
        if (
            p_of_more_events(*slow) > _TAIL_SIGNIFICANCE
            or slow[1].sum() < MIN_EVENTS
            or added_ns < _MIN_TAIL_SHARE * self.baseline_ns
            or new_ns < 1.5 * old_ns * self.growth
        ):
            return None
        return Tail(added_ns, (slow[0].mean(), slow[1].mean()), (old_ns, new_ns))

    @cached_property
    def configuration(self) -> dict[str, tuple[str, str]]:
        """The settings and versions that differ, with the old and the new value of each."""
        old, new = self.before.source.configuration, self.after.source.configuration
        # An older source tells no settings at all, and an unused library need not be there.
        names = old.keys() & new.keys()
        if self.before.source.settings and self.after.source.settings:
            names |= self.before.source.settings.keys() ^ self.after.source.settings.keys()
        values = {name: (old.get(name, "unset"), new.get(name, "unset")) for name in sorted(names)}
        return {name: pair for name, pair in values.items() if pair[0] != pair[1]}

    @cached_property
    def preemption_ns(self) -> float:
        """The rise in preemption, beyond the share that longer calls would have had anyway."""
        windows = self.before, self.after
        shares = [w.preempted_ns / (w.run_ns - w.blocked_ns).clip(1) for w in windows]
        return self._more_preemption_ns if has_risen(*shares) else 0.0

    def added(self, figure: Callable[[Window], Floats], scale: float = 1) -> float:
        """Return the rise in a figure's mean over `scale` times the old; 0 if it may be chance."""
        old, new = figure(self.before) * scale, figure(self.after)
        if len(new) > 2 and new.max() > _ONE_OFF * (second := np.sort(new)[-2]):
            new = np.minimum(new, second)  # a single pause is an outlier
        return max(float(new.mean() - old.mean()), 0) if has_risen(old, new) else 0.0

    def added_blocking(self, figure: Callable[[Window], Floats]) -> float:
        """Return the rise in a blocked time, as `added` does.

        Where the run queue is not measured, blocked time includes preemption, which grows with the
        work. That growth is then allowed for.
        """
        if self.after.has(facts.RUN_QUEUE):
            return self.added(figure)
        more_work = self.after.working_ns.mean() / self.before.working_ns.mean()
        return self.added(figure, max(float(more_work), 1))

    def matters(self, cost_ns: float, share: float = MIN_SHARE) -> bool:
        """Whether a cost is `share` of an inference, or most of a rise in the tail."""
        if cost_ns >= share * self.caution * self.baseline_ns:
            return True
        return cost_ns > 0 and self.tail is not None and cost_ns >= self.tail.added_ns / 2

    def left_ns(self, found: Sequence[Finding]) -> float:
        """Return the rise in the mean latency that neither sizes nor these findings account for."""
        return float(self.after.latency_ns.mean()) - self.baseline_ns - claimed_ns(found)

    def own_left_ns(self, found: Sequence[Finding]) -> float:
        """Return `left_ns` without any rise in preemption, even one too unsure to be reported."""
        reported_ns = claimed_ns(found, Cause.CPU_CONTENTION)
        return self.left_ns(found) - (0 if reported_ns else self._more_preemption_ns)

    @property
    def _more_preemption_ns(self) -> float:
        more = max(self.after.stretch - self.before.stretch, 0)
        return float(self.after.working_ns.mean()) * more

    def _amounts(self) -> list[tuple[Floats, Floats]]:
        """Return two measures of both sides' calls: their work, and their input elements."""
        windows = self.before, self.after
        elements = [window.sizes[ELEMENTS].clip(1) for window in windows]
        return [(self.before.work, self.after.work), (elements[0], elements[1])]

    @property
    def is_another_model(self) -> bool:
        """Whether the sides share no layer, so that their sizes cannot be compared."""
        return self.layers is not None and not (self.layers.stayed or self.layers.moved)


def claimed_ns(found: Sequence[Finding], *causes: Cause) -> float:
    """Return the cost of the findings of these causes; by default, of all but `input_shape`."""
    wanted = causes or set(Cause) - {Cause.INPUT_SHAPE}
    return sum(finding.delta_ns for finding in found if finding.cause in wanted)
