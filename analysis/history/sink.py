"""The sink behind explain, diff and the report: every network's past, in bounded memory."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from ...pipe.model import NOT_MEASURED, Batch, Column, Inferences
from ...pipe.statistics import NetworkStatistics, Statistics
from .reservoir import MAX_SAMPLES, Reservoir
from .samples import RECORD, TOTALS, Records, Samples, Setup, Source
from .timelines import MAX_KEPT, InferenceQuery, Placed, Timeline, Timelines, slowest_first

MAX_NETWORKS = 128
"""Past this, the network that has been silent the longest is forgotten."""
WARM_UP_INFERENCES = 3
"""Of each loaded network. The first run of each later plan counts as warm-up too."""

_PENDING_CELLS = 1 << 16
_PENDING_RUNS = 1024
_KNOWN_PLANS = 4096
_RECENT_CELLS = 1 << 20
_RECENT_INFERENCES = 1 << 14
"""A tiny network would turn all those cells over in a second, and leave the heap in pieces."""
_COLUMNS = [f.name for f in fields(Inferences) if f.name not in ("plan", "errors")]


@dataclass(frozen=True, slots=True)
class NetworkHistory:
    """What is known of all networks of one name."""

    statistics: NetworkStatistics
    samples: Samples
    timelines: tuple[Timeline, ...]
    """The slowest first."""
    found: tuple[Timeline, ...]
    """The inferences that were asked for."""

    @property
    def name(self) -> str:
        return self.statistics.name


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A history at one moment. It shares nothing that changes with the sink."""

    networks: tuple[NetworkHistory, ...]
    dropped: dict[str, int]
    forgotten_networks: int
    profiler_cpu_ns: int | None
    """What the sources' background threads spent on telemetry, if they say."""


class History:
    """Batches are held back and worked on in bulk, so that small ones cost no more than large.

    Inferences that are `wanted` from the start are kept, however long ago they ran.
    """

    def __init__(self, wanted: InferenceQuery | None = None) -> None:
        self._wanted = wanted
        self._recent: deque[Placed] = deque()
        self._profiler_cpu_ns: int | None = None
        self._lock = threading.Lock()
        self._networks: dict[str, _Network] = {}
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
                self._digest()

    def close(self) -> None:
        """The history stays readable."""

    def snapshot(self, wanted: InferenceQuery | None = None) -> Snapshot:
        """Inferences that are `wanted` only now are found if they are recent or were slow."""
        with self._lock:
            self._digest()
            recent: dict[str, list[Timeline]] = defaultdict(list)
            if wanted:
                for placed in self._recent:
                    recent[placed.runs.plan.network.name] += wanted.among(placed)
            networks = tuple(
                network.snapshot(wanted, recent[name])
                for name, network in sorted(self._networks.items())
            )
            return Snapshot(networks, dict(+self._dropped), self._forgotten, self._profiler_cpu_ns)

    def _digest(self) -> None:
        pending, self._pending, self._pending_cells = self._pending, [], 0
        firsts: dict[tuple[str, int], Batch] = {}
        plans: dict[tuple[str, int], dict[int, list[Inferences]]] = {}
        for batch, runs in pending:
            key = batch.process.runtime_id, runs.plan.network.guid
            firsts.setdefault(key, batch)
            plans.setdefault(key, defaultdict(list))[id(runs.plan)].append(runs)
        for key, batch in firsts.items():
            joined = [_join(parts) for parts in plans[key].values()]
            name = joined[0].plan.network.name
            network = self._networks.pop(name, None) or _Network()
            self._networks[name] = network
            for placed in network.add(key, batch, joined):
                self._remember(network, placed)
            if len(self._networks) > MAX_NETWORKS:
                del self._networks[next(iter(self._networks))]
                self._forgotten += 1

    def _remember(self, network: "_Network", placed: Placed) -> None:
        if self._wanted and len(network.found) < MAX_KEPT:
            network.found += self._wanted.among(placed)
        self._recent.append(placed)
        self._recent_cells += _recent_cells(placed.runs)
        while self._recent_cells > _RECENT_CELLS or len(self._recent) > _PENDING_RUNS:
            self._recent_cells -= _recent_cells(self._recent.popleft().runs)


@dataclass(slots=True)
class _Progress:
    """How far one source has come."""

    source_id: int
    source: Source
    offset_ns: int
    """Fixed when the source is first seen, so that a step of the wall clock reorders nothing."""
    next_sequence: int
    totals: Column = field(default_factory=lambda: np.zeros((len(TOTALS), 1), np.int64))


