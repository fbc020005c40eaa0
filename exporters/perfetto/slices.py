"""The slices of one plan's inferences: their order, times, names and arguments."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import TrackEvent

from ...pipe.model import NOT_MEASURED, Column, Inferences, Workload, facts
from ...pipe.statistics import RowCosts
from ..names import exportable
from ..timeline import INFERENCE, RowTree, Timeline, other_ns


class Slices:
    """A timeline's slots, and the slot INFERENCE, as Perfetto's slices.

    Whatever differs between the inferences is a column of `numbers`: each slot's start and end,
    and then the arguments, which are left out where they are negative.
    """

    def __init__(self, runs: Inferences) -> None:
        self.runs, plan, tree = runs, runs.plan, RowTree(runs.plan)
        self.timeline = timeline = Timeline.of(tree, runs)
        self.devices = [*tree.devices, *[None] * len(timeline.parts)]
        self._order = _in_order(tree, timeline)
        self._begin_events = [
            *map(_layer_event, plan.workloads),
            *(begin_event(part.name, "overhead", {}) for part in timeline.parts),
            begin_event(plan.network.name, "inference", {}),
        ]
        end_ns = np.maximum(runs.end_ns, runs.start_ns)
        columns = [timeline.start_ns, runs.start_ns, timeline.end_ns, end_ns]
        self.first_argument = 2 * len(self._begin_events)
        self.arguments: dict[int, list[tuple[str, int]]] = {}
        """The names and columns of each slot's arguments."""
        for column, (slot, name, values) in enumerate(_arguments(runs), self.first_argument):
            self.arguments.setdefault(slot, []).append((name, column))
            columns.append(values)
        self.numbers: Column = np.column_stack(columns)

    def events(self, index: int) -> Iterator[tuple[int, bool]]:
        """The slots of one inference as they begin (True) and end (False), properly nested."""
        shown, parents = self.timeline.shown[index].tolist(), self.timeline.parents[index].tolist()
        begun = [INFERENCE]
        yield INFERENCE, True
        for slot in filter(shown.__getitem__, self._order):
            while begun[-1] != parents[slot]:
                yield begun.pop(), False
            begun.append(slot)
            yield slot, True
        while begun:
            yield begun.pop(), False

    def time_column(self, slot: int, begins: bool) -> int:
        slots = len(self._begin_events)
        return slot % slots + (0 if begins else slots)

    def begin(self, event: Any, slot: int, numbers: list[int]) -> None:
        """Make `event` the beginning of a slot, given its inference's row of `numbers`."""
        event.MergeFrom(self._begin_events[slot])
        for name, column in self.arguments.get(slot, ()):
            if numbers[column] >= 0:
                event.debug_annotations.add(name=name, int_value=numbers[column])


def begin_event(name: str, category: str, arguments: Mapping[str, str | int | None]) -> Any:
    """A slice's begin event, with `arguments` as its debug annotations."""
    event = TrackEvent(
        type=TrackEvent.TYPE_SLICE_BEGIN, name=exportable(name), categories=[category]
    )
    annotate(event, arguments)
    return event


def annotate(event: Any, arguments: Mapping[str, str | int | None]) -> None:
    for key, value in arguments.items():
        if isinstance(value, str):
            event.debug_annotations.add(name=key, string_value=exportable(value))
        elif value is not None and value < 2**63:
            event.debug_annotations.add(name=key, int_value=value)


def _layer_event(row: Workload) -> Any:
    layer = row.layer
    texts = {"op": layer.op, "backend": row.backend, "module": layer.module}
    return begin_event(layer.name, "layer", {**texts, "flops": row.flops, "bytes": row.bytes})


def _in_order(tree: RowTree, timeline: Timeline) -> list[int]:
    """The slots depth first, with each part after the outermost row that it follows."""
    following: dict[int, list[int]] = {}
    for slot, part in enumerate(timeline.parts, len(tree.parents)):
        following.setdefault(part.after, []).append(slot)
    order: list[int] = []
    outermost = INFERENCE
    for row in tree.depth_first:
        if tree.parents[row] == INFERENCE:
            order += following.get(outermost, ())
            outermost = row
        order.append(row)
    return order + following.get(outermost, [])


def _arguments(runs: Inferences) -> Iterator[tuple[int, str, Column]]:
    """The slot, name and values of each argument that may differ between inferences."""
    # The wait is a slice of its own.
    columns = {exportable(x.name): c for x, c in runs.all_facts.items() if x != facts.WAIT}
    for name, values in (columns | {"other_ns": other_ns(runs), "sequence": runs.sequence}).items():
        yield INFERENCE, name, values
    if runs.plan.symbols:
        for cost in "flops", "bytes":
            costs = RowCosts(runs.plan, cost)
            each = costs.each(runs)
            whole = np.where((each >= 0) & (each < 2**63), each, NOT_MEASURED).astype(np.int64)
            for slot, row in enumerate(runs.plan.workloads):
                if costs.known[slot] and getattr(row, cost) is None:
                    yield slot, cost, whole[:, slot]
    if (calls := runs.layer_calls) is not None:
        for slot in np.flatnonzero((calls > 1).any(axis=0)).tolist():
            yield slot, "calls", np.where(calls[:, slot] > 1, calls[:, slot], NOT_MEASURED)
