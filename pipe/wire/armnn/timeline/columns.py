"""Converts completed inferences to a batch's columns."""

import numpy as np

from ....model import NOT_MEASURED, Column, Inferences, Plan

INFERENCE, EXECUTION, WORKLOAD, STARTED, ENDED = range(5)
"""The columns of a row, which is one execution."""


class ColumnBuilder:
    """Gathers one plan's finished inferences, by their places in a table of all that ended."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._places: list[int] = []
        self._sequence: list[int] = []
        self._untimed: list[int] = []
        self._picked: dict[int, list[int]] = {}
        self._errors: dict[int, str] = {}

    @property
    def cells(self) -> int:
        return len(self._places) * len(self._plan.workloads)

    def add(
        self,
        places: list[int],
        sequence: int,
        picked: list[int] | None,
        error: str | None,
        timed: bool,
    ) -> None:
        """Add inferences that are alike in all but their times, numbered from `sequence` on."""
        indices = range(len(self._places), len(self._places) + len(places))
        self._places += places
        self._sequence += range(sequence, sequence + len(places))
        if picked is not None:
            self._picked |= dict.fromkeys(indices, picked)
        if error is not None:
            self._errors |= dict.fromkeys(indices, error)
        if not timed:
            self._untimed += indices

    def columns(self, ended: Column, rows: Column, owners: Column) -> Inferences:
        """Build the `Inferences`. `owners` is the sorted INFERENCE column of `rows`."""
        guids, _, thread, start_ns, end_ns = ended.take(self._places, axis=0).T
        count, width, firsts = len(guids), len(self._plan.workloads), owners.searchsorted(guids)
        places = firsts[:, None] + np.arange(width)
        for index, picked in self._picked.items():
            places[index] = firsts[index] + picked
        if self._untimed:
            timed = np.delete(np.arange(count), self._untimed)
            starts, durations = np.full((2, count, width), NOT_MEASURED, np.int64)
            starts[timed] = rows[places[timed], STARTED]
            durations[timed] = rows[places[timed], ENDED] - starts[timed]
        else:
            starts, ends = rows[:, STARTED][places], rows[:, ENDED][places]
            durations, end_ns = ends - starts, np.maximum(end_ns, ends[:, -1])
        sequence = np.array(self._sequence, np.int64)
        unmeasured = np.full(count, NOT_MEASURED, np.int64)
        no_trace = np.zeros((count, 16), np.uint8)
        return Inferences(
            self._plan, sequence, thread, start_ns, end_ns, unmeasured, unmeasured, starts,
            durations, no_trace, no_trace[:, :8], no_trace[:, 0], self._errors,
        )  # fmt: skip
