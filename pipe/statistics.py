"""Lifetime totals and quantiles of every network and layer, cheap enough to be always on."""

import threading
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from .histograms import Histograms
from .model import Batch, Fallback, Inferences, Plan, Workload

_OPEN_PLANS = 256
"""How many of a network's plans keep running sums of their own. The rest are added to the rows."""


@dataclass(frozen=True, slots=True)
class LayerStatistics:
    """One layer on one backend. None stands for what was not measured."""

    name: str
    op: str | None
    backend: str
    sources: tuple[str, ...]
    count: int
    """Executions in inferences that succeeded."""
    measured: int
    """How many of those were timed. A device's sampling passes over the others."""
    total_ns: int | None
    """Of all `count` executions, scaled up from the measured ones."""
    p50_ns: int | None
    p99_ns: int | None
    flops: int | None
    """Of one execution, averaged over input shapes; likewise `bytes`."""
    bytes: int | None
    fallbacks: tuple[Fallback, ...]


@dataclass(frozen=True, slots=True)
class NetworkStatistics:
    """All networks of one name. Times are those of the inferences that succeeded."""

    name: str
    inferences: int
    """Failures included."""
    failures: int
    total_ns: int | None
    p50_ns: int | None
    p99_ns: int | None
    remainder_ns: int | None
    """Time inside inferences that no layer covers."""
    layers: tuple[LayerStatistics, ...]
    """In the order in which they ran."""


class Statistics:
    """A sink that merges plans and processes by name. Quantiles are right to within 1.6%."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._networks: dict[str, _NetworkTally] = {}
        self.dropped_inferences = 0

    def write(self, batch: Batch) -> None:
        for inferences in batch.inferences:
            self.add(inferences)
        with self._lock:
            self.dropped_inferences += sum(batch.dropped.values())
            for plan in batch.retired:
                if tally := self._networks.get(plan.network.name):
                    tally.close_plan(id(plan))

    def add(self, inferences: Inferences) -> None:
        """Count the runs of one plan."""
        name = inferences.plan.network.name
        with self._lock:
            if name not in self._networks:
                self._networks[name] = _NetworkTally()
            self._networks[name].add(inferences)

    def close(self) -> None:
        """Do nothing: the figures stay readable."""

    def networks(self) -> list[NetworkStatistics]:
        """Every network that has run, in the order of their first inferences."""
        with self._lock:
            return [tally.summary(name) for name, tally in self._networks.items()]

    def to_json(self) -> dict[str, Any]:
        """What `run --json` and `report --json` print, ready for `json.dumps`."""
        networks = [asdict(network) for network in self.networks()]
        return {"dropped_inferences": self.dropped_inferences, "networks": networks}


@dataclass(slots=True)
class _Row:
    """The sums of one layer on one backend, over the plans that have been closed."""

    index: int
    rank: tuple[int, ...]
    """Sorts a row that a later plan brought just after the one that ran before it."""
    workload: Workload
    count: int = 0
    measured: int = 0
    measured_ns: int = 0
    flops: int | None = 0
    bytes: int | None = 0

    def add(self, workload: Workload, count: int, measured: int, measured_ns: int) -> None:
        self.count += count
        self.measured += measured
        self.measured_ns += measured_ns
        self.flops = _plus(self.flops, workload.flops, count)
        self.bytes = _plus(self.bytes, workload.bytes, count)

    def summary(self, p50_ns: int | None, p99_ns: int | None) -> LayerStatistics:
        layer = self.workload.layer
        return LayerStatistics(
            name=layer.name,
            op=layer.op,
            backend=self.workload.backend,
            sources=layer.sources,
            count=self.count,
            measured=self.measured,
            total_ns=_mean(self.measured_ns * self.count, self.measured),
            p50_ns=p50_ns,
            p99_ns=p99_ns,
            flops=_mean(self.flops, self.count),
            bytes=_mean(self.bytes, self.count),
            fallbacks=self.workload.fallbacks,
        )


class _PlanTally:
    """Running sums in a plan's own column order, so that a batch needs no look-up by name."""

    def __init__(self, plan: Plan, rows: list[_Row]) -> None:
        self.plan = plan
        self.rows = rows
        self.address = Histograms.address(np.array([row.index for row in rows], np.int64))
        self.count = 0
        self.unmeasured = np.zeros(len(rows), np.int64)
        self.measured_ns = np.zeros(len(rows), np.int64)

    def add_to_rows(self) -> None:
        sums = (self.count - self.unmeasured).tolist(), self.measured_ns.tolist()
        for row, workload, count, ns in zip(self.rows, self.plan.workloads, *sums, strict=True):
            row.add(workload, self.count, count, ns)


