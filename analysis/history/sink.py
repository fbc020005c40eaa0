"""The sink behind explain, diff and the report: every network's past, in bounded memory."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...pipe.model import NOT_MEASURED, Batch, Column, Inferences
from ...pipe.model.inferences import concatenate
from ...pipe.statistics import NetworkStatistics, Statistics
from .reservoir import MAX_SAMPLES, Reservoir
from .samples import RECORD, TOTALS, Records, Samples, Setup, Source
from .timelines import MAX_KEPT, InferenceQuery, PositionedRuns, Timeline, Timelines, slowest_first

MAX_NETWORKS = 128
"""Past this, the network that has been silent the longest is forgotten."""
WARM_UP_INFERENCES = 3
"""The first inferences of a loaded network are warm-up, as is the first run of each later plan."""

_PENDING_CELLS = 1 << 16
_PENDING_RUNS = 1024
_KNOWN_PLANS = 4096
_RECENT_CELLS = 1 << 20
_RECENT_INFERENCES = 1 << 14
"""The most recent inferences that are kept for queries.

With `_RECENT_CELLS` alone, a tiny network would replace them all each second and fragment the heap.
"""


@dataclass(frozen=True, slots=True)
class NetworkHistory:
    """The statistics, samples and timelines of all loaded networks that share a name."""

    statistics: NetworkStatistics
    samples: Samples
    timelines: tuple[Timeline, ...]
    """The inferences that were kept whole, the slowest first."""
    found: tuple[Timeline, ...]
    """The inferences that matched the query."""

    @property
    def name(self) -> str:
        return self.statistics.name


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The history at one moment. Later writes to the sink do not change it."""

    networks: tuple[NetworkHistory, ...]
    dropped: dict[str, int]
    forgotten_networks: int
    profiler_cpu_ns: int | None
    """The CPU time of the sources' telemetry threads, if they report it."""


class History:
    """A sink that keeps every network's statistics, samples and timelines in bounded memory.

    Batches are buffered and processed in bulk, so that small ones cost no more than large ones.
    Inferences that match `query` are kept however long ago they ran.
    """

    def __init__(self, query: InferenceQuery | None = None) -> None:
        self._query = query
        self._recent: deque[PositionedRuns] = deque()
        self._profiler_cpu_ns: int | None = None
        self._lock = threading.Lock()
        self._networks: dict[str, _NetworkState] = {}
        self._pending: list[tuple[Batch, Inferences]] = []
        self._pending_cells = self._recent_cells = self._forgotten = 0
        self._dropped: Counter[str] = Counter()

    def write(self, batch: Batch) -> None:
        with self._lock:
            if batch.dropped:
                self._dropped.update(batch.dropped)
            if batch.telemetry_cpu_ns is not None:
                self._profiler_cpu_ns = (self._profiler_cpu_ns or 0) + batch.telemetry_cpu_ns
            for runs in filter(len, batch.inferences):
                self._pending.append((batch, runs))
                self._pending_cells += _cells(runs)
            if self._pending_cells > _PENDING_CELLS or len(self._pending) > _PENDING_RUNS:
                self._process_pending()

    def close(self) -> None:
        """Do nothing: the history stays readable."""

    def snapshot(self, query: InferenceQuery | None = None) -> Snapshot:
        """Return the history so far. A `query` given here finds only recent or slow inferences."""
        with self._lock:
            self._process_pending()
            recent: dict[str, list[Timeline]] = defaultdict(list)
            if query:
                for positioned in self._recent:
                    recent[positioned.runs.plan.network.name] += query.find_in(positioned)
            networks = tuple(
                network.snapshot(query, recent[name])
                for name, network in sorted(self._networks.items())
            )
            return Snapshot(networks, dict(+self._dropped), self._forgotten, self._profiler_cpu_ns)

    def _process_pending(self) -> None:
        """Add the buffered inferences to their networks, grouped by source and plan."""
        pending, self._pending, self._pending_cells = self._pending, [], 0
        firsts: dict[tuple[str, int], Batch] = {}
        plans: dict[tuple[str, int], dict[int, list[Inferences]]] = {}
        for batch, runs in pending:
            key = batch.process.runtime_id, runs.plan.network.guid
            firsts.setdefault(key, batch)
            plans.setdefault(key, defaultdict(list))[id(runs.plan)].append(runs)
        for key, batch in firsts.items():
            joined = [concatenate(parts) for parts in plans[key].values()]
            name = joined[0].plan.network.name
            network = self._networks.pop(name, None) or _NetworkState()
            self._networks[name] = network
            for positioned in network.add(key, batch, joined):
                self._keep_recent(network, positioned)
            if len(self._networks) > MAX_NETWORKS:
                del self._networks[next(iter(self._networks))]
                self._forgotten += 1

    def _keep_recent(self, network: "_NetworkState", positioned: PositionedRuns) -> None:
        """Keep the runs for later queries, and those that match the sink's own query for good."""
        if self._query and len(network.found) < MAX_KEPT:
            network.found += self._query.find_in(positioned)
        self._recent.append(positioned)
        self._recent_cells += _recent_cells(positioned.runs)
        while self._recent_cells > _RECENT_CELLS or len(self._recent) > _PENDING_RUNS:
            self._recent_cells -= _recent_cells(self._recent.popleft().runs)


@dataclass(slots=True)
class _SourceState:
    """The position and the running totals of one loaded copy of a network."""

    source_id: int
    source: Source
    offset_ns: int
    """From its clock to Unix time. It is fixed, so a step of the wall clock reorders nothing."""
    next_sequence: int
    totals: Column = field(default_factory=lambda: np.zeros((len(TOTALS), 1), np.int64))


