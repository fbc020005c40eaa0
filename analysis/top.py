"""The last minute of every process, network and layer, second by second: what `top` shows."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ..pipe.model import Batch, Column, Inferences, Plan, Process, Workload
from ..pipe.model.structure import workload_at
from ..pipe.statistics.attribution import OVERHEAD_PARTS, Attribution
from ..pipe.statistics.open_plans import OpenPlans, ends_plans
from ..pipe.statistics.phases import PHASES, by_phase
from ..pipe.statistics.row_costs import Floats

SECONDS = 60
RECENT_SECONDS = 5
"""Rates and mean times are averaged over this many seconds."""
_MAX_NETWORKS = 2048
_MAX_ENDED = 64
"""The most ended networks that are kept. Short-lived processes would fill screen and memory."""

_COUNT, _TOTAL_NS, _FLOPS, _BYTES = range(4)
_SUCCEEDED, _FAILED, _FIRST_PART = range(3)
_FIRST_LAYER = _FIRST_PART + len(OVERHEAD_PARTS)


@dataclass(slots=True)
class _OpenPlan:
    attribution: Attribution
    columns: Column
    """The column of `seconds` that each of the plan's rows adds to."""
    sizes: dict[str, int]
    """Those of its latest inference."""


@dataclass(frozen=True, slots=True)
class _Row:
    """One layer on one backend, as the latest plan that has it describes it."""

    column: int
    workload: Workload
    parent: str | None
    sizes: dict[str, int]


@dataclass(slots=True)
class _NetworkActivity:
    """Counts and totals of one loaded network, for each second of the last minute."""

    process: Process
    name: str
    began: int
    rows: dict[tuple[str, str], _Row] = field(default_factory=dict)
    plans: OpenPlans[_OpenPlan] = field(default_factory=OpenPlans)
    seconds: dict[int, Floats] = field(default_factory=dict)
    """By second: [(count, time, FLOPs, bytes), (successes, failures, each part, each layer)]."""
    ended: int | None = None

    def add(self, runs: Inferences, now: int) -> None:
        plan = self.plans.get(self.process.runtime_id, runs.plan, self._open_plan)
        plan.sizes.update(runs.sizes(-1))
        width = _FIRST_LAYER + len(self.rows)
        if now not in self.seconds:
            self.seconds = {s: sums for s, sums in self.seconds.items() if s >= now - SECONDS}
            self.seconds[now] = np.zeros((4, width))
        elif missing := width - self.seconds[now].shape[1]:
            self.seconds[now] = np.pad(self.seconds[now], ((0, 0), (0, missing)))
        sums, totals = self.seconds[now], plan.attribution.add(runs)
        sums[:_FLOPS, _SUCCEEDED] += totals.inferences, totals.total_ns
        if failed := list(runs.errors):
            sums[:_FLOPS, _FAILED] += len(failed), runs.duration_ns[failed].clip(0).sum()
        for part, ns in totals.overhead_ns.items():
            sums[_TOTAL_NS, _FIRST_PART + OVERHEAD_PARTS.index(part)] += ns
        sums[_COUNT, _FIRST_PART:_FIRST_LAYER] += totals.inferences
        added = totals.calls, totals.time_ns, totals.flops, totals.bytes
        for row, values in zip(sums, added, strict=True):
            np.add.at(row, plan.columns, values)  # two of a plan's rows may share a column
        self.ended = None

    def read(self, now: int, with_layers: bool) -> dict[str, Any]:
        width = _FIRST_LAYER + len(self.rows) * with_layers
        table = np.zeros((SECONDS, 4, width))
        for second, sums in self.seconds.items():
            if now - SECONDS <= second < now:  # the present second is not over
                table[second - now, :, : sums.shape[1]] = sums[:, :width]
        # The second in which it was first seen is short, and may bring a backlog.
        span = min(max(now - self.began - 1, 1), RECENT_SECONDS)
        recent = table[-span:].sum(axis=0)
        return {
            "name": self.name,
            "ended": self.ended is not None,
            "rate": recent[_COUNT, :_FIRST_PART].sum() / span,
            "busy": recent[_TOTAL_NS, :_FIRST_PART].sum() / span / 1e9,
            "failures": int(table[:, _COUNT, _FAILED].sum()),
            "rates": table[:, _COUNT, :_FIRST_PART].sum(axis=1).astype(np.int64).tolist(),
            **_times(table, recent, _SUCCEEDED),
            "layers": list(self._layers(table, recent)) if with_layers else None,
            "overhead": list(_parts(table, recent)) if with_layers else None,
        }

    def _layers(self, table: Floats, recent: Floats) -> Iterator[dict[str, Any]]:
        for row in self.rows.values():
            workload = workload_at(row.workload, row.sizes)
            calls, _, flops, size = recent[:, row.column].tolist()
            yield {
                "name": workload.layer.name,
                "op": workload.layer.op,
                "backend": workload.backend,
                "sources": workload.layer.sources,
                "module": workload.layer.module,
                "parent": row.parent,
                "input_shapes": workload.input_shapes,
                "flops": _mean(calls, flops) if calls else workload.flops,
                "bytes": _mean(calls, size) if calls else workload.bytes,
                "fallbacks": [asdict(fallback) for fallback in workload.fallbacks],
                "share": _share(recent, row.column),
                **_times(table, recent, row.column),
            }

    def _open_plan(self, plan: Plan) -> _OpenPlan:
        """Find the column of each of the plan's rows, adding columns for new layers."""
        names = {workload.guid: workload.layer.name for workload in plan.workloads}
        columns: list[int] = []
        sizes: dict[str, int] = {}
        for workload in plan.workloads:
            key = workload.layer.name, workload.backend
            known = self.rows.get(key)
            columns.append(known.column if known else _FIRST_LAYER + len(self.rows))
            parent = None if workload.parent is None else names.get(workload.parent)
            self.rows[key] = _Row(columns[-1], workload, parent, sizes)
        return _OpenPlan(Attribution(plan), np.array(columns, np.int64), sizes)


