"""Adds a plan's inferences to its metric series, a batch at a time."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from ...pipe.model import Inferences, Plan, Workload
from . import catalogue
from .table import Labels, Tables

HOST = "host"
"""The `device` of a layer that the calling thread timed."""
UNKNOWN = "unknown"


class PlanSeries:
    """The metric series of one plan and its layers.

    Their table rows are looked up once, so that a batch costs a few array operations.
    """

    def __init__(self, plan: Plan, tables: Tables) -> None:
        self.plan, self._tables = plan, tables
        self._network = network = (plan.network.name,)
        self._latest_ns: NDArray[np.float64] | None = None
        self._pending = 0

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
        for family, field in (catalogue.LAYER_FLOPS, "flops"), (catalogue.LAYER_BYTES, "bytes"):
            known = [row for row in rows if getattr(row, field) is not None]
            each = np.array([getattr(row, field) for row in known], np.float64)
            self._costs.append((tables[family], tables[family].rows(map(labels, known)), each))

        # `rate` misses the first increase of a series unless it has seen the zero before it.
        for family in catalogue.DURATION, catalogue.UNTIMED, catalogue.FALLBACK_BUSY:
            tables[family].row(network)
        tables[catalogue.ERRORS].row((*network, "ExecutionError"))

    def add_inferences(self, runs: Inferences) -> None:
        """Add the inferences' times, errors and layer costs to the series."""
        tables, network = self._tables, self._network
        duration_ns = np.maximum(runs.duration_ns, 0)
        tables[catalogue.DURATION].observe(network, duration_ns)
        if len(wait_ns := runs.wait_ns[runs.wait_ns >= 0]):
            tables[catalogue.WAIT].observe(network, wait_ns)
        if (measured := runs.cpu_ns >= 0).any():
            tables[catalogue.CPU].add(network, float(runs.cpu_ns[measured].sum()))
            tables[catalogue.CPU_WALL].add(network, float(duration_ns[measured].sum()))
        for error, count in Counter(runs.errors.values()).items():
            tables[catalogue.ERRORS].add((*network, error), count)

        count, total_ns = self._layer_totals(runs)
        if not count:
            return
        tables[catalogue.LAYER_DURATION].add_to_rows(self._layers, total_ns)
        tables[catalogue.LAYER_DURATION].add_to_rows(self._layers, float(count), column=1)
        tables[catalogue.BACKEND_BUSY].add_to_rows(self._backends, total_ns)
        tables[catalogue.FALLBACK_BUSY].add(network, total_ns[self._fell_back].sum())
        for table, rows, each in self._costs:
            table.add_to_rows(rows, each * count)

    def _layer_totals(self, runs: Inferences) -> tuple[int, NDArray[np.float64]]:
        """Return how many successful inferences to count now, and each layer's total time in them.

        An untimed inference counts as a copy of the latest timed one before it. If there is none,
        as after a late attach, it is held back and counts as a copy of the first timed one.
        """
        layer_ns = np.delete(runs.layer_ns, list(runs.errors), 0) if runs.errors else runs.layer_ns
        count = len(layer_ns)
        timed = np.flatnonzero(layer_ns.min(axis=1, initial=0) >= 0)
        self._tables[catalogue.UNTIMED].add(self._network, count - len(timed))
        if self._latest_ns is None:
            if not len(timed):
                self._pending += count
                return 0, np.zeros(0)
            self._latest_ns = layer_ns[timed[0]].astype(np.float64)

        waiting, self._pending = self._pending, 0
        total_ns = self._latest_ns * (waiting + (timed[0] if len(timed) else count))
        if len(timed):
            if len(timed) == count:
                total_ns += layer_ns.sum(axis=0)
            else:
                total_ns += np.diff(timed, append=count) @ layer_ns[timed]
            self._latest_ns = layer_ns[timed[-1]].astype(np.float64)
        return waiting + count, total_ns
