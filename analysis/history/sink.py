"""The sink behind explain, diff and the report: every network's past, in bounded memory."""

import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from ...pipe.model import Batch, Inferences
from ...pipe.model.inferences import concatenate
from ...pipe.statistics.open_plans import ends_plans
from .network_state import NetworkHistory, NetworkState
from .recent import RecentRuns, cells
from .time_range import TimeRange
from .timelines import MAX_KEPT, InferenceQuery, Timeline

MAX_NETWORKS = 128
"""Past this, the network that has been silent the longest is forgotten."""

_PENDING_CELLS = 1 << 16
_PENDING_RUNS = 1024


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The history at one moment. Later writes to the sink do not change it."""

    networks: tuple[NetworkHistory, ...]
    dropped: dict[str, int]
    forgotten_networks: int
    profiler_cpu_ns: int | None
    """The CPU time of the sources' telemetry threads, if they report it."""

    def during(self, span: TimeRange) -> "Snapshot":
        """Return the samples and timelines of a range. `statistics` stay those of all time."""
        networks = (
            replace(
                network,
                samples=network.samples[span.holds(network.samples.column("time_ns"))],
                with_untimed=network.calls[span.holds(network.calls.column("time_ns"))],
                timelines=tuple(t for t in network.timelines if span.holds(t.time_ns)),
                found=tuple(t for t in network.found if span.holds(t.time_ns)),
            )
            for network in self.networks
        )
        return replace(self, networks=tuple(n for n in networks if len(n.calls)))


class History:
    """A sink that keeps every network's statistics, samples and timelines in bounded memory.

    Batches are buffered and processed in bulk, so that small ones cost no more than large ones.
    Inferences that match `query` are kept however long ago they ran.
    """

    symbolic_plans = True
    is_replaying = False
    """Whether it has yet to catch up with the present."""

    def __init__(self, query: InferenceQuery | None = None) -> None:
        self._query = query
        self._recent = RecentRuns()
        self._profiler_cpu_ns: int | None = None
        self._lock = threading.Lock()
        self._networks: dict[str, NetworkState] = {}
        self._pending: list[tuple[Batch, Inferences]] = []
        self._pending_cells = self._forgotten = 0
        self._dropped: Counter[str] = Counter()

    def write(self, batch: Batch) -> None:
        with self._lock:
            if batch.dropped:
                self._dropped.update(batch.dropped)
            if batch.telemetry_cpu_ns is not None:
                self._profiler_cpu_ns = (self._profiler_cpu_ns or 0) + batch.telemetry_cpu_ns
            for runs in filter(len, batch.inferences):
                self._pending.append((batch, runs))
                self._pending_cells += cells(runs)
            if ends_plans(batch):  # which must follow the inferences that are held back
                self._process_pending()
                for network in self._networks.values():
                    network.statistics.end(batch)
            elif self._pending_cells > _PENDING_CELLS or len(self._pending) > _PENDING_RUNS:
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
            network = self._networks.pop(name, None) or NetworkState()
            self._networks[name] = network
            for positioned in network.add(batch, joined):
                if self._query and len(network.found) < MAX_KEPT:
                    network.found += self._query.find_in(positioned)
                self._recent.add(positioned)
            if len(self._networks) > MAX_NETWORKS:
                del self._networks[next(iter(self._networks))]
                self._forgotten += 1
