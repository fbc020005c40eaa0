"""The bounded store between inferences and the pump.

Nothing here takes a lock. Writers use only steps that the interpreter never splits (an append, or
statements with no call between them), so an inference cannot wait for the pump, and a fork can
strand nothing. Counts are kept in arrays, where native code that holds the GIL changes them too.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from ...model import Column, Inferences, Plan
from ...model.inferences import Failure, reason_of
from ...tokens import with_token_facts
from .records import FIRST_ERROR, Layout, Unstamped, UntimedCall, to_inferences

T = TypeVar("T")

BEGUN, UNRECORDED, WATCHED = range(3)
"""The words of `Ring.counts`."""
NEXT_SEQUENCE, RUNNING = range(2)
"""The words of a network's counts."""

MAX_ERROR_TYPES = 256
WAKE_BYTES = 1 << 20
"""Waking the pump at this fill keeps its work within the processor's cache."""

JobWatcher = Callable[[int, bool], None]
"""Called in an inference's thread with its network's GUID, and whether it has finished."""

Staged = tuple[bytearray, Callable[[bytearray], Column]]
"""Records that native code wrote, and the function that makes a table of them."""


class Stager(Protocol):
    """Holds records that have not entered the ring yet."""

    def spill(self, force: bool = False) -> None: ...

    def discard(self) -> None: ...


class BulkSource(Protocol):
    """Keeps a bounded queue of its own, of which it makes columns on the pump's thread."""

    def is_busy(self) -> bool:
        """Whether its queue has grown since the pump last asked."""

    def take(self, flush: bool) -> tuple[list[Inferences], int]:
        """Its finished inferences, and how many it dropped. A `flush` may wait for a device."""

    def discard(self) -> None:
        """Forget what is queued, in a forked child."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class PlanRecords:
    """The records of one plan in one layout, so that they stack into a matrix."""

    plan: Plan
    layout: Layout
    network_counts: "array[int]"
    stamped: list[bytearray] = field(default_factory=list)
    unstamped: list[Unstamped] = field(default_factory=list)
    untimed: list[UntimedCall] = field(default_factory=list)
    staged: list[Staged] = field(default_factory=list)

    @property
    def record_cost(self) -> int:
        """What the ring charges for a record. One without stamps gains them in the pump."""
        return 8 * self.layout.words + 64  # with the object that holds it

    @property
    def deferred_cost(self) -> int:
        return self.record_cost + 256 * len(self.plan.workloads)  # a driver's event for each row

    def clear(self) -> None:
        self.stamped.clear()
        self.unstamped.clear()
        self.untimed.clear()
        self.staged.clear()


class Ring:
    """Bounds the memory of all records that await the pump.

    When it is full, the newest inference is dropped, and counted in `lost`.
    """

    __slots__ = (
        "capacity", "counts", "epoch", "filled", "lost", "outcomes", "sources", "stagers", "used",
        "wake", "wake_at", "watchers",
    )  # fmt: skip

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.outcomes = {("Exception", ""): FIRST_ERROR}
        self.counts = array("q", [0, 0, 0])
        self.stagers: dict[Stager, None] = {}
        self.sources: list[BulkSource] = []
        self.reset()

    def reset(self) -> None:
        """Zero the counts and detach the pump and the watchers, at the start or after a fork."""
        self.used = self.lost = self.counts[BEGUN] = self.counts[UNRECORDED] = 0
        self.epoch = object()
        """Tells an inference that was begun before a fork."""
        self.wake_at = min(WAKE_BYTES, self.capacity // 4)
        self.wake: Callable[[], object] = lambda: None
        self.filled: dict[PlanRecords, None] = {}
        self.set_watchers(())
        for stager in self.stagers.copy():
            stager.discard()
        for source in self.sources:
            source.discard()

    def set_watchers(self, watchers: tuple[JobWatcher, ...]) -> None:
        self.counts[WATCHED] = len(watchers)
        self.watchers = watchers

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
        """The outcome code of an exception's name. Past MAX_ERROR_TYPES, that of "Exception".

        A `Failure` keeps its reason while under half of the codes are taken.
        """
        key = str(error_type)[:200], reason_of(error_type)
        if key not in self.outcomes and len(self.outcomes) >= MAX_ERROR_TYPES // 2:
            key = key[0], ""
        if key not in self.outcomes and len(self.outcomes) >= MAX_ERROR_TYPES:
            return FIRST_ERROR
        return self.outcomes.setdefault(key, FIRST_ERROR + len(self.outcomes))

    def drain(self, wanted: bool, flush: bool = False) -> tuple[list[Inferences], int]:
        """Empty the ring. Returns its inferences if they are `wanted`, and how many there were."""
        for stager in self.stagers.copy():
            stager.spill(force=True)
        blocks, count = [], 0
        for records in self.filled.copy():
            del self.filled[records]  # first, so that a writer who comes between lists it again
            table, unstamped, untimed = self._take_records(records)
            count += (size := len(table) + len(unstamped) + len(untimed))
            if wanted and size:
                names = {code: Failure(*key) for key, code in self.outcomes.copy().items()}
                runs = to_inferences(records.plan, records.layout, table, unstamped, untimed, names)
                blocks.append(with_token_facts(runs))
        for source in self.sources:
            taken, lost = source.take(flush)
            finished = sum(map(len, taken))
            self.counts[BEGUN] += finished + lost
            self.lost += lost
            count += finished
            blocks += taken if wanted else ()
        if self.used > self.wake_at:
            self.wake()
        return blocks, count

    def _take_records(
        self, records: PlanRecords
    ) -> tuple[Column, list[Unstamped], list[UntimedCall]]:
        """Free one plan's room. Returns a table of its stamped records, and the others."""
        stamped, unstamped = _take(records.stamped), _take(records.unstamped)
        staged, untimed = _take(records.staged), _take(records.untimed)
        deferred = sum(rows is not None for _, rows in unstamped)
        freed = (len(stamped) + len(unstamped) + len(untimed) - deferred) * records.record_cost
        freed += deferred * records.deferred_cost + sum(len(data) for data, _ in staged)
        self.used -= freed
        tables = [decode(data) for data, decode in staged]
        if stamped or not tables:
            table = np.frombuffer(b"".join(stamped), np.int64)
            tables.append(table.reshape(-1, records.layout.words))
        return np.concatenate(tables) if len(tables) > 1 else tables[0], unstamped, untimed


def _take(items: list[T]) -> list[T]:
    """Remove what a list holds now, while other threads go on appending."""
    taken = items[:]
    del items[: len(taken)]
    return taken
