"""How long Python's garbage collector ran during each inference."""

import functools
import gc
import operator
from collections import deque

import numpy as np

from ...model import NOT_MEASURED, Column, Fact, facts, now_ns
from .calls import Calls

KEPT_COLLECTIONS = 8192


class CollectionLog:
    """Stamps the start of every collection of the process, as a negative number, and its stop."""

    def __init__(self) -> None:
        self._stamps = deque([now_ns()], 2 * KEPT_COLLECTIONS)
        # The callback is made of built-ins alone. In Python code, a signal that came during the
        # collection would be handled, and the collector would discard its exception: a lost Ctrl-C.
        clock = iter(now_ns, None)
        phases = {"start": map(operator.neg, clock), "stop": clock}
        stampers = {
            phase: property(functools.partial(next, map(self._stamps.append, times_ns)))
            for phase, times_ns in phases.items()
        }
        gc.callbacks.append(functools.partial(getattr, type("Stamper", (), stampers)()))

    def __call__(self, calls: Calls) -> dict[Fact, Column]:
        stamps, first_ns = self._stamps.copy(), int(calls.start_ns.min())
        recent = [now_ns()]
        while stamps and abs(recent[-1]) > first_ns:
            recent.append(stamps.pop())
        signed = np.array(recent[::-1])
        times_ns = np.abs(signed)
        totals_ns = np.cumsum(np.append(0, np.diff(times_ns) * (signed[:-1] < 0)))
        before, after = (np.interp(x, times_ns, totals_ns) for x in (calls.start_ns, calls.end_ns))
        gc_ns = np.clip(np.rint(after - before).astype(np.int64), 0, calls.duration_ns)
        return {facts.GC: np.where(calls.start_ns < times_ns[0], NOT_MEASURED, gc_ns)}


@functools.cache
def collection_log() -> CollectionLog:
    """The process's one log, which starts with the first call."""
    return CollectionLog()