class _NetworkState:
    """The mutable history of all loaded networks that share a name."""

    def __init__(self) -> None:
        self.found: list[Timeline] = []
        self._statistics = Statistics()
        self._reservoir = Reservoir()
        self._timelines = Timelines()
        self._sources: dict[tuple[str, int], _SourceState] = {}
        self._setup_ids: dict[tuple[int, int], int] = {}
        self._sources_seen = self._position = 0

    def add(
        self, key: tuple[str, int], batch: Batch, plans: Sequence[Inferences]
    ) -> list[PositionedRuns]:
        """Give one source's inferences their positions and running totals, and store them."""
        sequence = np.concatenate([runs.sequence for runs in plans])
        state = self._sources.get(key) or self._add_source(key, batch, int(sequence.min()))
        records = np.zeros(len(sequence), RECORD)
        records["source"] = state.source_id
        records["warm_up"] = sequence < WARM_UP_INFERENCES
        records["position"] = self._position + sequence - state.next_sequence
        advance = max(int(sequence.max()) + 1 - state.next_sequence, 0)
        self._position += advance
        state.next_sequence += advance

        start_ns, duration_ns, cpu_ns, on_cpu_ns, wait_ns = np.hstack(
            [_time_columns(runs) for runs in plans]
        )
        records["time_ns"] = start_ns + state.offset_ns
        records["duration_ns"], records["cpu_ns"] = duration_ns, cpu_ns
        clocked_ns = duration_ns * (on_cpu_ns >= 0)
        off_cpu_ns = (duration_ns - on_cpu_ns) * (on_cpu_ns >= 0)
        each = np.stack([np.ones_like(start_ns), duration_ns, clocked_ns, off_cpu_ns, wait_ns])
        order = np.argsort(start_ns, kind="stable")
        running = state.totals + np.cumsum(np.maximum(each[:, order], 0), axis=1)
        state.totals = running[:, -1:].copy()
        for name, column in zip(TOTALS, running, strict=True):
            records[name][order] = column

        parts = np.split(records, np.cumsum([len(runs) for runs in plans[:-1]], dtype=int))
        return [self._store(state, runs, part) for runs, part in zip(plans, parts, strict=True)]

    def snapshot(self, query: InferenceQuery | None, recent: list[Timeline]) -> NetworkHistory:
        sources = {p.source_id: p.source for p in self._sources.values()}
        samples = self._reservoir.samples(sources)
        (statistics,) = self._statistics.networks()
        kept = self._timelines.kept()
        found = [*self.found, *recent, *(t for t in kept if query and query.matches(t))]
        return NetworkHistory(statistics, samples, kept, slowest_first(found)[:MAX_KEPT])

    def _add_source(self, key: tuple[str, int], batch: Batch, first_sequence: int) -> _SourceState:
        """Start to track a source. If there are too many, forget those that have no sample."""
        if len(self._sources) > 2 * MAX_SAMPLES:
            sampled = self._reservoir.source_ids()
            self._sources = {k: p for k, p in self._sources.items() if p.source_id in sampled}
        source = Source(batch.process, wall_clock=batch.anchor is not None)
        offset_ns = batch.anchor.offset_ns if batch.anchor else 0
        # With one source, positions are its own sequence numbers, even if we joined it late.
        next_sequence = first_sequence if self._sources_seen else 0
        self._sources[key] = _SourceState(self._sources_seen, source, offset_ns, next_sequence)
        self._sources_seen += 1
        return self._sources[key]

    def _store(self, state: _SourceState, runs: Inferences, records: Records) -> PositionedRuns:
        """Add the runs of one plan to the statistics, the timelines and the reservoir."""
        self._statistics.add(runs)
        key = state.source_id, runs.plan.guid
        setup_id = self._setup_ids.pop(key, -1)
        records["warm_up"][0] |= setup_id < 0
        if setup_id not in self._reservoir:
            setup_id = self._reservoir.register(Setup.of(runs.plan))
        setup = self._reservoir.setup(setup_id)
        self._setup_ids[key] = setup_id
        if len(self._setup_ids) > _KNOWN_PLANS:
            del self._setup_ids[next(iter(self._setup_ids))]

        timed = np.asarray((runs.layer_ns >= 0).any(axis=1)) | (not setup.rows)
        timed[list(runs.errors)] = False
        positioned = PositionedRuns(runs, records, setup, state.source, timed)
        self._timelines.add(positioned)
        self._reservoir.add(setup_id, records[timed], runs.layer_ns[timed])
        return positioned


def _cells(runs: Inferences) -> int:
    """Return the size of runs, in layer times. The other columns count as 12 an inference."""
    return runs.layer_ns.size + 12 * len(runs)


def _recent_cells(runs: Inferences) -> int:
    return max(_cells(runs), len(runs) * _RECENT_CELLS // _RECENT_INFERENCES)


def _time_columns(runs: Inferences) -> Column:
    """Return start, duration, measured CPU time, estimated CPU time and wait, as [5, runs]."""
    # While a device works, the thread's idle time says nothing of contention.
    on_host = all(workload.device is None for workload in runs.plan.workloads)
    cpu_ns = runs.cpu_ns if on_host else np.full(len(runs), NOT_MEASURED)
    duration_ns, on_cpu_ns = np.maximum(runs.duration_ns, 0), cpu_ns
    # Only some short inferences read the CPU clock, and the kernel most often preempts a thread
    # in that system call. Their time off the CPU is thus biased, so only their CPU time is used
    # to estimate that of the others.
    if len(known_ns := cpu_ns[cpu_ns >= 0]):
        most_ns = np.minimum(duration_ns, int(2 * np.median(known_ns)))
        on_cpu_ns = np.where(cpu_ns < 0, most_ns, cpu_ns)
    return np.stack([runs.start_ns, duration_ns, cpu_ns, on_cpu_ns, runs.wait_ns])