class _Network:
    def __init__(self) -> None:
        self.found: list[Timeline] = []
        self._statistics = Statistics()
        self._reservoir = Reservoir()
        self._timelines = Timelines()
        self._progress: dict[tuple[str, int], _Progress] = {}
        self._setup_ids: dict[tuple[int, int], int] = {}
        self._sources_seen = self._position = 0

    def add(self, key: tuple[str, int], batch: Batch, plans: Sequence[Inferences]) -> list[Placed]:
        sequence = np.concatenate([runs.sequence for runs in plans])
        progress = self._progress.get(key) or self._meet(key, batch, int(sequence.min()))
        records = np.zeros(len(sequence), RECORD)
        records["source"] = progress.source_id
        records["warm_up"] = sequence < WARM_UP_INFERENCES
        records["position"] = self._position + sequence - progress.next_sequence
        advance = max(int(sequence.max()) + 1 - progress.next_sequence, 0)
        self._position += advance
        progress.next_sequence += advance

        start_ns, duration_ns, cpu_ns, on_cpu_ns, wait_ns = np.hstack(
            [_times(runs) for runs in plans]
        )
        records["time_ns"] = start_ns + progress.offset_ns
        records["duration_ns"], records["cpu_ns"] = duration_ns, cpu_ns
        clocked_ns = duration_ns * (on_cpu_ns >= 0)
        off_cpu_ns = (duration_ns - on_cpu_ns) * (on_cpu_ns >= 0)
        each = np.stack([np.ones_like(start_ns), duration_ns, clocked_ns, off_cpu_ns, wait_ns])
        order = np.argsort(start_ns, kind="stable")
        running = progress.totals + np.cumsum(np.maximum(each[:, order], 0), axis=1)
        progress.totals = running[:, -1:].copy()
        for name, column in zip(TOTALS, running, strict=True):
            records[name][order] = column

        parts = np.split(records, np.cumsum([len(runs) for runs in plans[:-1]], dtype=int))
        return [self._keep(progress, runs, part) for runs, part in zip(plans, parts, strict=True)]

    def snapshot(self, wanted: InferenceQuery | None, recent: list[Timeline]) -> NetworkHistory:
        sources = {p.source_id: p.source for p in self._progress.values()}
        samples = self._reservoir.samples(sources)
        (statistics,) = self._statistics.networks()
        kept = self._timelines.kept()
        found = [*self.found, *recent, *(t for t in kept if wanted and wanted.matches(t))]
        return NetworkHistory(statistics, samples, kept, slowest_first(found)[:MAX_KEPT])

    def _meet(self, key: tuple[str, int], batch: Batch, first_sequence: int) -> _Progress:
        if len(self._progress) > 2 * MAX_SAMPLES:
            sampled = self._reservoir.source_ids()
            self._progress = {k: p for k, p in self._progress.items() if p.source_id in sampled}
        source = Source(batch.process, wall_clock=batch.anchor is not None)
        offset_ns = batch.anchor.offset_ns if batch.anchor else 0
        # With one source, positions are its own sequence numbers, even if we joined it late.
        next_sequence = first_sequence if self._sources_seen else 0
        self._progress[key] = _Progress(self._sources_seen, source, offset_ns, next_sequence)
        self._sources_seen += 1
        return self._progress[key]

    def _keep(self, progress: _Progress, runs: Inferences, records: Records) -> Placed:
        self._statistics.add(runs)
        key = progress.source_id, runs.plan.guid
        setup_id = self._setup_ids.pop(key, -1)
        records["warm_up"][0] |= setup_id < 0
        if setup_id not in self._reservoir:
            setup_id = self._reservoir.enrol(Setup.of(runs.plan))
        setup = self._reservoir.setup(setup_id)
        self._setup_ids[key] = setup_id
        if len(self._setup_ids) > _KNOWN_PLANS:
            del self._setup_ids[next(iter(self._setup_ids))]

        timed = np.asarray((runs.layer_ns >= 0).any(axis=1)) | (not setup.rows)
        timed[list(runs.errors)] = False
        placed = Placed(runs, records, setup, progress.source, timed)
        self._timelines.add(placed)
        self._reservoir.add(setup_id, records[timed], runs.layer_ns[timed])
        return placed


def _cells(runs: Inferences) -> int:
    """A measure of memory: an inference's other columns weigh as much as twelve layers."""
    return runs.layer_ns.size + 12 * len(runs)


def _recent_cells(runs: Inferences) -> int:
    return max(_cells(runs), len(runs) * _RECENT_CELLS // _RECENT_INFERENCES)


def _times(runs: Inferences) -> Column:
    # While a device works, the thread's idle time says nothing of contention.
    on_host = all(workload.device is None for workload in runs.plan.workloads)
    cpu_ns = runs.cpu_ns if on_host else np.full(len(runs), NOT_MEASURED)
    duration_ns, on_cpu_ns = np.maximum(runs.duration_ns, 0), cpu_ns
    # Of brief inferences only some read the CPU clock, and that system call is where the kernel
    # most often takes the core away. So they cannot speak for the rest, except as to CPU time.
    if len(known_ns := cpu_ns[cpu_ns >= 0]):
        most_ns = np.minimum(duration_ns, int(2 * np.median(known_ns)))
        on_cpu_ns = np.where(cpu_ns < 0, most_ns, cpu_ns)
    return np.stack([runs.start_ns, duration_ns, cpu_ns, on_cpu_ns, runs.wait_ns])


def _join(parts: Sequence[Inferences]) -> Inferences:
    if len(parts) == 1:
        return parts[0]
    errors, first = {}, 0
    for part in parts:
        errors.update({first + index: error for index, error in part.errors.items()})
        first += len(part)
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS}
    return Inferences(plan=parts[0].plan, errors=errors, **columns)