class _NetworkTally:
    """The running sums and histograms of all networks of one name."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], _Row] = {}
        self._plans: dict[int, _PlanTally] = {}  # by identity: hashing a plan walks all of it
        self._layers = Histograms()
        self._durations = Histograms()
        self._whole = Histograms.address(np.zeros(1, np.int64))
        self._succeeded = self._failed = self._total_ns = 0

    def add(self, inferences: Inferences) -> None:
        tally = self._plans.get(id(inferences.plan)) or self._open_plan(inferences.plan)
        duration_ns, layer_ns = np.maximum(inferences.duration_ns, 0), inferences.layer_ns
        if inferences.errors:
            failed = list(inferences.errors)
            duration_ns, layer_ns = np.delete(duration_ns, failed), np.delete(layer_ns, failed, 0)
            self._failed += len(failed)
        self._succeeded += len(duration_ns)
        tally.count += len(duration_ns)
        self._total_ns += int(duration_ns.sum())
        self._durations.add(self._whole, duration_ns)

        if layer_ns.min(initial=0) >= 0:
            sums_ns = layer_ns.sum(axis=0)
            self._layers.add(tally.address, layer_ns)
        else:
            layer_ns = layer_ns[layer_ns.max(axis=1) >= 0]  # under sampling, very few
            measured = layer_ns >= 0
            sums_ns = layer_ns.sum(axis=0, where=measured)
            tally.unmeasured += len(duration_ns) - measured.sum(axis=0)
            address = np.broadcast_to(tally.address, layer_ns.shape)
            self._layers.add(address[measured], layer_ns[measured])
        tally.measured_ns += sums_ns

    def close_plan(self, plan_id: int) -> None:
        """Move a plan's sums into the rows, and let go of the plan."""
        if tally := self._plans.pop(plan_id, None):
            tally.add_to_rows()

    def summary(self, name: str) -> NetworkStatistics:
        for plan_id in list(self._plans):
            self.close_plan(plan_id)
        p50_ns, p99_ns = (self._layers.quantile(q, len(self._rows)) for q in (0.5, 0.99))
        rows = sorted(self._rows.values(), key=lambda row: row.rank)
        layers = tuple(row.summary(p50_ns[row.index], p99_ns[row.index]) for row in rows)
        covered_ns = [layer.total_ns for layer in layers if layer.total_ns is not None]
        return NetworkStatistics(
            name=name,
            inferences=self._succeeded + self._failed,
            failures=self._failed,
            total_ns=self._total_ns if self._succeeded else None,
            p50_ns=self._durations.quantile(0.5, 1)[0],
            p99_ns=self._durations.quantile(0.99, 1)[0],
            # A device's rows may overlap the host's, and then add up to more than the whole.
            remainder_ns=max(self._total_ns - sum(covered_ns), 0) if covered_ns else None,
            layers=layers,
        )

    def _open_plan(self, plan: Plan) -> _PlanTally:
        """Start a plan's running sums, creating the rows that are new to the network."""
        if len(self._plans) >= _OPEN_PLANS:
            self.close_plan(next(iter(self._plans)))
        rows: list[_Row] = []
        anchor: tuple[int, ...] = ()
        for workload in plan.workloads:
            key, index = (workload.layer.name, workload.backend), len(self._rows)
            if key in self._rows:
                anchor = self._rows[key].rank
            else:
                self._rows[key] = _Row(index, (*anchor, index), workload)
            rows.append(self._rows[key])
        tally = self._plans[id(plan)] = _PlanTally(plan, rows)
        return tally


def _plus(total: int | None, each: int | None, count: int) -> int | None:
    return None if total is None or each is None else total + each * count


def _mean(total: int | None, count: int) -> int | None:
    return total // count if total is not None and count else None
