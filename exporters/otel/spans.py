"""The base class of both span exporters, which samples each process's inferences."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...pipe.fork import restart_after_fork
from ...pipe.model import Batch, Column, Inferences, Plan, Process
from ...pipe.model.inferences import select
from ..metrics import Totals, catalogue
from ..timeline import RowTree, Timeline
from .sampling import Policy, SampledInferences, Sampler
from .trace_cap import TraceCap

Prepared = TypeVar("Prepared")


@dataclass(slots=True)
class _TracedPlan(Generic[Prepared]):
    plan: Plan
    tree: RowTree
    sampler: Sampler
    prepared: Prepared


@dataclass(slots=True)
class _Process(Generic[Prepared]):
    offset_ns: int | None = None
    plans: dict[int, _TracedPlan[Prepared]] = field(default_factory=dict)
    traced_networks: set[int] = field(default_factory=set)


class SpanSink(ABC, Generic[Prepared]):
    """Samples each batch, and hands the chosen inferences to a subclass."""

    symbolic_plans = True

    def __init__(self, policy: Policy, totals: Totals) -> None:
        self._policy, self._totals = policy, totals
        self._reset()
        restart_after_fork(self._reset)

    def _reset(self) -> None:
        self._processes: dict[str, _Process[Prepared]] = {}
        self._cap = TraceCap()

    @abstractmethod
    def _prepare(self, process: Process, plan: Plan) -> Prepared:
        """Work out once what every inference of a plan has in common."""

    @abstractmethod
    def _export(
        self, prepared: Prepared, runs: Inferences, sampled: SampledInferences, offset_ns: int
    ) -> None:
        """Turn the sampled inferences into spans. A timestamp plus `offset_ns` is Unix time."""

    def write(self, batch: Batch) -> None:
        process = self._processes.setdefault(batch.process.runtime_id, _Process())
        if batch.anchor is not None:
            process.offset_ns = batch.anchor.offset_ns
        for runs in filter(len, batch.inferences):
            if process.offset_ns is None:
                # With no clock anchor, assume that the first inferences have only just ended.
                process.offset_ns = time.time_ns() - int(runs.end_ns.max())
            plan = runs.plan
            if (traced := process.plans.get(plan.guid)) is None:
                prepared = self._prepare(batch.process, plan)
                traced = _TracedPlan(plan, RowTree(plan), Sampler(self._policy), prepared)
                process.plans[plan.guid] = traced
            want_first = plan.network.guid not in process.traced_networks
            if sampled := traced.sampler.sample(batch.process, runs, want_first):
                process.traced_networks.add(plan.network.guid)
                self._export_capped(traced, runs, sampled, process.offset_ns)
        for plan in batch.retired:
            process.plans.pop(plan.guid, None)
        for network in batch.unloaded:
            process.traced_networks.discard(network.guid)
            process.plans = {
                guid: traced
                for guid, traced in process.plans.items()
                if traced.plan.network.guid != network.guid
            }
        if batch.last:
            del self._processes[batch.process.runtime_id]

    def _export_capped(
        self,
        traced: _TracedPlan[Prepared],
        runs: Inferences,
        sampled: SampledInferences,
        offset_ns: int,
    ) -> None:
        """Export the inferences that their callers' traces have room for; summarise the rest."""
        if runs.trace_id.any():
            counts = span_counts(traced.tree, runs, sampled)
            if not (fits := self._cap.admit(runs, sampled, counts)).all():
                self._totals.count(catalogue.SPANS_CAPPED, (), int(counts[~fits].sum()))
                for summary in self._cap.summaries(select(runs, sampled.indices[~fits])):
                    self._export(traced.prepared, *summary, offset_ns)
                sampled = sampled[fits]
        if sampled:
            self._export(traced.prepared, runs, sampled, offset_ns)


def span_counts(tree: RowTree, runs: Inferences, sampled: SampledInferences) -> Column:
    """How many spans each sampled inference makes: its own, and those of its rows and parts."""
    counts: Column = 1 + Timeline.of(tree, select(runs, sampled.indices)).shown.sum(axis=1)
    return counts


def count_that_fit(counts: Column, room: float | NDArray[np.float64]) -> int:
    """How many inferences, of `counts` spans each, fit in `room` spans.

    The last one may exceed the room, or a large inference would never be sent.
    """
    return int(np.count_nonzero(counts.cumsum() - counts < room))
