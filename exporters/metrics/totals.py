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
from .plan_series import Ledger
from .table import Exemplar, Labels, Reading, Tables, buckets_of

MAX_SERIES = 10_000
STAGES = ("ring", "queue", "write", "connection", "incomplete")

Watcher = Callable[[], Mapping[Labels, float]]


@dataclass(slots=True)
class _Process:
    """What is true of a process now. It is forgotten when the process leaves; totals are not."""

    pid: int
    networks: dict[int, Network] = field(default_factory=dict)
    ledgers: dict[int, Ledger] = field(default_factory=dict)
    in_flight: Mapping[int, int] | None = None
    levels: dict[Labels, float] = field(default_factory=dict)


class Totals:
    """Any thread may write to it or read it."""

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
        self._tables[catalogue.DROPPED].rows((stage,) for stage in STAGES)

    def write(self, batch: Batch) -> None:
        with self._lock:
            runtime_id = batch.process.runtime_id
            process = self._processes.setdefault(runtime_id, _Process(batch.process.pid))
            for network in batch.networks:
                self._load(process, network)
            for plan in batch.plans:
                self._ledger(process, plan)
            for runs in batch.inferences:
                self._ledger(process, runs.plan).charge(runs)
            for sample in batch.counters:
                self._sample(process, sample)
            for stage, count in batch.dropped.items():
                self._tables[catalogue.DROPPED].add((stage,), count)
            if batch.telemetry_cpu_ns:
                self._tables[catalogue.OWN_CPU].add((), max(batch.telemetry_cpu_ns, 0))
            if batch.in_flight is not None:
                process.in_flight = batch.in_flight
            for plan in batch.retired:
                process.ledgers.pop(plan.guid, None)
            for network in batch.unloaded:
                process.networks.pop(network.guid, None)
                process.ledgers = {
                    guid: ledger
                    for guid, ledger in process.ledgers.items()
                    if ledger.plan.network.guid != network.guid
                }
            if batch.last:
                del self._processes[runtime_id]
        for runs in batch.inferences:
            if batch.anchor and len(traced := np.flatnonzero(runs.trace_flags & 1)):
                ids = runs.trace_id[traced], runs.parent_span_id[traced]
                self.exemplify(runs, traced, *ids, batch.anchor.offset_ns)

    def close(self) -> None:
        """The totals can still be read."""
        self.finished.set()

    def count(self, family: Family, labels: Labels, amount: float) -> None:
        """Add to one of the counters of the telemetry's own health."""
        with self._lock:
            self._tables[family].add(labels, amount)

    def watch(self, family: Family, watcher: Watcher) -> None:
        """Have some of a metric's values asked for at each reading."""
        self._watchers.append((family, watcher))

    def exemplify(
        self,
        runs: Inferences,
        indices: Column,
        trace_ids: NDArray[np.uint8],
        span_ids: NDArray[np.uint8],
        offset_ns: int,
    ) -> None:
        """Point the latency buckets at the traces of `runs[indices]`; the latest in each stays."""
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

    def _ledger(self, process: _Process, plan: Plan) -> Ledger:
        if plan.guid not in process.ledgers:
            self._load(process, plan.network)
            process.ledgers[plan.guid] = Ledger(plan, self._tables)
            if plan.prepare_ns is not None:
                self._tables[catalogue.PREPARE].set((plan.network.name,), plan.prepare_ns)
        return process.ledgers[plan.guid]

    def _sample(self, process: _Process, sample: CounterSample) -> None:
        counter = sample.counter
        core = "" if counter.core is None else str(counter.core)
        labels = (counter.category, counter.name, counter.units or "", counter.device or "", core)
        value = sample.value * counter.multiplier
        if counter.absolute:
            process.levels[labels] = value
        elif 0 <= value < math.inf:  # one bad multiplier would spoil the total for good
            self._tables[catalogue.PIPE_INCREASE].add(labels, value)


def _add_gauges(process: _Process, tables: Tables) -> None:
    for guid, network in process.networks.items():
        tables[catalogue.LOADED].add((network.name,), 1)
        if process.in_flight is not None:
            tables[catalogue.IN_FLIGHT].add((network.name,), process.in_flight.get(guid, 0))
    for labels, value in process.levels.items():
        tables[catalogue.PIPE_LEVEL].set((*labels, str(process.pid)), value)

    # The plans of a network share its weights, and mostly repeat each other's fallbacks.
    shared: dict[tuple[int, Family, Labels], int] = {}
    for ledger in process.ledgers.values():
        network = ledger.plan.network
        tables[catalogue.PLANS].add((network.name,), 1)
        facts = {(catalogue.FALLBACK_LAYERS, key): n for key, n in ledger.fallbacks.items()}
        for memory in ledger.plan.memory:
            labels = (network.name, memory.backend)
            tables[catalogue.WORKING].add(labels, memory.working_bytes)
            facts[catalogue.WEIGHTS, labels] = memory.weight_bytes
        for fact, amount in facts.items():
            key = (network.guid, *fact)
            shared[key] = max(shared.get(key, 0), amount)
    for (_, family, labels), amount in shared.items():
        tables[family].add(labels, amount)
