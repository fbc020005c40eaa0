"""The bounded store between inferences and the pump: one record of int64 words an inference.

Nothing here takes a lock. Writers use only steps that the interpreter never splits (an append, an
`+=` on an attribute), so an inference cannot wait for the pump, and a fork can strand nothing.
"""

import bisect
import itertools
import logging
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ...model import NOT_MEASURED, Column, Inferences, Plan

log = logging.getLogger(__name__)
T = TypeVar("T")
_sequence = struct.Struct("=q").unpack_from
"""A record's first word, as a key to sort by."""

SEQUENCE, THREAD, WAIT, CPU, OUTCOME, TRACE_FLAGS, TRACE_ID, SPAN_ID, STAMPS = (*range(7), 8, 9)
"""Where each field starts in a record. The stamps, one more than the plan has rows, come last."""

TIMED, UNTIMED, FIRST_ERROR = range(3)
"""Outcomes. From FIRST_ERROR on, an outcome is an entry of `Ring.outcomes`."""

MAX_ERROR_TYPES = 256
WAKE_BYTES = 1 << 20
"""Waking the pump at this fill keeps its work within the processor's cache."""

Resolver = Callable[[], tuple[ArrayLike, ArrayLike]]
JobWatcher = Callable[[int, bool], None]
"""Called in an inference's thread with its network's GUID, and whether it has finished."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class PlanRecords:
    """The records of one plan. All have one length, so they stack into a matrix."""

    plan: Plan
    sequence: Iterator[int] = field(default_factory=itertools.count)
    records: list[bytes] = field(default_factory=list)
    unresolved: list[tuple[bytes, Resolver]] = field(default_factory=list)
    running: set[int] = field(default_factory=set)
    """The recorders that are between `begin` and its ending."""

    @property
    def record_cost(self) -> int:
        return 8 * (STAMPS + len(self.plan.workloads) + 1) + 48  # with the object that holds it

    @property
    def unresolved_cost(self) -> int:
        return self.record_cost + 256 * len(self.plan.workloads)  # a driver's event for each row


class Ring:
    """Bounds the memory of all records that await the pump.

    When it is full, the newest inference is dropped, and counted in `lost`.
    """

    __slots__ = (
        "begun", "capacity", "filled", "lost", "outcomes", "unrecorded", "used", "wake", "wake_at",
        "watchers",
    )  # fmt: skip

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.outcomes = {"Exception": FIRST_ERROR}
        self.reset()

    def reset(self) -> None:
        """Zero the counts and detach the pump and the watchers, at the start or after a fork."""
        self.used = self.begun = self.lost = self.unrecorded = 0
        self.wake_at = min(WAKE_BYTES, self.capacity // 4)
        self.wake: Callable[[], object] = lambda: None
        self.filled: dict[PlanRecords, None] = {}
        self.watchers: tuple[JobWatcher, ...] = ()

    def admit(self, cost: int) -> bool:
        """Reserve room for a record, or count it as dropped and return False.

        An empty ring takes a record of any size.
        """
        used = self.used
        if used + cost > self.wake_at:
            if used <= self.wake_at:
                self.wake()
            if used and used + cost > self.capacity:
                self.lost += 1
                return False
        self.used += cost
        return True

    def outcome_of(self, error_type: str) -> int:
        """The outcome code of an exception's name. Past MAX_ERROR_TYPES, that of "Exception"."""
        if error_type not in self.outcomes and len(self.outcomes) >= MAX_ERROR_TYPES:
            return FIRST_ERROR
        return self.outcomes.setdefault(error_type, FIRST_ERROR + len(self.outcomes))

    def drain(self, wanted: bool) -> tuple[list[Inferences], int]:
        """Empty the ring. Returns its inferences if they are `wanted`, and how many there were."""
        blocks, count = [], 0
        for plan_records in self.filled.copy():
            del self.filled[
                plan_records
            ]  # first, so that a writer who comes between lists it again
            records, unresolved = _take(plan_records.records), _take(plan_records.unresolved)
            freed = (
                len(records) * plan_records.record_cost
                + len(unresolved) * plan_records.unresolved_cost
            )
            self.used -= freed
            count += len(records) + len(unresolved)
            if wanted and (records or unresolved):
                blocks.append(self._columns(plan_records.plan, records, unresolved))
        if self.used > self.wake_at:
            self.wake()
        return blocks, count

    def _columns(
        self, plan: Plan, records: list[bytes], unresolved: list[tuple[bytes, Resolver]]
    ) -> Inferences:
        """Convert one plan's records to `Inferences`, resolving the times that a device took."""
        if unresolved:  # sorted as records, since sorting the matrices would copy them
            records = sorted(records + [record for record, _ in unresolved], key=_sequence)
        table = np.frombuffer(b"".join(records), np.int64).reshape(len(records), -1)
        errors = {}
        if not table[:, OUTCOME].any():
            starts = table[:, STAMPS:-1]
            durations = table[:, STAMPS + 1 :] - starts
        else:
            starts, durations = _partly_measured(table)
            for record, resolve in unresolved:
                index = bisect.bisect_left(records, _sequence(record), key=_sequence)
                _resolve_device_times(resolve, starts[index], durations[index])
            names = {outcome: name for name, outcome in self.outcomes.copy().items()}
            failed = np.flatnonzero(table[:, OUTCOME] >= FIRST_ERROR).tolist()
            errors = {index: names[table[index, OUTCOME]] for index in failed}
        starts.flags.writeable = durations.flags.writeable = False  # every sink gets these
        octets = table.view(np.uint8)
        return Inferences(
            plan,
            sequence=table[:, SEQUENCE],
            thread_id=table[:, THREAD],
            start_ns=table[:, STAMPS],
            end_ns=table[:, -1],
            wait_ns=table[:, WAIT],
            cpu_ns=table[:, CPU],
            layer_start_ns=starts,
            layer_ns=durations,
            trace_id=octets[:, 8 * TRACE_ID : 8 * SPAN_ID],
            parent_span_id=octets[:, 8 * SPAN_ID : 8 * STAMPS],
            trace_flags=octets[:, 8 * TRACE_FLAGS],
            errors=errors,
        )


