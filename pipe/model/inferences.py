"""`Inferences`: finished calls of one plan, as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .facts import CPU, WAIT, Fact, size_fact
from .structure import Plan

Column = NDArray[np.int64]

NOT_MEASURED = -1
"""Stands in a column for a figure that the source did not measure."""
MAX_REASON_LENGTH = 400

_ARRAYS = (
    "sequence", "thread_id", "start_ns", "end_ns", "wait_ns", "cpu_ns", "layer_start_ns",
    "layer_ns", "trace_id", "parent_span_id", "trace_flags",
)  # fmt: skip


class Failure(str):
    """The name of an exception's class, as `Inferences.errors` has it, with the error's message.

    It compares as the name alone, which is what metrics are labelled by.
    """

    reason: str

    def __new__(cls, name: str, reason: str = "") -> "Failure":
        failure = super().__new__(cls, name)
        failure.reason = reason[:MAX_REASON_LENGTH]
        return failure


def reason_of(error: str) -> str:
    """The message of one of `Inferences.errors`; empty if its source gave none."""
    return error.reason if isinstance(error, Failure) else ""


class RowTimes(NamedTuple):
    """What a source measured of one inference's rows, with an entry for each of its plan's."""

    start_ns: ArrayLike
    """When its first call began; NOT_MEASURED for a row that was not timed."""
    own_ns: ArrayLike
    """The time of all its calls, without that of the rows inside it."""
    calls: ArrayLike | None = None
    """How often it ran. None stands for once each."""


@dataclass(frozen=True, slots=True, eq=False)
class Inferences:
    """Finished runs of one plan, as columns with one entry an inference.

    An inference is the whole call, from entry to return, less any wait for a turn.
    """

    plan: Plan
    sequence: Column
    """Counts the network's inferences from 0. A gap is a loss."""
    thread_id: Column
    start_ns: Column
    """When the call began, plus `wait_ns`."""
    end_ns: Column
    wait_ns: Column
    """How long the caller waited for its turn."""
    cpu_ns: Column
    """The calling thread's processor time between start and end. Reading it takes two system
    calls, so of inferences much shorter than 0.2 ms only some have it."""
    layer_start_ns: Column
    """[inferences, workloads]: when each row's first call began."""
    layer_ns: Column
    """[inferences, workloads]: each row's own time, over all its calls and without the rows inside
    it. Both matrices hold NOT_MEASURED throughout an inference that sampling passed over, and from
    the failing row on in one that failed."""
    trace_id: NDArray[np.uint8]
    """[inferences, 16], of the caller's span; zeros where there was none."""
    parent_span_id: NDArray[np.uint8]
    """[inferences, 8]"""
    trace_flags: NDArray[np.uint8]
    errors: Mapping[int, str] = field(default_factory=dict)
    """The exception's class name for each failed inference, by its index in the columns."""
    facts: Mapping[Fact, Column] = field(default_factory=dict)
    """All else that was measured, the plan's sizes included. `all_facts` adds the two above."""
    layer_calls: Column | None = None
    """[inferences, workloads]: how often each timed row ran. None stands for once each. A row that
    did not run has a time of 0."""

    def __len__(self) -> int:
        return len(self.start_ns)

    @property
    def duration_ns(self) -> Column:
        """The time of the whole call, without the wait."""
        return self.end_ns - self.start_ns

    @property
    def all_facts(self) -> dict[Fact, Column]:
        """Every fact, with the wait and the processor time, which also have fields of their own."""
        return {WAIT: self.wait_ns, CPU: self.cpu_ns, **self.facts}

    def fact(self, which: Fact | str) -> Column:
        """One fact's column; NOT_MEASURED throughout if the source does not give it."""
        found = self.all_facts.get(Fact(which) if isinstance(which, str) else which)
        return np.full(len(self), NOT_MEASURED, np.int64) if found is None else found

    def sizes(self, index: int) -> dict[str, int]:
        """The values of the plan's symbols in one inference."""
        columns = ((symbol, self.facts.get(size_fact(symbol))) for symbol in self.plan.symbols)
        return {symbol: int(column[index]) for symbol, column in columns if column is not None}

    def between(self, start: int, stop: int) -> "Inferences":
        """The inferences from `start` up to `stop`, as views of these columns."""
        errors = {i - start: name for i, name in self.errors.items() if start <= i < stop}
        return _selected(self, slice(start, stop), errors)


def select(runs: Inferences, indices: NDArray[np.integer[Any]]) -> Inferences:
    """A copy of the inferences at these indices."""
    places = enumerate(indices.tolist()) if runs.errors else ()
    return _selected(runs, indices, {new: runs.errors[i] for new, i in places if i in runs.errors})


def concatenate(parts: Sequence[Inferences]) -> Inferences:
    """Runs of one plan as one table. A fact that a part lacks is NOT_MEASURED there."""
    if len(parts) == 1:
        return parts[0]
    errors, first = {}, 0
    for part in parts:
        errors.update({first + index: error for index, error in part.errors.items()})
        first += len(part)
    arrays = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS}
    facts = {
        fact: np.concatenate([x.facts[fact] if fact in x.facts else x.fact(fact) for x in parts])
        for fact in dict.fromkeys(fact for part in parts for fact in part.facts)
    }
    repeats = any(part.layer_calls is not None for part in parts)
    calls = np.concatenate([calls_of(part) for part in parts]) if repeats else None
    return Inferences(parts[0].plan, **arrays, errors=errors, facts=facts, layer_calls=calls)


def symbol_values(runs: Inferences) -> Column:
    """[inferences, symbols]: the values of the plan's symbols."""
    columns = [runs.fact(size_fact(symbol)) for symbol in runs.plan.symbols]
    return np.array(columns, np.int64).reshape(len(columns), len(runs)).T


def calls_of(runs: Inferences) -> Column:
    """[inferences, workloads]: how often each row ran; NOT_MEASURED where it was not timed."""
    calls = 1 if runs.layer_calls is None else runs.layer_calls
    return np.where(runs.layer_ns < 0, NOT_MEASURED, calls)


def _selected(runs: Inferences, which: Any, errors: Mapping[int, str]) -> Inferences:
    return Inferences(
        runs.plan,
        **{name: getattr(runs, name)[which] for name in _ARRAYS},
        errors=errors,
        facts={fact: column[which] for fact, column in runs.facts.items()},
        layer_calls=None if runs.layer_calls is None else runs.layer_calls[which],
    )
