"""The running totals, and the state of each process that gauges are read from."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ...errors import ConfigurationError
from ...pipe.fork import restart_after_fork
from ...pipe.model import Batch, Column, CounterSample, Inferences, Network, Plan
from . import catalogue
from .catalogue import Family
from .plan_series import PlanSeries
from .table import Exemplar, Labels, Reading, Tables, buckets_of

MAX_SERIES = 10_000
DROP_POINTS = ("ring", "queue", "write", "connection", "incomplete")
"""Where an inference's telemetry can be lost: the values of the public `stage` label."""

Watcher = Callable[[], Mapping[Labels, float]]


@dataclass(slots=True)
class _Process:
    """The current state of one process, for gauges. It is dropped when the process leaves."""

    pid: int
    networks: dict[int, Network] = field(default_factory=dict)
    plans: dict[int, PlanSeries] = field(default_factory=dict)
    in_flight: Mapping[int, int] | None = None
    levels: dict[Labels, float] = field(default_factory=dict)


class Totals:
    """The values of every metric, accumulated from batches. Thread-safe."""

    def __init__(self, max_series: int = MAX_SERIES) -> None:
        if max_series < 1:
            raise ConfigurationError(f"max_series must be at least 1, not {max_series}")
        self._max_series = max_series
        self._watchers: list[tuple[Family, Watcher]] = []
        self._start()
        # A child that kept its parent's totals would report them a second time.
        restart_after_fork(self._start)

    def _start(self) -> None:
        self._lock = threading.Lock()
        self.finished = threading.Event()
        self._tables = Tables(self._max_series)
        self._processes: dict[str, _Process] = {}
        self.started_unix_ns = time.time_ns()
        self._tables[catalogue.DROPPED].rows((drop_point,) for drop_point in DROP_POINTS)

    def write(self, batch: Batch) -> None:
        with self._lock:
            runtime_id = batch.process.runtime_id
            process = self._processes.setdefault(runtime_id, _Process(batch.process.pid))
            for network in batch.networks:
                self._load(process, network)
            for plan in batch.plans:
                self._series_of(process, plan)
            for runs in batch.inferences:
                self._series_of(process, runs.plan).add_inferences(runs)
            for sample in batch.counters:
                self._add_counter_sample(process, sample)
            for drop_point, count in batch.dropped.items():
                self._tables[catalogue.DROPPED].add((drop_point,), count)
            if batch.telemetry_cpu_ns:
                self._tables[catalogue.OWN_CPU].add((), max(batch.telemetry_cpu_ns, 0))
            if batch.in_flight is not None:
                process.in_flight = batch.in_flight
            for plan in batch.retired:
                process.plans.pop(plan.guid, None)
            for network in batch.unloaded:
                process.networks.pop(network.guid, None)
                process.plans = {
                    guid: series
                    for guid, series in process.plans.items()
                    if series.plan.network.guid != network.guid
                }
            if batch.last:
                del self._processes[runtime_id]
        for runs in batch.inferences:
            if batch.anchor and len(traced := np.flatnonzero(runs.trace_flags & 1)):
                ids = runs.trace_id[traced], runs.parent_span_id[traced]
                self.add_exemplars(runs, traced, *ids, batch.anchor.offset_ns)

    def close(self) -> None:
        """Set `finished`. The totals can still be read."""
        self.finished.set()

    def count(self, family: Family, labels: Labels, amount: float) -> None:
        """Add to one of the counters of the telemetry's own health."""
        with self._lock:
            self._tables[family].add(labels, amount)

    def watch(self, family: Family, watcher: Watcher) -> None:
        """Register a callback that supplies some of a metric's values at each `read`."""
        self._watchers.append((family, watcher))

    def add_exemplars(
        self,
        runs: Inferences,
        indices: Column,
        trace_ids: NDArray[np.uint8],
        span_ids: NDArray[np.uint8],
        offset_ns: int,
    ) -> None:
        """Store `runs[indices]` as the latency histograms' exemplars. A bucket keeps its latest."""
        times = (catalogue.DURATION, runs.duration_ns), (catalogue.WAIT, runs.wait_ns)
        for family, column in times:
            times_ns = column[indices]
            measured = np.flatnonzero(times_ns >= 0)
            latest = dict(zip(buckets_of(times_ns[measured]).tolist(), measured, strict=True))
            with self._lock:
                table = self._tables[family]
                for bucket, i in latest.items():
                    new = Exemplar(
                        int(times_ns[i]) / 1e9,
                        int(runs.end_ns[indices[i]]) + offset_ns,
                        trace_ids[i].tobytes(),
                        span_ids[i].tobytes(),
                    )
                    # Processes report out of step, and Prometheus refuses an older exemplar.
                    place = table.row((runs.plan.network.name,)), bucket
                    if new.unix_ns >= table.exemplars.get(place, new).unix_ns:
                        table.exemplars[place] = new

    def read(self) -> Sequence[Reading]:
        """A consistent copy of every metric that has a series."""
        present = Tables(self._max_series)
        for family, watcher in self._watchers:
            for labels, value in watcher().items():
                present[family].add(labels, value)
        with self._lock:
            present[catalogue.PROCESSES].set((), len(self._processes))
            for process in self._processes.values():
                _add_gauges(process, present)
            tables = self._tables | present
            for family, table in tables.items():
                if "network" in family.labels or "counter" in family.labels:
                    present[catalogue.SERIES].set((family.name,), len(table))
                    present[catalogue.OVERFLOWED].set((family.name,), table.overflowed)
            tables |= present
            return [tables[family].read() for family in catalogue.FAMILIES if tables.get(family)]

    def _load(self, process: _Process, network: Network) -> None:
        if network.guid not in process.networks and network.load_ns is not None:
            self._tables[catalogue.LOAD].set((network.name,), network.load_ns)
        process.networks[network.guid] = network

    def _series_of(self, process: _Process, plan: Plan) -> PlanSeries:
        if plan.guid not in process.plans:
            self._load(process, plan.network)
            process.plans[plan.guid] = PlanSeries(plan, self._tables)
            if plan.prepare_ns is not None:
                self._tables[catalogue.PREPARE].set((plan.network.name,), plan.prepare_ns)
        return process.plans[plan.guid]

    def _add_counter_sample(self, process: _Process, sample: CounterSample) -> None:
        counter = sample.counter
        core = "" if counter.core is None else str(counter.core)
        labels = (counter.category, counter.name, counter.units or "", counter.device or "", core)
        value = sample.value * counter.multiplier
        if counter.absolute:
            process.levels[labels] = value
        elif 0 <= value < math.inf:  # one bad multiplier would spoil the total for good
            self._tables[catalogue.PIPE_INCREASE].add(labels, value)