def _take(items: list[T]) -> list[T]:
    """Remove what a list holds now, while other threads go on appending."""
    taken = items[:]
    del items[: len(taken)]
    return taken


def _partly_measured(table: Column) -> tuple[Column, Column]:
    """The layers' starts and durations, where some inferences failed or were not timed.

    Under sampling nearly all are untimed, so their stamps are not read.
    """
    shape = 2, len(table), table.shape[1] - STAMPS - 1
    starts, durations = np.full(shape, NOT_MEASURED, np.int64)
    if len(stamped := np.flatnonzero(table[:, OUTCOME] != UNTIMED)):
        stamps = table[stamped, STAMPS:]
        # Past a failure the stamps are an earlier run's, and the last is the failure's own time.
        unfinished = np.logical_or.accumulate(stamps[:, 1:] < stamps[:, :-1], axis=1)
        unfinished[:, -1:] = True
        unfinished &= table[stamped, OUTCOME, None] >= FIRST_ERROR
        starts[stamped] = np.where(unfinished, NOT_MEASURED, stamps[:, :-1])
        durations[stamped] = np.where(unfinished, NOT_MEASURED, np.diff(stamps))
    return starts, durations


def _resolve_device_times(resolve: Resolver, starts: Column, durations: Column) -> None:
    """Fill in one inference's rows from its device, or with NOT_MEASURED if that fails."""
    try:
        start_ns, end_ns = (np.asarray(times, np.int64) for times in resolve())
        durations[:] = np.maximum(end_ns - start_ns, 0)
        starts[:] = start_ns
        durations[start_ns == NOT_MEASURED] = NOT_MEASURED
    except Exception:
        starts[:] = durations[:] = NOT_MEASURED
        log.debug("a device did not give its times", exc_info=True)
