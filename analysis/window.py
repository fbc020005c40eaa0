"""`Window`: consecutive inferences of one replica, and where their time went on average."""

from functools import cached_property

import numpy as np

from ..pipe.model import Column, Fact, facts
from .history.samples import Floats, Samples
from .history.setups import Source
from .history.sizes import Sizes, sizes_of, work_of
from .statistics.change_points import sums, window_edges

BLOCKS = 8
"""Consecutive inferences are correlated, so significance is judged from so many blocks of them."""

_THREAD_SETTINGS = "threads", "intra_op_num_threads", "num_threads"
_MAX_MODELLED = 2048
_MAX_ONE_OFFS = 2
_ONE_OFF_FACTOR = 5


class Window:
    """One side of a comparison.

    Its figures are arrays with the mean of an inference in each block. They come from exact
    totals, so they include rare stalls, but not a pause that happened only once or twice.
    """

    def __init__(self, calls: Samples) -> None:
        self.calls = _without_one_offs(calls)
        self._edges = window_edges(len(self.calls), BLOCKS)

    def mean(self, fact: Fact) -> Floats:
        """Return a summed fact's mean; 0 if it was never measured."""
        total, measured = self._sums(self.calls.total(fact)), self._sums(self.calls.measured(fact))
        return np.where(measured > 0, total / measured.clip(1), self.calls.mean(fact))

    def has(self, fact: Fact) -> bool:
        """Whether any inference measured a summed fact."""
        return bool(self.calls.measured(fact).any())

    @cached_property
    def call_ns(self) -> Floats:
        """The whole call, without the wait for a turn."""
        return self._per_inference(self.calls.column("busy_ns"))

    @cached_property
    def latency_ns(self) -> Floats:
        """The time that the caller saw."""
        return self.call_ns + self.mean(facts.WAIT)

    @cached_property
    def run_ns(self) -> Floats:
        """The call without its inputs and planning."""
        return self._per_inference(self.calls.total_run_ns())

    @cached_property
    def off_cpu_ns(self) -> Floats:
        """The part of `run_ns` in which the thread did not run; 0 if that is unknown."""
        off_ns, of_ns = (self._sums(self.calls.column(x)) for x in ("off_cpu_ns", "clocked_ns"))
        return np.asarray(self.run_ns * off_ns / of_ns.clip(1))

    @cached_property
    def preempted_ns(self) -> Floats:
        """The part of `run_ns` in which the thread was ready to run, but had no processor."""
        # The kernel counts most of a throttled thread's wait as time in the run queue too.
        queued_ns = np.maximum(self.mean(facts.RUN_QUEUE), self.mean(facts.THROTTLED))
        lost_ns = (queued_ns + self.mean(facts.STEAL)) * self.run_ns / self.call_ns.clip(1)
        # Those totals are only shared out among the calls, and may miss a quarter.
        lost_ns = np.maximum(lost_ns, np.minimum(self.off_cpu_ns, lost_ns * 4 / 3))
        gave_up, lost = map(self.calls.mean, (facts.VOLUNTARY_SWITCHES, facts.INVOLUNTARY_SWITCHES))
        if gave_up < lost / 4:  # it hardly ever blocks, whatever its share of those totals was
            lost_ns = np.maximum(lost_ns, self.off_cpu_ns - self.mean(facts.GC))
        # A wait for the GIL ends in the run queue, and must not count twice.
        return np.asarray(np.minimum(lost_ns, self.run_ns - self.mean(facts.RESUME)).clip(0))

    @cached_property
    def blocked_ns(self) -> Floats:
        """The rest of `off_cpu_ns`: the thread waited for the GIL, a lock, a disk or a socket.

        If the source does not measure the run queue, this holds preemption too.
        """
        resume_ns = self.mean(facts.RESUME)
        return np.asarray(np.maximum(self.off_cpu_ns - self.preempted_ns, resume_ns))

    @cached_property
    def working_ns(self) -> Floats:
        """The part of `run_ns` in which the thread ran."""
        on_cpu_ns = self.run_ns - self.blocked_ns - self.preempted_ns
        return np.asarray(np.maximum(on_cpu_ns, self.run_ns / 50).clip(1))

    @cached_property
    def stretch(self) -> float:
        """The factor by which preemption lengthens any work."""
        return float(1 + self.preempted_ns.mean() / self.working_ns.mean())

    @cached_property
    def source(self) -> Source:
        """The loaded copy of the network that ran most of the inferences."""
        return self.calls.sources[next(iter(self.calls.groups("source")))]

    @cached_property
    def threads(self) -> int:
        """The threads of an inference; 1 if the source does not say. It may say 0 for all."""
        settings = self.source.settings
        text = next((settings[name] for name in _THREAD_SETTINGS if name in settings), "")
        return (int(text) or int(self.allowed_cpus or 1)) if text.isdecimal() else 1

    @cached_property
    def allowed_cpus(self) -> float | None:
        """The size of the thread's affinity mask."""
        # The widest: the mask is read up to a second after the calls, so a narrower shows early.
        known = (cpus := self.calls.fact(facts.ALLOWED_CPUS))[cpus > 0]
        return float(np.quantile(known, 0.95, method="higher")) if len(known) else None

    @cached_property
    def modelled(self) -> Samples:
        """The calls to fit a cost model to: not too many, and not slowed by timing their layers."""
        plain = self.calls[~self.calls.slowed_by_sampling()]
        return (plain if 2 * len(plain) > len(self.calls) else self.calls).thinned(_MAX_MODELLED)

    @cached_property
    def sizes(self) -> Sizes:
        """Of the `modelled` calls, as is `work`."""
        return sizes_of(self.modelled)

    @cached_property
    def work(self) -> Floats:
        return work_of(self.modelled, self.sizes)

    def _sums(self, totals: Column) -> Floats:
        return sums(totals, self._edges)

    def _per_inference(self, totals: Column) -> Floats:
        return np.asarray(self._sums(totals) / self._sums(self.calls.column("count")).clip(1))


def working_ns(calls: Samples) -> Floats:
    """Return each call's run time, less garbage collection and its time off the processor."""
    run_ns = calls.run_ns()
    off_ns = np.nan_to_num(calls.off_cpu_ns()) * run_ns / calls.column("duration_ns").clip(1)
    lost_ns = np.max([off_ns, calls.fact(facts.RESUME), calls.fact(facts.GC)], axis=0)
    return np.asarray(np.maximum(run_ns - lost_ns, run_ns / 50).clip(1))


def _without_one_offs(calls: Samples) -> Samples:
    """Drop the one or two samples that hold far longer pauses than any other, such as a load."""
    if len(calls) < 3 * _MAX_ONE_OFFS:
        return calls
    busy_ns, count = calls.column("busy_ns"), calls.column("count").clip(1)
    usual_ns = np.median(busy_ns / count)
    excess_ns = busy_ns - usual_ns * count
    limit_ns = _ONE_OFF_FACTOR * max(np.sort(excess_ns)[-_MAX_ONE_OFFS - 1], usual_ns)
    return calls[excess_ns <= limit_ns]
