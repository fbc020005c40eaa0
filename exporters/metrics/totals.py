"""The running totals of every metric."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from ...errors import ConfigurationError
from ...pipe.fork import restart_after_fork
from ...pipe.model import Batch, Column, CounterSample, Inferences, Network, Plan, Process
from . import catalogue
from .catalogue import Family
from .gauges import Source, add_gauges
from .plan_series import PlanSeries
from .table import Exemplar, Labels, Reading, Tables, buckets_of

MAX_SERIES = 10_000
DROP_POINTS = ("ring", "queue", "write", "connection", "incomplete")
"""Where an inference's telemetry can be lost: the values of the public `stage` label."""

MAX_COUNTED = 8192
"""So many loads and plans are remembered, because a process that reconnects sends them again."""

Watcher = Callable[[], Mapping[Labels, float]]
Follower = Callable[[Process], AbstractContextManager["Totals"]]


class Totals:
    """The values of every metric, accumulated from batches. Thread-safe."""

    def __init__(self, max_series: int = MAX_SERIES) -> None:
        if max_series < 1:
            raise ConfigurationError(f"max_series must be at least 1, not {max_series}")
        self.max_series = max_series
        self._watchers: list[tuple[Family, Watcher]] = []
        self._followers: tuple[Follower, ...] = ()
        self._start()
        # A child that kept its parent's totals would report them a second time.
        restart_after_fork(self._start)

    def _start(self) -> None:
        self._lock = threading.Lock()
        self.finished = threading.Event()
        self._tables = Tables(self.max_series)
        self._sources: dict[str, Source] = {}
        self._counted: OrderedDict[tuple[str, int], None] = OrderedDict()
        self.started_unix_ns = time.time_ns()
        self._tables[catalogue.DROPPED].rows((drop_point,) for drop_point in DROP_POINTS)

    def write(self, batch: Batch) -> None:
        with self._lock:
            self._add(batch)
        for follower in self._followers:
            with follower(batch.process) as totals:
                totals.write(batch)
        for runs in batch.inferences:
            if batch.anchor and len(traced := np.flatnonzero(runs.trace_flags & 1)):
                ids = runs.trace_id[traced], runs.parent_span_id[traced]
                self._keep_exemplars(batch.process, runs, traced, *ids, batch.anchor.offset_ns)

    @property
    def idle(self) -> bool:
        """Whether no process is reporting now."""
        return not self._sources

    def knows(self, process: Process) -> bool:
        return process.runtime_id in self._sources

    def follow(self, follower: Follower) -> None:
        """From now on, also add each batch and exemplar to the totals that `follower` lends."""
        self._followers = (*self._followers, follower)

    def unfollow(self, follower: Follower) -> None:
        self._followers = tuple(each for each in self._followers if each != follower)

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
        process: Process,
        runs: Inferences,
        indices: Column,
        trace_ids: NDArray[np.uint8],
        span_ids: NDArray[np.uint8],
        offset_ns: int,
    ) -> None:
        """Store `runs[indices]` as the latency histograms' exemplars. A bucket keeps its latest."""
        self._keep_exemplars(process, runs, indices, trace_ids, span_ids, offset_ns)
        for follower in self._followers:
            with follower(process) as totals:
                totals.add_exemplars(process, runs, indices, trace_ids, span_ids, offset_ns)

    def _keep_exemplars(
        self,
        process: Process,
        runs: Inferences,
        indices: Column,
        trace_ids: NDArray[np.uint8],
        span_ids: NDArray[np.uint8],
        offset_ns: int,
    ) -> None:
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
                    place = table.row((process.service, runs.plan.network.name)), bucket
                    if new.unix_ns >= table.exemplars.get(place, new).unix_ns:
                        table.exemplars[place] = new

    def read(self) -> Sequence[Reading]:
        """A consistent copy of every metric that has a series."""
        present = Tables(self.max_series)
        for family, watcher in self._watchers:
            for labels, value in watcher().items():
                present[family].add(labels, value)
        with self._lock:
            add_gauges(self._sources.values(), present)
            tables = self._tables | present
            for family, table in tables.items():
                if "service" in family.labels:
                    present[catalogue.SERIES].set((family.name,), len(table))
                    present[catalogue.OVERFLOWED].set((family.name,), table.overflowed)
            tables |= present
            return [tables[family].read() for family in catalogue.FAMILIES if tables.get(family)]

    def _add(self, batch: Batch) -> None:
        source = self._sources.setdefault(batch.process.runtime_id, Source(batch.process))
        for network in batch.networks:
            self._load(source, network)
        for plan in batch.plans:
            self._series_of(source, plan)
        for runs in batch.inferences:
            self._series_of(source, runs.plan).add_inferences(runs)
        for sample in batch.counters:
            self._add_counter_sample(source, sample)
        for drop_point, count in batch.dropped.items():
            self._tables[catalogue.DROPPED].add((drop_point,), count)
        if batch.telemetry_cpu_ns:
            self._tables[catalogue.OWN_CPU].add((), max(batch.telemetry_cpu_ns, 0))
        if batch.in_flight is not None:
            source.in_flight = batch.in_flight
        source.forget_ended(batch)
        if batch.last:
            del self._sources[batch.process.runtime_id]

    def _load(self, source: Source, network: Network) -> None:
        if network.guid not in source.networks:
            labels = (source.process.service, network.name)
            if network.load_ns is not None:
                self._tables[catalogue.LOAD].set(labels, network.load_ns)
            self._add_preparation(source, network, (*labels, "load"))
        source.networks[network.guid] = network

    def _series_of(self, source: Source, plan: Plan) -> PlanSeries:
        if plan.guid not in source.plans:
            self._load(source, plan.network)
            labels = (source.process.service, plan.network.name)
            source.plans[plan.guid] = PlanSeries(source.process.service, plan, self._tables)
            if plan.prepare_ns is not None:
                self._tables[catalogue.PREPARE].set(labels, plan.prepare_ns)
            self._add_preparation(source, plan, (*labels, "plan"))
        return source.plans[plan.guid]

    def _add_preparation(self, source: Source, item: Network | Plan, labels: Labels) -> None:
        """Show the parts of a load or of a plan, and count its cache lookups once."""
        if item.preparation is None:
            return
        self._tables[catalogue.PREPARATION].reset(labels)
        for part, time_ns in item.preparation.parts_ns:
            self._tables[catalogue.PREPARATION].set((*labels, part), time_ns)
        if (key := (source.process.runtime_id, item.guid)) in self._counted:
            return
        self._counted[key] = None
        if len(self._counted) > MAX_COUNTED:
            self._counted.popitem(last=False)
        for cache, hits, misses in item.preparation.caches:
            self._tables[catalogue.CACHE_LOOKUPS].add((*labels, cache, "hit"), max(hits, 0))
            self._tables[catalogue.CACHE_LOOKUPS].add((*labels, cache, "miss"), max(misses, 0))

    def _add_counter_sample(self, source: Source, sample: CounterSample) -> None:
        counter = sample.counter
        core = "" if counter.core is None else str(counter.core)
        names = counter.category, counter.name, counter.units or "", counter.device or ""
        labels = (source.process.service, *names, core)
        value = sample.value * counter.multiplier
        if counter.absolute:
            source.levels[labels] = value
        elif 0 <= value < math.inf:  # one bad multiplier would spoil the total for good
            self._tables[catalogue.PIPE_INCREASE].add(labels, value)
