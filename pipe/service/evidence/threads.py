"""Each calling thread's run-queue wait, context switches, page faults and affinity."""

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...model import NOT_MEASURED, Column, Fact, facts, now_ns
from .calls import KEPT_READINGS, Calls, baseline, share

MAX_THREADS = 256
"""The threads whose readings are kept."""
MAX_READ_AT_ONCE = 32
"""Reading a thread takes about 0.1 ms. Past so many, those with the least work are passed over."""

_COUNTS = (
    facts.MINOR_FAULTS, facts.MAJOR_FAULTS, facts.VOLUNTARY_SWITCHES, facts.INVOLUNTARY_SWITCHES,
)  # fmt: skip
_SWITCHES = re.compile(rb"voluntary_ctxt_switches:\s*(\d+)")


class _Reading(NamedTuple):
    time_ns: int
    running_ns: int
    waiting_ns: int
    counts: tuple[int, ...]
    """In the order of _COUNTS."""
    allowed_cpus: int


class ThreadCounters:
    """Reads `/proc/self/task`. A thread has these facts from its second reading on."""

    def __init__(self) -> None:
        self._readings: dict[int, deque[_Reading]] = {}

    def read(self, thread_id: int) -> _Reading | None:
        """Take and keep a reading; None if the thread has ended, or the kernel gives none."""
        if (reading := _read(thread_id)) is not None:
            readings = self._readings.pop(thread_id, None) or deque(maxlen=KEPT_READINGS)
            readings.append(reading)
            self._readings[thread_id] = readings  # now the most recent
            for old in list(self._readings)[:-MAX_THREADS]:
                self._readings.pop(old, None)
        return reading

    def __call__(self, calls: Calls) -> dict[Fact, Column]:
        every = (facts.RUN_QUEUE, *_COUNTS, facts.ALLOWED_CPUS)
        table = np.full((len(every), len(calls)), NOT_MEASURED, np.int64)
        duration_ns, off_cpu_ns = calls.duration_ns, calls.most_off_cpu_ns
        for thread_id, mine in _busiest_threads(calls):
            before = baseline(self._readings.get(thread_id, deque()), calls.start_ns[mine])
            if (after := self.read(thread_id)) is None:
                continue
            table[-1][mine] = after.allowed_cpus
            if before is None or after.running_ns < before.running_ns:  # an id used again
                continue
            mine = mine[calls.start_ns[mine] >= before.time_ns]
            waited_ns = after.waiting_ns - before.waiting_ns
            active_ns = after.running_ns - before.running_ns + waited_ns
            # What the thread did between its inferences gets its share too.
            weights = duration_ns[mine]
            part = min(int(weights.sum()) / max(active_ns, 1), 1)
            queued_ns = share(part * waited_ns, calls.likely_off_cpu_ns[mine])
            table[0][mine] = np.minimum(queued_ns, off_cpu_ns[mine])
            for row, (old, new) in enumerate(zip(before.counts, after.counts, strict=True), 1):
                table[row][mine] = share(part * (new - old), weights) if new > old else 0
        return dict(zip(every, table, strict=True))


def _busiest_threads(calls: Calls) -> Iterator[tuple[int, Column]]:
    """The ids of the threads to read, each with the indices of its calls."""
    if (calls.thread_id == calls.thread_id[0]).all():
        yield int(calls.thread_id[0]), np.arange(len(calls))
        return
    threads, owners = np.unique(calls.thread_id, return_inverse=True)
    for owner in np.argsort(-np.bincount(owners, calls.duration_ns))[:MAX_READ_AT_ONCE]:
        yield int(threads[owner]), np.flatnonzero(owners == owner)


def _read(thread_id: int) -> _Reading | None:
    task = Path(f"/proc/self/task/{thread_id}")
    with suppress(OSError, ValueError, IndexError, OverflowError):
        running_ns, waiting_ns = map(int, (task / "schedstat").read_bytes().split()[:2])
        # The fields after the thread's name, which may itself hold spaces and brackets.
        fields = (task / "stat").read_bytes().rpartition(b")")[2].split()
        voluntary, involuntary = map(int, _SWITCHES.findall((task / "status").read_bytes()))
        counts = int(fields[7]), int(fields[9]), voluntary, involuntary
        allowed = len(os.sched_getaffinity(thread_id))
        return _Reading(now_ns(), running_ns, waiting_ns, counts, allowed)
    return None
