"""The last minute of every process, network and layer, second by second: what `top` shows."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ..pipe.model import Batch, Column, Inferences, Plan, Process, Workload

SECONDS = 60
RECENT_SECONDS = 5
"""Rates and mean times are averaged over this many seconds."""
_MAX_NETWORKS = 2048
_MAX_ENDED = 64
"""The most ended networks that are kept. Short-lived processes would fill screen and memory."""
_KNOWN_PLANS = 1024

_COUNT, _TOTAL_NS = 0, 1
_WHOLE, _FAILED, _FIRST_LAYER = 0, 1, 2


@dataclass(slots=True)
class _NetworkActivity:
    """Counts and total times of one loaded network, for each second of the last minute."""

    process: Process
    name: str
    began: int
    rows: dict[tuple[str, str], tuple[int, Workload]] = field(default_factory=dict)
    columns: dict[int, Column] = field(default_factory=dict)
    """By plan guid, the column of `seconds` that each of the plan's workloads adds to."""
    seconds: dict[int, Column] = field(default_factory=dict)
    """By second: [count and total time, (whole inferences, failures, then each layer)]."""
    ended: int | None = None

    def add(self, runs: Inferences, now: int) -> None:
        columns = self.columns.get(runs.plan.guid)
        if columns is None:
            columns = self._assign_columns(runs.plan)
        width = _FIRST_LAYER + len(self.rows)
        if now not in self.seconds:
            self.seconds = {s: sums for s, sums in self.seconds.items() if s >= now - SECONDS}
            self.seconds[now] = np.zeros((2, width), np.int64)
        elif missing := width - self.seconds[now].shape[1]:
            self.seconds[now] = np.pad(self.seconds[now], ((0, 0), (0, missing)))
        sums, measured = self.seconds[now], runs.layer_ns >= 0
        sums[:, _WHOLE] += len(runs), runs.duration_ns.sum()
        sums[_COUNT, _FAILED] += len(runs.errors)
        sums[_COUNT, columns] += measured.sum(axis=0)
        sums[_TOTAL_NS, columns] += runs.layer_ns.sum(axis=0, where=measured)
        self.ended = None

    def read(self, now: int, with_layers: bool) -> dict[str, Any]:
        width = _FIRST_LAYER + len(self.rows) * with_layers
        table = np.zeros((SECONDS, 2, width), np.int64)
        for second, sums in self.seconds.items():
            if now - SECONDS <= second < now:  # the present second is not over
                table[second - now, :, : sums.shape[1]] = sums[:, :width]
        # The second in which it was first seen is short, and may bring a backlog.
        span = min(max(now - self.began - 1, 1), RECENT_SECONDS)
        recent = table[-span:].sum(axis=0)
        return {
            "name": self.name,
            "ended": self.ended is not None,
            "rate": recent[_COUNT, _WHOLE] / span,
            "busy": recent[_TOTAL_NS, _WHOLE] / span / 1e9,
            "failures": int(table[:, _COUNT, _FAILED].sum()),
            "rates": table[:, _COUNT, _WHOLE].tolist(),
            **_mean_times(table, recent, _WHOLE),
            "layers": list(self._layers(table, recent)) if with_layers else None,
        }

    def _layers(self, table: Column, recent: Column) -> Iterator[dict[str, Any]]:
        whole_ns = recent[_TOTAL_NS, _FIRST_LAYER:].sum()
        for column, workload in self.rows.values():
            yield {
                "name": workload.layer.name,
                "op": workload.layer.op,
                "backend": workload.backend,
                "sources": workload.layer.sources,
                "input_shapes": workload.input_shapes,
                "flops": workload.flops,
                "bytes": workload.bytes,
                "fallbacks": [asdict(fallback) for fallback in workload.fallbacks],
                "share": recent[_TOTAL_NS, column] / whole_ns if whole_ns else None,
                **_mean_times(table, recent, column),
            }

    def _assign_columns(self, plan: Plan) -> Column:
        """Return the column of each of the plan's workloads, adding columns for new layers."""
        if len(self.columns) >= _KNOWN_PLANS:
            del self.columns[next(iter(self.columns))]
        places = []
        for workload in plan.workloads:
            key = workload.layer.name, workload.backend
            places.append(self.rows.get(key, (_FIRST_LAYER + len(self.rows),))[0])
            self.rows[key] = places[-1], workload
        self.columns[plan.guid] = np.array(places, np.int64)
        return self.columns[plan.guid]


class Activity:
    """The sink behind `top`. An inference counts in the second of `clock` in which it arrives."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._networks: dict[tuple[str, int], _NetworkActivity] = {}
        self._dropped = self._evicted_at = 0

    def write(self, batch: Batch) -> None:
        now, runtime_id = int(self._clock()), batch.process.runtime_id
        with self._lock:
            self._dropped += sum(batch.dropped.values())
            for runs in batch.inferences:
                key = runtime_id, runs.plan.network.guid
                if key not in self._networks:
                    self._networks[key] = _NetworkActivity(
                        batch.process, runs.plan.network.name, now
                    )
                self._networks[key].add(runs, now)
            gone = [(runtime_id, network.guid) for network in batch.unloaded]
            if batch.last:
                gone = [key for key in self._networks if key[0] == runtime_id]
            for key in self._networks.keys() & gone:
                self._networks[key].ended = now
            self._evict(now)

    def close(self) -> None:
        """Do nothing: there is nothing to flush or release."""

    def read(self, opened: str | None = None) -> dict[str, Any]:
        """Return the activity as JSON. Only the network whose id is `opened` has its layers."""
        now = int(self._clock())
        processes: dict[str, dict[str, Any]] = {}
        with self._lock:
            self._evict(now)
            for (runtime_id, guid), network in self._networks.items():
                known, network_id = network.process, f"{runtime_id}/{guid}"
                process = {"id": runtime_id, "name": known.name, "pid": known.pid, "networks": []}
                processes.setdefault(runtime_id, process)["networks"].append(
                    {"id": network_id, **network.read(now, network_id == opened)}
                )
            return {"processes": list(processes.values()), "dropped_inferences": self._dropped}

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


def _mean_times(table: Column, recent: Column, column: int) -> dict[str, Any]:
    def mean(count: int, total_ns: int) -> int | None:
        return total_ns // count if count else None

    return {
        "mean_ns": mean(*recent[:, column].tolist()),
        "means_ns": [mean(*second) for second in table[:, :, column].tolist()],
    }
