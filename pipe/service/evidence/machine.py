"""Time that the whole process lost: to its cgroup's quota, and to the hypervisor."""

from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...cgroups import cpu_groups, throttled_ns
from ...model import NOT_MEASURED, Column, Fact, facts, now_ns
from .calls import KEPT_READINGS, Calls, baseline


class _Reading(NamedTuple):
    time_ns: int
    lost: int
    out_of: int


class LostTime:
    """A fact from two running totals: how much was lost, and out of how much."""

    fact: Fact

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._readings: deque[_Reading] = deque(maxlen=KEPT_READINGS)

    def totals(self) -> tuple[int, int] | None:
        """The two totals now; None where the system does not give them."""
        raise NotImplementedError

    def read(self) -> _Reading | None:
        """Take and keep a reading."""
        if (totals := self.totals()) is None:
            return None
        self._readings.append(reading := _Reading(now_ns(), *totals))
        return reading

    def __call__(self, calls: Calls) -> dict[Fact, Column]:
        before = baseline(self._readings, calls.start_ns)
        if (after := self.read()) is None or before is None:
            return {}
        part = max(after.lost - before.lost, 0) / max(after.out_of - before.out_of, 1)
        lost_ns = self.apportion(part, after.out_of - before.out_of, calls)
        return {self.fact: np.where(calls.start_ns < before.time_ns, NOT_MEASURED, lost_ns)}

    def apportion(self, part: float, out_of: int, calls: Calls) -> Column:
        """What each inference lost, where `part` of the interval was."""
        return (min(part, 1) * calls.duration_ns).astype(np.int64)


class Throttling(LostTime):
    """Reads `cpu.stat` of the process's cgroups."""

    fact = facts.THROTTLED

    def __init__(self, root: Path = Path("/")) -> None:
        super().__init__(root)
        self._groups = [group for group in cpu_groups(root) if throttled_ns(group) is not None]

    def totals(self) -> tuple[int, int] | None:
        total_ns = sum(throttled_ns(group) or 0 for group in self._groups)
        return (total_ns, now_ns()) if self._groups else None

    def apportion(self, part: float, out_of: int, calls: Calls) -> Column:
        """A quota stops a thread for milliseconds at a time, so only stalled calls were hit."""
        off_cpu_ns = calls.most_off_cpu_ns
        return (min(part * out_of / max(int(off_cpu_ns.sum()), 1), 1) * off_cpu_ns).astype(np.int64)


class Steal(LostTime):
    """Reads `/proc/stat`, which counts in hundredths of a second over all processors."""

    fact = facts.STEAL

    def totals(self) -> tuple[int, int] | None:
        with suppress(OSError, ValueError), (self._root / "proc/stat").open("rb") as file:
            user, nice, system, _, _, irq, softirq, steal = map(int, file.readline().split()[1:9])
            return steal, user + nice + system + irq + softirq + steal
        return None
