"""The one definition of a layer's time, which the report, Prometheus and `top` all use.

- A failed inference adds to no layer.
- A timed inference adds each row's own time, as measured. What is left of the call, after the rows
  and the named parts (`inputs`, `planning`, `resume`), is `other`.
- An untimed inference's time outside the named parts is split among the rows, in the proportions
  of the plan's latest timed inference before it. With none before it, it waits for the first.

So layers never add up to more than the calls did, unless a device's rows overlap, and the totals
do not depend on how the inferences were cut into batches.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..model import Column, Fact, Inferences, Plan
from ..model.facts import OVERHEAD
from ..model.inferences import calls_of, select
from .row_costs import Floats, RowCosts

OTHER = "other"
OVERHEAD_PARTS = (*OVERHEAD, OTHER)


@dataclass(slots=True)
class Totals:
    """What some successful inferences add to a plan's rows. Arrays have an entry for each row."""

    time_ns: Floats
    calls: Floats
    """The calls that `time_ns` is the time of, in untimed inferences too."""
    measured: Floats
    """How many of those calls were timed."""
    flops: Floats
    """Of all `calls`; NaN where it is not known. Likewise `bytes`."""
    bytes: Floats
    inferences: int = 0
    untimed: int = 0
    """How many of `inferences` had no row timed."""
    total_ns: int = 0
    """The time of the whole calls."""
    overhead_ns: dict[str, int] = field(default_factory=dict)
    """The time outside layers, for each of OVERHEAD_PARTS that is known."""


class Attribution:
    """Attributes the inferences of one plan in one process, which must come in their order."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.costs = RowCosts(plan, "flops"), RowCosts(plan, "bytes")
        self.waiting = 0
        """Untimed inferences that are in no row yet, since no timed one has come."""
        self._waiting_ns = 0
        self._waiting_products: list[Floats | float] = [0.0, 0.0]
        self._latest: tuple[Column, Column] | None = None

    def add(self, runs: Inferences) -> Totals:
        """What these inferences add, with any earlier ones that were waiting for them."""
        runs = successful(runs)
        totals = Totals(*np.zeros((5, len(self.plan.workloads))))
        totals.inferences = len(runs)
        totals.total_ns = int(np.maximum(runs.duration_ns, 0).sum())
        parts, work_ns = split_calls(runs.duration_ns, runs.facts)
        totals.overhead_ns = {name: int(part_ns.sum()) for name, part_ns in parts.items()}
        products = [cost.products(runs) for cost in self.costs]
        if runs.layer_calls is None and not self.waiting and runs.layer_ns.min(initial=0) >= 0:
            self._add_plain(totals, runs, work_ns, products)
        else:
            self._add_general(totals, runs, work_ns, products)
        return totals

    def _add_plain(
        self, totals: Totals, runs: Inferences, work_ns: Column, products: list[Floats]
    ) -> None:
        """The usual case: every row ran once in every inference, and was timed."""
        if not len(runs):
            return
        totals.time_ns += runs.layer_ns.sum(axis=0)
        totals.calls[:] = totals.measured[:] = len(runs)
        totals.flops, totals.bytes = (
            cost.of_products(each.sum(axis=0))
            for cost, each in zip(self.costs, products, strict=True)
        )
        totals.overhead_ns[OTHER] = int(np.maximum(work_ns - runs.layer_ns.sum(axis=1), 0).sum())
        self._latest = runs.layer_ns[-1].copy(), np.ones(len(totals.calls), np.int64)

    def _add_general(
        self, totals: Totals, runs: Inferences, work_ns: Column, products: list[Floats]
    ) -> None:
        is_timed = runs.layer_ns.max(axis=1, initial=-1) >= 0
        timed = select(runs, np.flatnonzero(is_timed))
        totals.untimed = len(runs) - len(timed)
        layer_ns, calls = np.maximum(timed.layer_ns, 0), np.maximum(calls_of(timed), 0)
        if len(timed):
            latest = self._latest or (layer_ns[0], calls[0])
            self._latest = layer_ns[-1].copy(), calls[-1].copy()
        elif self._latest is not None:
            latest = self._latest
        else:
            self.waiting += len(runs)
            self._waiting_ns += int(work_ns.sum())
            for index, each in enumerate(products):
                self._waiting_products[index] += each.sum(axis=0)
            return

        # Group 0 follows the latest timed inference of earlier batches, and group n the nth here.
        groups = np.cumsum(is_timed)
        model_ns, model_calls = np.vstack([latest[0], layer_ns]), np.vstack([latest[1], calls])
        counts = _sums(groups, len(model_ns), np.ones(len(runs)))
        untimed_ns = _sums(groups, len(model_ns), work_ns * ~is_timed)
        counts[0] += self.waiting
        untimed_ns[0] += self._waiting_ns
        covered_ns = model_ns.sum(axis=1)
        scales = untimed_ns / np.maximum(covered_ns, 1)
        totals.time_ns += layer_ns.sum(axis=0) + (scales[:, None] * model_ns).sum(axis=0)
        totals.calls += (counts[:, None] * model_calls).sum(axis=0)
        totals.measured += calls.sum(axis=0)
        costs = []
        for cost, each, waiting in zip(self.costs, products, self._waiting_products, strict=True):
            sums = _sums(groups, len(model_ns), each)
            sums[0] += waiting
            costs.append((cost.of_products(sums) * model_calls).sum(axis=0))
        totals.flops, totals.bytes = costs
        left_ns = np.maximum(work_ns[is_timed] - covered_ns[1:], 0).sum()
        totals.overhead_ns[OTHER] = int(left_ns + untimed_ns[covered_ns == 0].sum())
        self.waiting, self._waiting_ns, self._waiting_products = 0, 0, [0.0, 0.0]


def split_calls(
    duration_ns: Column, facts: Mapping[Fact, Column]
) -> tuple[dict[str, Column], Column]:
    """The time of each named part that was measured, and what those leave of each call."""
    parts, left_ns = {}, np.maximum(duration_ns, 0)
    for name, fact in OVERHEAD.items():
        if (column := facts.get(fact)) is not None and (column >= 0).any():
            parts[name] = np.minimum(np.maximum(column, 0), left_ns)
            left_ns -= parts[name]
    return parts, left_ns


def successful(runs: Inferences) -> Inferences:
    """The inferences that did not fail."""
    if not runs.errors:
        return runs
    return select(runs, np.delete(np.arange(len(runs)), list(runs.errors)))


def _sums(groups: NDArray[np.integer], count: int, values: NDArray[np.number]) -> Floats:
    """The sum of the values in each of `count` groups."""
    sums = np.zeros((count, *values.shape[1:]))
    np.add.at(sums, groups, values.astype(np.float64))
    return sums
