"""Lifetime totals and quantiles of every network and layer, cheap enough to be always on."""

import math
import threading
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ..model import Batch, Column, Fact, Inferences, Network, Plan, Workload
from ..model.facts import MAX_FACTS, SAMPLED
from ..model.inferences import reason_of
from ..model.structure import ENQUEUE, WHY_NO_LAYERS
from .attribution import OVERHEAD_PARTS, Attribution, successful
from .histograms import Histograms
from .open_plans import OpenPlans, ends_plans
from .phases import PHASES, by_phase
from .row_costs import Floats
from .summary import (
    ErrorStatistics,
    FactStatistics,
    LayerStatistics,
    LoadStatistics,
    NetworkStatistics,
)

_TIME, _CALLS, _MEASURED, _FLOPS, _BYTES, _UNATTRIBUTED = range(6)
_ORDINARY, _SAMPLED = range(2)
_MAX_ERROR_KINDS = 16


class Statistics:
    """A sink that merges plans and processes by name. Quantiles are right to within 1.6%."""

    symbolic_plans = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._networks: dict[str, _NetworkTally] = {}
        self.dropped_inferences = 0

    def write(self, batch: Batch) -> None:
        for inferences in batch.inferences:
            self.add(inferences, batch.process.runtime_id)
        with self._lock:
            self.dropped_inferences += sum(batch.dropped.values())
        if ends_plans(batch):
            self.end(batch)

    def add(self, inferences: Inferences, runtime_id: str = "") -> None:
        """Count the runs of one plan. Each process's runs are attributed apart."""
        name = inferences.plan.network.name
        with self._lock:
            if name not in self._networks:
                self._networks[name] = _NetworkTally()
            tally = self._networks[name]
            tally.add(inferences, runtime_id)
            for phase, runs in by_phase(inferences):
                if phase:
                    tally.phases[phase].add(runs, runtime_id)

    def retire(self, plan: Plan, runtime_id: str = "") -> None:
        """Let go of a plan that will not run again. Its figures stay."""
        with self._lock:
            if tally := self._networks.get(plan.network.name):
                for each in (tally, *tally.phases.values()):
                    each.plans.close(runtime_id, plan)

    def end(self, batch: Batch) -> None:
        """Let go of all the plans that end with this batch."""
        with self._lock:
            for tally in self._networks.values():
                for each in (tally, *tally.phases.values()):
                    each.plans.close_ended(batch)

    def close(self) -> None:
        """Do nothing: the figures stay readable."""

    def networks(self) -> list[NetworkStatistics]:
        """Every network that has run, in the order of their first inferences."""
        with self._lock:
            return [
                replace(tally.summary(name), omitted=tally.omitted_by_reason())
                for name, tally in self._networks.items()
            ]

    def to_json(self) -> dict[str, Any]:
        """What `run --json` and `report --json` print, ready for `json.dumps`."""
        networks = [asdict(network) for network in self.networks()]
        return {"dropped_inferences": self.dropped_inferences, "networks": networks}


@dataclass(frozen=True, slots=True)
class _Row:
    """One layer on one backend."""

    index: int
    rank: tuple[int, ...]
    """Sorts a row that a later plan brought just after the one that ran before it."""
    workload: Workload
    parent: str | None

    def summary(self, sums: list[float], p50_ns: int | None, p99_ns: int | None) -> LayerStatistics:
        layer, calls = self.workload.layer, sums[_CALLS]
        flops, size = (
            _mean(total, calls) if calls else fixed
            for total, fixed in (
                (sums[_FLOPS], self.workload.flops),
                (sums[_BYTES], self.workload.bytes),
            )
        )
        return LayerStatistics(
            name=layer.name,
            op=layer.op,
            backend=self.workload.backend,
            sources=layer.sources,
            count=round(calls + sums[_UNATTRIBUTED]),
            measured=round(sums[_MEASURED]),
            total_ns=round(sums[_TIME]) if calls else None,
            p50_ns=p50_ns,
            p99_ns=p99_ns,
            flops=flops,
            bytes=size,
            fallbacks=self.workload.fallbacks,
            module=layer.module,
            parent=self.parent,
            enqueue_only=self.workload.device == ENQUEUE,
        )


