"""Turns plans over symbols into a plan for each set of sizes, for readers that expect those."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from .model import Batch, Inferences, Plan
from .model.inferences import select, symbol_values
from .model.structure import input_shapes_at, workload_at

FIRST_GUID = 1 << 59
"""Above all that a service gives out, and below those that the wire makes up."""
MAX_ROWS = 1 << 15
"""Past so many rows in all, the plans that have not run for the longest are retired."""

_Key = tuple[int, tuple[int, ...]]
"""A symbolic plan's GUID, and the values of its symbols."""


def takes_symbols(sink: object) -> bool:
    """Whether a sink has said, with `symbolic_plans = True`, that it reads plans over symbols."""
    return getattr(sink, "symbolic_plans", False)


class FixedShapes:
    """Rewrites a stream of batches so that every plan has plain numbers for shapes and costs.

    Such a plan is announced when it first runs, and retired with the plan that it came from.
    """

    def __init__(self, guids: Iterator[int] | None = None) -> None:
        self._guids = guids or itertools.count(FIRST_GUID)
        self._plans: dict[str, dict[_Key, Plan]] = {}

    def convert(self, batch: Batch) -> Batch:
        """The batch without symbols. One that has none comes back as it is."""
        runtime_id = batch.process.runtime_id
        mentioned = (*batch.plans, *(runs.plan for runs in batch.inferences), *batch.retired)
        if runtime_id not in self._plans and not any(plan.symbols for plan in mentioned):
            return batch
        known = self._plans.setdefault(runtime_id, {})
        new = [plan for plan in batch.plans if not plan.symbols]
        blocks = tuple(part for runs in batch.inferences for part in self._split(runs, known, new))
        retired = (*(plan for plan in batch.retired if not plan.symbols), *_retire(known, batch))
        if batch.last or not known:
            del self._plans[runtime_id]
        return replace(batch, plans=tuple(new), inferences=blocks, retired=retired)

    def _split(
        self, runs: Inferences, known: dict[_Key, Plan], new: list[Plan]
    ) -> Iterator[Inferences]:
        """The runs by their sizes. Plans that this has to make are added to `new`."""
        plan = runs.plan
        if not plan.symbols:
            yield runs
            return
        table = symbol_values(runs)
        _, firsts, groups = np.unique(table, axis=0, return_index=True, return_inverse=True)
        for group in np.argsort(firsts).tolist():
            key = plan.guid, tuple(table[firsts[group]].tolist())
            if (fixed := known.pop(key, None)) is None:
                new.append(fixed := _plan_at(plan, key[1], self._guids))
            known[key] = fixed  # now the most recent
            yield replace(select(runs, np.flatnonzero(groups == group)), plan=fixed)


def _plan_at(plan: Plan, values: Iterable[int], guids: Iterator[int]) -> Plan:
    sizes = dict(zip(plan.symbols, values, strict=True))
    # Arm's packets tell an inference's plan only by its rows' GUIDs, so no two plans may share any.
    guid, own = next(guids), {row.guid: next(guids) for row in plan.workloads}
    rows = tuple(
        replace(
            workload_at(row, sizes),
            guid=own[row.guid],
            parent=None if row.parent is None else own.get(row.parent),
        )
        for row in plan.workloads
    )
    shapes = input_shapes_at(plan, sizes)
    return replace(
        plan, guid=guid, workloads=rows, input_shapes=shapes, symbols=(), input_formulas=()
    )


def _retire(known: dict[_Key, Plan], batch: Batch) -> Iterator[Plan]:
    """Forget and give the plans whose origin the batch ends, and the oldest past the limit."""
    plans = {plan.guid for plan in batch.retired}
    networks = {network.guid for network in batch.unloaded}
    rows = sum(len(plan.workloads) + 1 for plan in known.values())
    for key, plan in list(known.items()):
        if key[0] in plans or plan.network.guid in networks or (rows > MAX_ROWS and len(known) > 1):
            rows -= len(plan.workloads) + 1
            yield known.pop(key)
