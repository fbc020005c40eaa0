"""How long Python's garbage collector ran during each inference."""

import functools
import gc
from collections import deque

import numpy as np

from ...model import NOT_MEASURED, Column, Fact, facts, now_ns
from .calls import Calls

KEPT_COLLECTIONS = 2048
_BRIEF_NS = 100_000
"""Briefer collections add to the total, but their time is spread between the longer ones."""


class CollectionLog:
    """Times every collection of the process, as points of a running total."""

    def __init__(self) -> None:
        self._now_ns = now_ns  # a collection can outlive this module's globals
        self._points = deque([(now_ns(), 0)], 2 * KEPT_COLLECTIONS)
        self._total_ns = self._started_ns = 0
        gc.callbacks.append(self._on_collection)

    def _on_collection(self, phase: str, _: object) -> None:
        time_ns = self._now_ns()
        if phase == "start":
            self._started_ns = time_ns
        elif started_ns := self._started_ns:
            before_ns, self._started_ns = self._total_ns, 0
            self._total_ns += time_ns - started_ns
            if time_ns - started_ns > _BRIEF_NS or started_ns - self._points[-1][0] > 10**8:
                self._points += (started_ns, before_ns), (time_ns, self._total_ns)

    def __call__(self, calls: Calls) -> dict[Fact, Column]:
        points, total_ns, started_ns = self._points.copy(), self._total_ns, self._started_ns
        time_ns, first_ns = now_ns(), int(calls.start_ns.min())
        recent = [(time_ns, total_ns)]
        if started_ns:  # the collecting thread has yet to run its second callback
            recent = [(time_ns, total_ns + time_ns - started_ns), (started_ns, total_ns)]
        while points and recent[-1][0] > first_ns:
            recent.append(points.pop())
        times_ns, totals_ns = np.array(recent[::-1]).T
        before, after = (np.interp(x, times_ns, totals_ns) for x in (calls.start_ns, calls.end_ns))
        gc_ns = np.clip(np.rint(after - before).astype(np.int64), 0, calls.duration_ns)
        return {facts.GC: np.where(calls.start_ns < times_ns[0], NOT_MEASURED, gc_ns)}


@functools.cache
def collection_log() -> CollectionLog:
    """The process's one log, which starts with the first call."""
    return CollectionLog()
