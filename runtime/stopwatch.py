"""Splits the time of a load, or of making a plan, into named parts, and counts cache lookups.

Whoever does the work marks it with `timed` and `count_lookup`, and needs to know of no stopwatch.
"""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Literal, Self, get_args

from ..pipe.model import Preparation, now_ns

Part = Literal["parsing", "optimising", "compiling", "packing", "tuning", "other"]


class _Running(threading.local):
    stopwatches: tuple["Stopwatch", ...] = ()


_running = _Running()


class Stopwatch:
    """Times its thread inside a `with` block, adding to the work in `earlier`.

    Each moment belongs to one part, the innermost. Stopwatches may nest, and then all count.
    """

    def __init__(self, earlier: Preparation | None = None) -> None:
        earlier = earlier or Preparation()
        self._parts_ns = dict.fromkeys(get_args(Part), 0) | dict(earlier.parts_ns)
        self._hits = Counter({cache: hits for cache, hits, _ in earlier.caches})
        self._misses = Counter({cache: misses for cache, _, misses in earlier.caches})
        self._asked: set[tuple[str, Hashable]] = set()
        self._part: Part = "other"
        self._since_ns = now_ns()

    def __enter__(self) -> Self:
        self._outer = _running.stopwatches
        _running.stopwatches = (*self._outer, self)
        return self

    def __exit__(self, *_: object) -> None:
        _running.stopwatches = self._outer

    def read(self) -> Preparation:
        """The parts up to now, and the caches' hits and misses."""
        self._switch(self._part)
        caches = sorted({*self._hits, *self._misses})
        return Preparation(
            tuple(self._parts_ns.items()),
            tuple((cache, self._hits[cache], self._misses[cache]) for cache in caches),
        )

    def _switch(self, part: Part) -> Part:
        """Go on in another part, and return the one that this ends."""
        time_ns, ended = now_ns(), self._part
        self._parts_ns[ended] += time_ns - self._since_ns
        self._part, self._since_ns = part, time_ns
        return ended


@contextmanager
def timed(part: Part) -> Iterator[None]:
    """Count a block, or a decorated function, as this part in the thread's stopwatches."""
    interrupted = [(watch, watch._switch(part)) for watch in _running.stopwatches]
    try:
        yield
    finally:
        for watch, earlier in interrupted:
            watch._switch(earlier)


def count_lookup(cache: str, key: Hashable, hit: bool) -> None:
    """Count a hit or a miss. A stopwatch counts only the first lookup of each key."""
    for watch in _running.stopwatches:
        if (cache, key) not in watch._asked:
            watch._asked.add((cache, key))
            (watch._hits if hit else watch._misses)[cache] += 1


def total_ns(preparation: Preparation) -> int:
    return sum(time_ns for _, time_ns in preparation.parts_ns)