def _add_gauges(process: _Process, tables: Tables) -> None:
    """Add one process's current state to the gauges in `tables`."""
    for guid, network in process.networks.items():
        tables[catalogue.LOADED].add((network.name,), 1)
        if process.in_flight is not None:
            tables[catalogue.IN_FLIGHT].add((network.name,), process.in_flight.get(guid, 0))
    for labels, value in process.levels.items():
        tables[catalogue.PIPE_LEVEL].set((*labels, str(process.pid)), value)

    # The plans of a network share its weights, and mostly repeat each other's fallbacks.
    shared: dict[tuple[int, Family, Labels], int] = {}
    for series in process.plans.values():
        network = series.plan.network
        tables[catalogue.PLANS].add((network.name,), 1)
        facts = {(catalogue.FALLBACK_LAYERS, key): n for key, n in series.fallbacks.items()}
        for memory in series.plan.memory:
            labels = (network.name, memory.backend)
            tables[catalogue.WORKING].add(labels, memory.working_bytes)
            facts[catalogue.WEIGHTS, labels] = memory.weight_bytes
        for fact, amount in facts.items():
            key = (network.guid, *fact)
            shared[key] = max(shared.get(key, 0), amount)
    for (_, family, labels), amount in shared.items():
        tables[family].add(labels, amount)
