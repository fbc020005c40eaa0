"""Adds a plan's inferences to its metric series, a batch at a time."""

from collections import Counter

import numpy as np

from ...pipe.model import Column, Inferences, Plan, Workload, facts
from ...pipe.statistics import Attribution, Totals
from ...pipe.statistics.phases import PHASES
from . import catalogue
from .table import Labels, Tables

HOST = "host"
"""The `device` of a layer that the calling thread timed."""
UNKNOWN = "unknown"
STAND_INS = 256
"""How many recent durations are kept to stand in for those of sampled inferences."""

_TOKEN_TIMES = {"prefill": catalogue.FIRST_TOKEN, "decode": catalogue.NEXT_TOKEN}
_OVERHEAD_FACTS = frozenset(facts.OVERHEAD.values())


class PlanSeries:
    """The metric series of one plan and its layers.

    Their table rows are looked up once, so that a batch costs a few array operations.
    """

    def __init__(self, service: str, plan: Plan, tables: Tables) -> None:
        self.plan, self._tables = plan, tables
        self._network = network = (service, plan.network.name)
        self._attribution = Attribution(plan)
        self._stand_ins_ns: Column = np.zeros(0, np.int64)

        def labels(row: Workload) -> Labels:
            return (*network, row.layer.name, row.layer.op or UNKNOWN, row.backend)

        rows = plan.workloads
        self._layers = tables[catalogue.LAYER_DURATION].rows(map(labels, rows))
        self._backends = tables[catalogue.BACKEND_BUSY].rows(
            (*network, row.backend, row.device or HOST) for row in rows
        )
        self._fell_back = np.flatnonzero([bool(row.fallbacks) for row in rows])
        self.fallbacks: Counter[Labels] = Counter(
            (*network, row.layer.op or UNKNOWN, row.fallbacks[0].backend, row.backend)
            for row in rows
            if row.fallbacks
        )
        self._costs = []
        families = catalogue.LAYER_FLOPS, catalogue.LAYER_BYTES
        for family, cost in zip(families, self._attribution.costs, strict=True):
            known = np.flatnonzero(cost.known)
            series = tables[family].rows(labels(rows[i]) for i in known.tolist())
            self._costs.append((tables[family], series, known))

        # `rate` misses the first increase of a series unless it has seen the zero before it.
        for family in catalogue.DURATION, catalogue.UNTIMED, catalogue.FALLBACK_BUSY:
            tables[family].row(network)
        tables[catalogue.ERRORS].row((*network, "ExecutionError"))

    def add_inferences(self, runs: Inferences) -> None:
        """Add the inferences' times, errors, facts and layer costs to the series."""
        tables, network = self._tables, self._network
        duration_ns = np.maximum(runs.duration_ns, 0)
        tables[catalogue.DURATION].observe(
            network, duration_ns, self._without_sampling(runs, duration_ns)
        )
        if len(wait_ns := runs.wait_ns[runs.wait_ns >= 0]):
            tables[catalogue.WAIT].observe(network, wait_ns, wait_ns)
        if (measured := runs.cpu_ns >= 0).any():
            tables[catalogue.CPU].add(network, float(runs.cpu_ns[measured].sum()))
            tables[catalogue.CPU_WALL].add(network, float(duration_ns[measured].sum()))
        for error, count in Counter(runs.errors.values()).items():
            tables[catalogue.ERRORS].add((*network, error), count)
        self._add_facts(runs)
        self._add_generation(runs)
        self._add_attributed(self._attribution.add(runs))

    def _without_sampling(self, runs: Inferences, duration_ns: Column) -> Column:
        """As many durations, with recent ordinary ones in place of those of sampled inferences.

        Leaving those out would make the histogram's count wrong. A duration stands in only once,
        so that a plan which is sampled throughout shows its own times, and not stale ones.
        """
        sampled = runs.fact(facts.SAMPLED) > 0
        ordinary_ns, sampled_ns = duration_ns[~sampled], duration_ns[sampled]
        unused_ns = np.concatenate([self._stand_ins_ns, ordinary_ns])
        left = max(len(unused_ns) - len(sampled_ns), 0)
        self._stand_ins_ns = unused_ns[max(left - STAND_INS, 0) : left].copy()
        return np.concatenate([ordinary_ns, unused_ns[left:], sampled_ns[len(unused_ns) :]])

    def _add_facts(self, runs: Inferences) -> None:
        for fact, column in runs.facts.items():
            if fact in _OVERHEAD_FACTS or not len(values := column[column >= 0]):
                continue
            labels = (*self._network, fact.name, fact.unit)
            if fact.combine == "max":
                self._tables[catalogue.FACT_MAX].raise_to(labels, float(values.max()))
            else:
                self._tables[catalogue.FACT].summarise(labels, values)

    def _add_generation(self, runs: Inferences) -> None:
        for phase, tokens in PHASES.items():
            if tokens not in runs.facts:
                continue
            in_phase = runs.facts[tokens] > 0
            in_phase[list(runs.errors)] = False
            times_ns = (np.maximum(runs.duration_ns, 0) + np.maximum(runs.wait_ns, 0))[in_phase]
            labels = (*self._network, "text_completion", "layertap", self.plan.network.name)
            self._tables[_TOKEN_TIMES[phase]].observe(labels, times_ns, times_ns)
            count = runs.facts[tokens][in_phase].sum(dtype=np.float64)
            self._tables[catalogue.TOKENS].add((*self._network, phase), float(count))

    def _add_attributed(self, totals: Totals) -> None:
        tables, network = self._tables, self._network
        tables[catalogue.UNTIMED].add(network, totals.untimed)
        for part, time_ns in totals.overhead_ns.items():
            tables[catalogue.OVERHEAD].add((*network, part), time_ns)
        tables[catalogue.LAYER_DURATION].add_to_rows(self._layers, totals.time_ns)
        tables[catalogue.LAYER_DURATION].add_to_rows(self._layers, totals.calls, column=1)
        tables[catalogue.BACKEND_BUSY].add_to_rows(self._backends, totals.time_ns)
        tables[catalogue.FALLBACK_BUSY].add(network, totals.time_ns[self._fell_back].sum())
        costs = totals.flops, totals.bytes
        for (table, series, known), cost in zip(self._costs, costs, strict=True):
            # A cost is NaN where a size was not measured, and a counter must never fall.
            table.add_to_rows(series, np.where(cost[known] > 0, cost[known], 0))
