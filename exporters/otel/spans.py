"""What both ways of exporting spans share: each process's clock, samplers and first inferences."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...pipe.fork import restart_after_fork
from ...pipe.model import Batch, Column, Inferences, Plan, Process
from .sampling import Picks, Policy, Sampler

Prepared = TypeVar("Prepared")


@dataclass(slots=True)
class _Traced(Generic[Prepared]):
    plan: Plan
    sampler: Sampler
    prepared: Prepared


@dataclass(slots=True)
class _Process(Generic[Prepared]):
    offset_ns: int | None = None
    plans: dict[int, _Traced[Prepared]] = field(default_factory=dict)
    shown_networks: set[int] = field(default_factory=set)


class SpanSink(ABC, Generic[Prepared]):
    """Samples each batch, and hands the chosen inferences to a subclass."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._forget()
        restart_after_fork(self._forget)

    def _forget(self) -> None:
        self._processes: dict[str, _Process[Prepared]] = {}

    @abstractmethod
    def _prepare(self, process: Process, plan: Plan) -> Prepared:
        """Work out once what every inference of a plan has in common."""

    @abstractmethod
    def _export(self, prepared: Prepared, runs: Inferences, picks: Picks, offset_ns: int) -> None:
        """Turn the picks into spans. A stamp plus `offset_ns` is Unix time."""

    def write(self, batch: Batch) -> None:
        process = self._processes.setdefault(batch.process.runtime_id, _Process())
        if batch.anchor is not None:
            process.offset_ns = batch.anchor.offset_ns
        for runs in filter(len, batch.inferences):
            if process.offset_ns is None:
                # With no word of wall time, the first news is taken to be fresh.
                process.offset_ns = time.time_ns() - int(runs.end_ns.max())
            plan = runs.plan
            if (traced := process.plans.get(plan.guid)) is None:
                traced = _Traced(plan, Sampler(self._policy), self._prepare(batch.process, plan))
                process.plans[plan.guid] = traced
            want_first = plan.network.guid not in process.shown_networks
            if picks := traced.sampler.pick(batch.process, runs, want_first):
                process.shown_networks.add(plan.network.guid)
                self._export(traced.prepared, runs, picks, process.offset_ns)
        for plan in batch.retired:
            process.plans.pop(plan.guid, None)
        for network in batch.unloaded:
            process.shown_networks.discard(network.guid)
            process.plans = {
                guid: traced
                for guid, traced in process.plans.items()
                if traced.plan.network.guid != network.guid
            }
        if batch.last:
            del self._processes[batch.process.runtime_id]


def span_counts(runs: Inferences, picks: Picks) -> Column:
    """How many spans each pick makes: its own, and one for each layer that was timed."""
    counts: Column = 1 + (runs.layer_ns[picks.indices] >= 0).sum(axis=1)
    return counts


def fitting(counts: Column, room: float | NDArray[np.float64]) -> int:
    """How many whole inferences to take. The last may overdraw, or a large one would never go."""
    return int(np.count_nonzero(counts.cumsum() - counts < room))
