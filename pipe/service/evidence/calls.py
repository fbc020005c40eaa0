"""The inferences of one drain, and how an increase of a counter is shared among them."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self, TypeVar

import numpy as np

from ...model import Column, Inferences

KEPT_READINGS = 64
"""An inference that began before all of a counter's kept readings goes without its fact."""
_STALLED = 2
"""A call counts as stalled once it has taken so many times the usual processor time."""


@dataclass(frozen=True)
class Calls:
    """When some inferences ran, whatever their plans."""

    thread_id: Column
    start_ns: Column
    end_ns: Column
    cpu_ns: Column

    @classmethod
    def of(cls, blocks: Sequence[Inferences]) -> Self:
        names = "thread_id", "start_ns", "end_ns", "cpu_ns"
        if len(blocks) == 1:
            return cls(*(getattr(blocks[0], name) for name in names))
        return cls(*(np.concatenate([getattr(runs, name) for runs in blocks]) for name in names))

    def __len__(self) -> int:
        return len(self.start_ns)

    @cached_property
    def duration_ns(self) -> Column:
        return np.asarray(np.maximum(self.end_ns - self.start_ns, 0))

    @cached_property
    def most_off_cpu_ns(self) -> Column:
        """The longest that each can have been without a processor."""
        return np.asarray(self.duration_ns - np.maximum(self.cpu_ns, 0))

    @cached_property
    def likely_off_cpu_ns(self) -> Column:
        """Weights for sharing out a wait. Of calls without a CPU time, the stalled ones had it."""
        is_clocked, most_ns = self.cpu_ns >= 0, self.most_off_cpu_ns
        if is_clocked.all() or not is_clocked.any():
            return most_ns
        stalled_ns = most_ns - int(_STALLED * self.cpu_ns[is_clocked].mean())
        return np.where(is_clocked, most_ns, np.maximum(stalled_ns, most_ns >> 6))


class _Timed(Protocol):
    @property
    def time_ns(self) -> int: ...


Reading = TypeVar("Reading", bound=_Timed)


def baseline(readings: deque[Reading], start_ns: Column) -> Reading | None:
    """The latest reading from before all these starts, or else the earliest from before any."""
    known, first_ns = list(readings), start_ns.min()
    before_all = [reading for reading in known if reading.time_ns <= first_ns]
    if before_all:
        return before_all[-1]
    return known[0] if known and known[0].time_ns <= start_ns.max() else None


def share(amount: float, weights: Column) -> Column:
    """Whole numbers in proportion to `weights`, whose sum is `amount`, rounded."""
    running = np.zeros(len(weights) + 1)
    running[1:] = np.cumsum(weights)
    running *= max(amount, 0) / max(running[-1], 1)
    running += 0.5
    whole = running.astype(np.int64)
    return whole[1:] - whole[:-1]
