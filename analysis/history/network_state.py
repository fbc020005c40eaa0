"""One network's growing history: gives inferences their positions and totals, and stores them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...pipe.model import NOT_MEASURED, Batch, Column, Inferences, Network
from ...pipe.statistics import NetworkStatistics, Statistics
from .fact_columns import FactTable, padded
from .reservoir import MAX_SAMPLES, Block, Reservoir
from .samples import BEFORE_RUN, RECORD, TOTALS, Samples
from .setups import Setup, Source
from .timelines import MAX_KEPT, InferenceQuery, PositionedRuns, Timeline, Timelines, slowest_first

WARM_UP_INFERENCES = 3
"""The first inferences of a loaded network are warm-up."""

_KNOWN_PLANS = 4096


@dataclass(frozen=True, slots=True)
class NetworkHistory:
    """The statistics, samples and timelines of all loaded networks that share a name."""

    statistics: NetworkStatistics
    samples: Samples
    """A sample of the inferences whose layers were timed."""
    timelines: tuple[Timeline, ...]
    """The inferences that were kept whole, the slowest first."""
    found: tuple[Timeline, ...]
    """The inferences that matched the query."""
    with_untimed: Samples | None = None
    """What `calls` returns, where that is not `samples`."""

    @property
    def calls(self) -> Samples:
        """`samples`, and a sample of the inferences that were timed only as a whole."""
        return self.samples if self.with_untimed is None else self.with_untimed

    @property
    def name(self) -> str:
        return self.statistics.name


@dataclass(slots=True)
class _SourceState:
    """The position and the running totals of one loaded copy of a network."""

    source_id: int
    source: Source
    offset_ns: int
    """From its clock to Unix time. It is fixed, so a step of the wall clock reorders nothing."""
    next_sequence: int
    totals: Column = field(default_factory=lambda: np.zeros((0, 1), np.int64))

    def accumulate(self, addends: Column, start_ns: Column) -> Column:
        """Return the running sums of [totals, inferences], taken in the order of their starts."""
        if (np.diff(start_ns) >= 0).all():
            running = np.cumsum(addends, axis=1)
        else:
            order, running = np.argsort(start_ns, kind="stable"), np.empty_like(addends)
            running[:, order] = np.cumsum(addends[:, order], axis=1)
        earlier = padded(self.totals, len(addends), 0)
        self.totals = earlier + addends.sum(axis=1, keepdims=True)
        running += earlier
        return running


class NetworkState:
    """The mutable history of all loaded networks that share a name."""

    def __init__(self) -> None:
        self.found: list[Timeline] = []
        self.statistics = Statistics()
        self._facts = FactTable()
        self._reservoir = Reservoir()
        self._timelines = Timelines()
        self._sources: dict[tuple[str, int], _SourceState] = {}
        self._setup_ids: dict[tuple[int, int], int] = {}
        self._sources_seen = self._position = 0

    def add(self, batch: Batch, plans: Sequence[Inferences]) -> list[PositionedRuns]:
        """Store the runs of one loaded network, of the process that `batch` came from."""
        sequence = np.concatenate([runs.sequence for runs in plans])
        state = self._source(batch, plans[0].plan.network, int(sequence.min()))
        records = np.zeros(len(sequence), RECORD)
        records["source"] = state.source_id
        records["warm_up"] = sequence < WARM_UP_INFERENCES
        records["position"] = self._position + sequence - state.next_sequence
        advance = max(int(sequence.max()) + 1 - state.next_sequence, 0)
        self._position += advance
        state.next_sequence += advance

        start_ns = np.concatenate([runs.start_ns for runs in plans])
        times, facts = np.hstack([_time_addends(runs) for runs in plans]), self._facts.values(plans)
        records["time_ns"] = start_ns + state.offset_ns
        records["duration_ns"] = times[TOTALS.index("busy_ns")]
        running = state.accumulate(np.vstack([times, self._facts.addends(facts)]), start_ns)
        for name, column in zip(TOTALS, running, strict=False):
            records[name] = column

        positioned, first = [], 0
        for runs in plans:
            mine, first = slice(first, first + len(runs)), first + len(runs)
            block = Block.of(runs, records[mine], facts[:, mine], running[len(TOTALS) :, mine])
            positioned.append(self._store(state, runs, block))
        return positioned

    def snapshot(self, query: InferenceQuery | None, recent: list[Timeline]) -> NetworkHistory:
        sources = {p.source_id: p.source for p in self._sources.values()}
        samples, calls = self._reservoir.samples(sources, self._facts, untimed=True), None
        if samples.column("untimed").any():
            samples, calls = self._reservoir.samples(sources, self._facts, untimed=False), samples
        (statistics,) = self.statistics.networks()
        kept = self._timelines.kept()
        found = [*self.found, *recent, *(t for t in kept if query and query.matches(t))]
        return NetworkHistory(statistics, samples, kept, slowest_first(found)[:MAX_KEPT], calls)

    def _source(self, batch: Batch, network: Network, first_sequence: int) -> _SourceState:
        """Find a source, or start to track it. If there are too many, forget the unsampled."""
        key = batch.process.runtime_id, network.guid
        if key in self._sources:
            return self._sources[key]
        if len(self._sources) > 2 * MAX_SAMPLES:
            sampled = self._reservoir.source_ids()
            self._sources = {k: p for k, p in self._sources.items() if p.source_id in sampled}
        source = Source(batch.process, batch.anchor is not None, network.settings)
        offset_ns = batch.anchor.offset_ns if batch.anchor else 0
        # With one source, positions are its own sequence numbers, even if we joined it late.
        next_sequence = first_sequence if self._sources_seen else 0
        self._sources[key] = _SourceState(self._sources_seen, source, offset_ns, next_sequence)
        self._sources_seen += 1
        return self._sources[key]

    def _store(self, state: _SourceState, runs: Inferences, block: Block) -> PositionedRuns:
        """Add the runs of one plan to the statistics, the timelines and the reservoir."""
        self.statistics.add(runs, state.source.process.runtime_id)
        key = state.source_id, runs.plan.guid
        setup_id = self._setup_ids.pop(key, -1)
        if setup_id not in self._reservoir:
            setup_id = self._reservoir.register(Setup.of(runs.plan))
        setup = self._reservoir.setup(setup_id)
        self._setup_ids[key] = setup_id
        if len(self._setup_ids) > _KNOWN_PLANS:
            del self._setup_ids[next(iter(self._setup_ids))]

        all_timed = runs.layer_ns.size and runs.layer_ns.min() >= 0
        timed = np.ones(len(runs), bool) if all_timed else runs.layer_ns.max(1, initial=-1) >= 0
        succeeded = np.ones(len(runs), bool)
        succeeded[list(runs.errors)] = False
        block.records["untimed"] = ~timed
        positioned = PositionedRuns(runs, block.records, setup, state.source, timed & succeeded)
        self._timelines.add(positioned)
        self._reservoir.add(setup_id, block.select(succeeded))
        return positioned


def _time_addends(runs: Inferences) -> Column:
    """Return what each inference adds to `TOTALS`, as [totals, inferences]."""
    # While a device works, the thread's idle time says nothing of contention.
    on_host = all(workload.device is None for workload in runs.plan.workloads)
    cpu_ns = runs.cpu_ns if on_host else np.full(len(runs), NOT_MEASURED)
    duration_ns = np.maximum(runs.duration_ns, 0)
    before_ns = sum(runs.facts[part].clip(0) for part in BEFORE_RUN if part in runs.facts)
    run_ns = np.maximum(duration_ns - before_ns, 0)
    if np.any(before_ns):  # CPU time is of the whole call, and the run gets its share
        share = run_ns / duration_ns.clip(1)
        cpu_ns = np.where(cpu_ns < 0, cpu_ns, (cpu_ns * share).astype(np.int64))
    if 0 < np.count_nonzero(cpu_ns >= 0) < len(runs):
        cpu_ns = np.where(cpu_ns < 0, np.minimum(run_ns, _most_cpu_ns(cpu_ns)), cpu_ns)
    clocked = cpu_ns >= 0
    off_cpu_ns = np.maximum(run_ns - cpu_ns, 0) * clocked
    return np.stack([np.ones_like(run_ns), duration_ns, run_ns * clocked, off_cpu_ns])


def _most_cpu_ns(cpu_ns: Column) -> Column:
    """Return the most CPU time that each inference is likely to have had, from those that know.

    Only some short inferences read the CPU clock, and the kernel most often preempts a thread in
    that system call. So their time off the CPU is biased, and only their CPU time is used. The
    bound allows for large inputs among small ones, and for work that changes within the batch.
    """
    known = np.flatnonzero(cpu_ns >= 0)
    following = known.searchsorted(np.arange(len(cpu_ns)))
    nearest_ns = np.maximum(*(cpu_ns[known.take(following - back, mode="clip")] for back in (0, 1)))
    return np.asarray(2 * np.maximum(nearest_ns, int(np.quantile(cpu_ns[known], 0.9))))