@dataclass(frozen=True, slots=True)
class _OpenPlan:
    """Where a plan's rows stand among the network's, so that a batch needs no look-up by name."""

    attribution: Attribution
    rows: Column
    address: np.typing.NDArray[np.unsignedinteger]


@dataclass(slots=True)
class _FactTally:
    measured: int = 0
    total: float = 0.0
    most: int = 0

    def add(self, column: Column) -> None:
        values = column[column >= 0]
        self.measured += len(values)
        self.total += float(values.sum(dtype=np.float64))
        self.most = int(values.max(initial=self.most))

    def summary(self, fact: Fact) -> FactStatistics:
        values = {"sum": round(self.total), "mean": self.total / self.measured, "max": self.most}
        return FactStatistics(fact.unit, fact.combine, self.measured, values[fact.combine])


class _NetworkTally:
    """The running sums and histograms of all networks of one name."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], _Row] = {}
        self._sums = np.zeros((0, 6))
        self.plans: OpenPlans[_OpenPlan] = OpenPlans()
        self.phases: dict[str, _NetworkTally] = defaultdict(_NetworkTally)
        self._layers, self._durations = Histograms(), Histograms()
        self._kinds = Histograms.address(np.array([_ORDINARY, _SAMPLED]))
        self._overhead_ns: Counter[str] = Counter()
        self._facts: dict[Fact, _FactTally] = {}
        self._load: LoadStatistics | None = None
        self._why_no_layers: str | None = None
        self._errors: Counter[tuple[str, str | None, str | None]] = Counter()
        self._omitted: tuple[tuple[str, str], ...] = ()
        self._succeeded = self._failed = self._total_ns = 0

    def add(self, runs: Inferences, runtime_id: str) -> None:
        plan = self.plans.get(runtime_id, runs.plan, self._open_plan)
        self._add_failures(runs)
        runs, waiting = successful(runs), plan.attribution.waiting
        totals = plan.attribution.add(runs)
        self._succeeded += totals.inferences
        self._total_ns += totals.total_ns
        self._overhead_ns.update(totals.overhead_ns)
        unattributed = np.full(len(plan.rows), plan.attribution.waiting - waiting)
        added = totals.time_ns, totals.calls, totals.measured, totals.flops, totals.bytes
        np.add.at(self._sums, plan.rows, np.column_stack([*added, unattributed]))
        self._add_to_histograms(plan, runs)
        for fact, column in runs.all_facts.items():
            if fact in self._facts or len(self._facts) < MAX_FACTS:
                self._facts.setdefault(fact, _FactTally()).add(column)

    def _add_failures(self, runs: Inferences) -> None:
        self._failed += len(runs.errors)
        for index, error in runs.errors.items():
            unfinished = runs.layer_ns[index] < 0
            row = int(unfinished.argmax()) if unfinished.any() and not unfinished.all() else None
            layer = None if row is None else runs.plan.workloads[row].layer.name
            key = str(error), layer, reason_of(error) or None
            self._errors[key] = self._errors.pop(key, 0) + 1
            if len(self._errors) > _MAX_ERROR_KINDS:
                del self._errors[next(iter(self._errors))]

    def _add_to_histograms(self, plan: _OpenPlan, runs: Inferences) -> None:
        kinds = self._kinds[np.where(runs.fact(SAMPLED) > 0, _SAMPLED, _ORDINARY)]
        self._durations.add(kinds, np.maximum(runs.duration_ns, 0))
        if runs.layer_calls is None and runs.layer_ns.min(initial=0) >= 0:
            self._layers.add(plan.address, runs.layer_ns)
            return
        ran = runs.layer_ns >= 0
        if runs.layer_calls is not None:
            ran &= runs.layer_calls > 0
        self._layers.add(np.broadcast_to(plan.address, ran.shape)[ran], runs.layer_ns[ran])

    def summary(self, name: str) -> NetworkStatistics:
        p50_ns, p99_ns = (self._layers.quantile(q, len(self._rows)) for q in (0.5, 0.99))
        rounded = self._sums.copy()
        rounded[:, _TIME] = _rounded_together(rounded[:, _TIME])
        sums = rounded.tolist()
        layers = tuple(
            row.summary(sums[row.index], p50_ns[row.index], p99_ns[row.index])
            for row in sorted(self._rows.values(), key=lambda row: row.rank)
        )
        covered_ns = [layer.total_ns for layer in layers if layer.total_ns is not None]
        return NetworkStatistics(
            name=name,
            inferences=self._succeeded + self._failed,
            failures=self._failed,
            total_ns=self._total_ns if self._succeeded else None,
            p50_ns=self._latency_ns(0.5),
            p99_ns=self._latency_ns(0.99),
            # A device's rows may overlap the host's, and then add up to more than the whole.
            remainder_ns=max(self._total_ns - sum(covered_ns), 0) if covered_ns else None,
            layers=layers,
            overhead_ns={part: self._overhead_ns.get(part) for part in OVERHEAD_PARTS},
            facts={fact.name: x.summary(fact) for fact, x in self._facts.items() if x.measured},
            load=self._load,
            layers_not_timed=None if layers else self._why_no_layers,
            phases={p: self.phases[p].summary(name) for p in PHASES if p in self.phases},
            errors=tuple(ErrorStatistics(*key, n) for key, n in self._errors.most_common()),
        )

    def omitted_by_reason(self) -> dict[str, list[str]]:
        nodes = defaultdict(list)
        for node, reason in self._omitted:
            nodes[reason].append(node)
        return dict(nodes)

    def _latency_ns(self, fraction: float) -> int | None:
        ordinary, sampled = self._durations.quantile(fraction, 2)
        return sampled if ordinary is None else ordinary

    def _open_plan(self, plan: Plan) -> _OpenPlan:
        """Find a plan's rows, creating those that are new to the network."""
        self._load = _load_of(plan.network) or self._load
        self._omitted = plan.network.omitted
        self._why_no_layers = dict(plan.network.settings).get(WHY_NO_LAYERS, self._why_no_layers)
        names = {workload.guid: workload.layer.name for workload in plan.workloads}
        indices: list[int] = []
        anchor: tuple[int, ...] = ()
        for workload in plan.workloads:
            key, index = (workload.layer.name, workload.backend), len(self._rows)
            if key in self._rows:
                anchor = self._rows[key].rank
            else:
                parent = None if workload.parent is None else names.get(workload.parent)
                self._rows[key] = _Row(index, (*anchor, index), workload, parent)
            indices.append(self._rows[key].index)
        if new_rows := len(self._rows) - len(self._sums):
            self._sums = np.pad(self._sums, ((0, new_rows), (0, 0)))
        rows = np.array(indices, np.int64)
        return _OpenPlan(Attribution(plan), rows, Histograms.address(rows))


def _load_of(network: Network) -> LoadStatistics | None:
    if network.load_ns is None:
        return None
    if (parts := network.preparation) is None:
        return LoadStatistics(network.load_ns, {}, {})
    caches = {name: {"hits": hits, "misses": misses} for name, hits, misses in parts.caches}
    return LoadStatistics(network.load_ns, dict(parts.parts_ns), caches)


def _rounded_together(values: Floats) -> Floats:
    """Whole numbers whose sum is the rounded sum, so rows never add up to more than the calls."""
    fractions, wholes = np.modf(values)
    return np.asarray(wholes + np.diff(np.rint(np.cumsum(fractions)), prepend=0))


def _mean(total: float, count: float) -> int | None:
    return int(total // count) if math.isfinite(total) else None
