"""The sink behind explain, diff and the report: every network's past, in bounded memory."""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from ...pipe.model import NOT_MEASURED, Batch, Column, Inferences
from ...pipe.statistics import NetworkStatistics, Statistics
from ..trace_ids import trace_ids
from .reservoir import MAX_SAMPLES, Reservoir
from .samples import RECORD, TOTALS, Records, Samples, Setup, Source
from .timelines import Placed, Timeline, Timelines

MAX_NETWORKS = 128
"""Past this, the network that has been silent the longest is forgotten."""
WARM_UP_INFERENCES = 3
"""Of each loaded network. The first run of each later plan counts as warm-up too."""

_PENDING_CELLS = 1 << 18
_PENDING_RUNS = 1024
_KNOWN_PLANS = 4096
_MAX_TRACED = 64
_COLUMNS = [f.name for f in fields(Inferences) if f.name not in ("plan", "errors")]


@dataclass(frozen=True, slots=True)
class NetworkHistory:
    """What is known of all networks of one name."""

    statistics: NetworkStatistics
    samples: Samples
    timelines: tuple[Timeline, ...]
    """The slowest first."""
    traced: tuple[Timeline, ...]
    """The inferences of the trace that the history was asked to look out for."""

    @property
    def name(self) -> str:
        return self.statistics.name


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A history at one moment. It shares nothing that changes with the sink."""

    networks: tuple[NetworkHistory, ...]
    dropped: dict[str, int]
    forgotten_networks: int


class History:
    """Batches are held back and worked on in bulk, so that small ones cost no more than large."""

    def __init__(self, trace_id: bytes | None = None) -> None:
        self._trace_id = trace_id
        self._lock = threading.Lock()
        self._networks: dict[str, _Network] = {}
        self._pending: list[tuple[Batch, Inferences]] = []
        self._pending_cells = self._forgotten = 0
        self._dropped: Counter[str] = Counter()

    def write(self, batch: Batch) -> None:
        with self._lock:
            if batch.dropped:
                self._dropped.update(batch.dropped)
            for runs in filter(len, batch.inferences):
                self._pending.append((batch, runs))
                self._pending_cells += runs.layer_ns.size + 4 * len(runs)
            if self._pending_cells > _PENDING_CELLS or len(self._pending) > _PENDING_RUNS:
                self._digest()

    def close(self) -> None:
        """The history stays readable."""

    def snapshot(self) -> Snapshot:
        with self._lock:
            self._digest()
            networks = tuple(self._networks[name].snapshot() for name in sorted(self._networks))
            return Snapshot(networks, dict(+self._dropped), self._forgotten)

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
            network = self._networks.pop(name, None) or _Network(self._trace_id)
            self._networks[name] = network
            network.add(key, batch, joined)
            if len(self._networks) > MAX_NETWORKS:
                del self._networks[next(iter(self._networks))]
                self._forgotten += 1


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
    def __init__(self, trace_id: bytes | None) -> None:
        self._trace_id = None if trace_id is None else np.frombuffer(trace_id, np.uint8)
        self._statistics = Statistics()
        self._reservoir = Reservoir()
        self._timelines = Timelines()
        self._traced: list[Timeline] = []
        self._progress: dict[tuple[str, int], _Progress] = {}
        self._setup_ids: dict[tuple[int, int], int] = {}
        self._sources_seen = self._position = 0

    def add(self, key: tuple[str, int], batch: Batch, plans: Sequence[Inferences]) -> None:
        sequence = np.concatenate([runs.sequence for runs in plans])
        progress = self._progress.get(key) or self._meet(key, batch, int(sequence.min()))
        records = np.zeros(len(sequence), RECORD)
        records["source"] = progress.source_id
        records["warm_up"] = sequence < WARM_UP_INFERENCES
        records["position"] = self._position + sequence - progress.next_sequence
        advance = max(int(sequence.max()) + 1 - progress.next_sequence, 0)
        self._position += advance
        progress.next_sequence += advance

        start_ns, duration_ns, cpu_ns, wait_ns = np.hstack([_times(runs) for runs in plans])
        records["time_ns"] = start_ns + progress.offset_ns
        records["duration_ns"], records["cpu_ns"] = duration_ns, cpu_ns
        clocked_ns = duration_ns * (cpu_ns >= 0)
        off_cpu_ns = (duration_ns - cpu_ns) * (cpu_ns >= 0)
        each = np.stack([np.ones_like(start_ns), duration_ns, clocked_ns, off_cpu_ns, wait_ns])
        order = np.argsort(start_ns, kind="stable")
        running = progress.totals + np.cumsum(np.maximum(each[:, order], 0), axis=1)
        progress.totals = running[:, -1:].copy()
        for name, column in zip(TOTALS, running, strict=True):
            records[name][order] = column

        parts = np.split(records, np.cumsum([len(runs) for runs in plans[:-1]], dtype=int))
        for runs, part in zip(plans, parts, strict=True):
            self._keep(progress, runs, part)

    def snapshot(self) -> NetworkHistory:
        sources = {p.source_id: p.source for p in self._progress.values()}
        samples = self._reservoir.samples(sources)
        (statistics,) = self._statistics.networks()
        return NetworkHistory(statistics, samples, self._timelines.kept(), tuple(self._traced))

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

    def _keep(self, progress: _Progress, runs: Inferences, records: Records) -> None:
        self._statistics.add(runs)
        key = progress.source_id, runs.plan.guid
        known_id = self._setup_ids.pop(key, -1)
        records["warm_up"][0] |= known_id < 0
        setup = self._reservoir.setup(known_id)
        setup_id = known_id if setup else self._reservoir.enrol(setup := Setup.of(runs.plan))
        self._setup_ids[key] = setup_id
        if len(self._setup_ids) > _KNOWN_PLANS:
            del self._setup_ids[next(iter(self._setup_ids))]

        timed = (runs.layer_ns >= 0).any(axis=1) | (not setup.rows)
        timed[list(runs.errors)] = False
        placed = Placed(runs, records, setup, progress.source, timed)
        self._timelines.add(placed)
        if self._trace_id is not None:
            ids = trace_ids(progress.source.process, runs)
            (found,) = np.nonzero((ids == self._trace_id).all(axis=1))
            self._traced += map(placed.timeline, found[: _MAX_TRACED - len(self._traced)].tolist())

        self._reservoir.add(setup_id, records[timed], runs.layer_ns[timed])


def _times(runs: Inferences) -> Column:
    # While a device works, the thread's idle time says nothing of contention.
    on_host = all(workload.device is None for workload in runs.plan.workloads)
    cpu_ns = runs.cpu_ns if on_host else np.full(len(runs), NOT_MEASURED)
    return np.stack([runs.start_ns, np.maximum(runs.duration_ns, 0), cpu_ns, runs.wait_ns])


def _join(parts: Sequence[Inferences]) -> Inferences:
    if len(parts) == 1:
        return parts[0]
    errors, first = {}, 0
    for part in parts:
        errors.update({first + index: error for index, error in part.errors.items()})
        first += len(part)
    columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS}
    return Inferences(plan=parts[0].plan, errors=errors, **columns)