class Activity:
    """The sink behind `top`. An inference counts in the second of `clock` in which it arrives."""

    symbolic_plans = True

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._networks: dict[tuple[str, int, str | None], _NetworkActivity] = {}
        """By process, network and phase: a generator's prefill and decode are shown apart."""
        self._dropped = self._evicted_at = 0

    def write(self, batch: Batch) -> None:
        now, runtime_id = int(self._clock()), batch.process.runtime_id
        with self._lock:
            self._dropped += sum(batch.dropped.values())
            for whole in filter(len, batch.inferences):
                network = whole.plan.network
                for phase, runs in by_phase(whole):
                    key = runtime_id, network.guid, phase
                    if key not in self._networks:
                        name = f"{network.name} ({phase})" if phase else network.name
                        self._networks[key] = _NetworkActivity(batch.process, name, now)
                    self._networks[key].add(runs, now)
            if ends_plans(batch):
                self._end(batch, now)
            self._evict(now)

    def close(self) -> None:
        """Do nothing: there is nothing to flush or release."""

    def read(self, opened: str | None = None) -> dict[str, Any]:
        """Return the activity as JSON. Only the network whose id is `opened` has its layers."""
        now = int(self._clock())
        processes: dict[str, dict[str, Any]] = {}
        with self._lock:
            self._evict(now)
            for (runtime_id, guid, phase), network in self._networks.items():
                known, network_id = network.process, f"{runtime_id}/{guid}{phase or ''}"
                process_id = known.instance or runtime_id  # a process may have many services
                process = {"id": process_id, "name": known.name, "pid": known.pid, "networks": []}
                processes.setdefault(process_id, process | {"service": known.service})
                processes[process_id]["networks"].append(
                    {"id": network_id, **network.read(now, network_id == opened)}
                )
            return {"processes": list(processes.values()), "dropped_inferences": self._dropped}

    def _end(self, batch: Batch, now: int) -> None:
        """Let go of the plans that end with this batch, and mark the networks that do."""
        runtime_id, unloaded = batch.process.runtime_id, {n.guid for n in batch.unloaded}
        guids = unloaded | {plan.network.guid for plan in batch.retired}
        if batch.last:
            guids = {guid for owner, guid, _ in self._networks if owner == runtime_id}
        for guid, phase in itertools.product(guids, (None, *PHASES)):
            if network := self._networks.get((runtime_id, guid, phase)):
                network.plans.close_ended(batch)
                if batch.last or guid in unloaded:
                    network.ended = now

    def _evict(self, now: int) -> None:
        """Once a second, forget networks that ended a minute ago or that exceed the limits."""
        if now != self._evicted_at:
            items = self._networks.items()
            running = [item for item in items if item[1].ended is None]
            ended = [
                (key, it) for key, it in items if it.ended is not None and it.ended > now - SECONDS
            ]
            ended.sort(key=lambda item: item[1].ended or 0)
            kept = [*ended[-_MAX_ENDED:], *running]
            self._networks, self._evicted_at = dict(kept[-_MAX_NETWORKS:]), now


def _parts(table: Floats, recent: Floats) -> Iterator[dict[str, Any]]:
    """Yield the parts outside layers that took any time in the last minute."""
    for column, part in enumerate(OVERHEAD_PARTS, _FIRST_PART):
        if table[:, _TOTAL_NS, column].any():
            yield {"name": part, "share": _share(recent, column), **_times(table, recent, column)}


def _share(recent: Floats, column: int) -> float | None:
    whole_ns = recent[_TOTAL_NS, _FIRST_PART:].sum()
    return recent[_TOTAL_NS, column] / whole_ns if whole_ns else None


def _times(table: Floats, recent: Floats, column: int) -> dict[str, Any]:
    """Return the calls and time of the last minute, and a call's mean time lately and by second."""
    seconds = table[:, :_FLOPS, column]
    count, total_ns = seconds.sum(axis=0).tolist()
    return {
        "count": round(count),
        "total_ns": int(total_ns),
        "mean_ns": _mean(*recent[:_FLOPS, column].tolist()),
        "means_ns": [_mean(*second) for second in seconds.tolist()],
    }


def _mean(count: float, total: float) -> int | None:
    return int(total // count) if count and math.isfinite(total) else None
