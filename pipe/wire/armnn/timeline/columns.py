"""Converts completed inferences to a batch's columns."""

import json
from typing import NamedTuple

import numpy as np

from ....model import NOT_MEASURED, Column, Fact, Inferences, Plan
from ....model.facts import size_fact
from ...values import int64, natural
from .structure import leaf_mask

INFERENCE, EXECUTION, WORKLOAD, STARTED, ENDED = range(5)
"""The columns of a row, which is one execution."""


class InferenceLabels(NamedTuple):
    """What an inference's labels say, with `sizes` and `calls` still as JSON."""

    ran: bytes | None
    """The int64 GUIDs of its workloads, if they are not all of its plan's leaves."""
    error: str | None
    sizes: str | None
    calls: str | None


class ColumnBuilder:
    """Gathers one plan's finished inferences, by their places in a table of all that ended."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._places: list[int] = []
        self._sequence: list[int] = []
        self._picked: dict[int, list[int]] = {}
        self._labels: dict[int, InferenceLabels] = {}

    @property
    def cells(self) -> int:
        return len(self._places) * (len(self._plan.workloads) + len(self._plan.symbols))

    def add(
        self,
        places: list[int],
        sequence: int,
        picked: list[int] | None,
        labels: InferenceLabels | None = None,
    ) -> None:
        """Add inferences that are alike in all but their times, numbered from `sequence` on."""
        indices = range(len(self._places), len(self._places) + len(places))
        self._places += places
        self._sequence += range(sequence, sequence + len(places))
        if picked is not None:
            self._picked |= dict.fromkeys(indices, picked)
        if labels is not None:
            self._labels |= dict.fromkeys(indices, labels)

    def columns(self, ended: Column, rows: Column, owners: Column) -> Inferences:
        """Build the `Inferences`. `owners` is the sorted INFERENCE column of `rows`."""
        guids, _, thread, start_ns, end_ns = ended.take(self._places, axis=0).T
        count, firsts, calls = len(guids), owners.searchsorted(guids), None
        leaves = np.flatnonzero(leaf_mask(self._plan))
        places = firsts[:, None] + np.arange(len(leaves))
        for index, picked in self._picked.items():
            places[index] = firsts[index] + picked
        uneven = any(x.ran is not None or x.calls is not None for x in self._labels.values())
        if uneven or len(leaves) < len(self._plan.workloads):
            starts, durations, calls = self._uneven_rows(rows, places, leaves, start_ns)
        else:
            starts, ends = rows[:, STARTED][places], rows[:, ENDED][places]
            durations, end_ns = ends - starts, np.maximum(end_ns, ends[:, -1])
        sequence = np.array(self._sequence, np.int64)
        unmeasured = np.full(count, NOT_MEASURED, np.int64)
        no_trace = np.zeros((count, 16), np.uint8)
        errors = {index: x.error for index, x in self._labels.items() if x.error is not None}
        return Inferences(
            self._plan, sequence, thread, start_ns, end_ns, unmeasured, unmeasured, starts,
            durations, no_trace, no_trace[:, :8], no_trace[:, 0], errors, self._sizes(), calls,
        )  # fmt: skip

    def _uneven_rows(
        self, rows: Column, places: Column, leaves: Column, start_ns: Column
    ) -> tuple[Column, Column, Column | None]:
        """The starts, times and calls where not every row has one execution.

        A parent's own time was not sent, so it is not measured. A leaf with no execution in a
        timed inference did not run.
        """
        shape = len(places), len(self._plan.workloads)
        starts, durations = np.full((2, *shape), NOT_MEASURED, np.int64)
        calls: Column | None = None
        row_of = {row.guid: index for index, row in enumerate(self._plan.workloads)}
        for index, executions in enumerate(places):
            ran, labels = leaves, self._labels.get(index, InferenceLabels(None, None, None, None))
            if labels.ran == b"":
                continue
            if labels.ran is not None:
                ran = np.array([row_of[guid] for guid in memoryview(labels.ran).cast("q")])
                executions = executions[0] + np.arange(len(ran))
                starts[index, leaves], durations[index, leaves] = start_ns[index], 0
            starts[index, ran] = rows[executions, STARTED]
            durations[index, ran] = rows[executions, ENDED] - starts[index, ran]
            if labels.ran is not None or labels.calls is not None:
                calls = np.ones(shape, np.int64) if calls is None else calls
                calls[index] = 0
                calls[index, ran] = _calls(labels.calls, len(ran))
        if calls is not None:
            calls[durations < 0] = NOT_MEASURED
        return starts, durations, calls

    def _sizes(self) -> dict[Fact, Column]:
        symbols = self._plan.symbols
        values = np.full((len(symbols), len(self._places)), NOT_MEASURED, np.int64)
        for index, labels in self._labels.items():
            if symbols and labels.sizes is not None:
                sizes = json.loads(labels.sizes)
                values[:, index] = [max(int64(sizes.get(x, -1)), NOT_MEASURED) for x in symbols]
        return dict(zip(map(size_fact, symbols), values, strict=True))


def _calls(label: str | None, executions: int) -> Column | int:
    """How often each execution's row ran, from `[calls, executions]` for each stretch of them."""
    if label is None:
        return 1
    calls, lengths = zip(*([natural(n) for n in pair] for pair in json.loads(label)), strict=True)
    if sum(lengths) != executions:
        raise ValueError("an inference has calls for another number of executions")
    return np.repeat(calls, lengths)
