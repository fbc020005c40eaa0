"""The table of evidence sources, and the adding of their facts to drained inferences."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ...model import Column, Fact, Inferences, now_ns
from .calls import Calls
from .garbage import collection_log
from .machine import Steal, Throttling
from .threads import ThreadCounters

log = logging.getLogger(__name__)

Source = Callable[[Calls], Mapping[Fact, Column]]
"""Gives a column of each of its facts, for inferences that have ended."""

MIN_INTERVAL_NS = 100_000_000
"""The kernel's files are read no more often, but for a flush. Inferences between go without."""


class Evidence:
    """The sources of one service."""

    def __init__(self, devices: Sequence[Source] = ()) -> None:
        """`devices` is the service's own list, which backends add to at any time."""
        self._devices = devices
        self._threads, self._machine = ThreadCounters(), (Throttling(), Steal())
        self._cheap: list[Source] = [collection_log()]
        self._costly: list[Source] = [self._threads, *self._machine]
        self._due_ns = 0
        self.start_here()

    def start_here(self) -> None:
        """Read the totals now, so that what this thread did so far counts towards no inference."""
        self._threads.read(threading.get_native_id())
        for source in self._machine:
            source.read()

    def add_to(self, blocks: Sequence[Inferences], force: bool) -> tuple[Inferences, ...]:
        """The blocks with the facts that the sources give. A source's own values are kept."""
        if not blocks:
            return ()
        sources, calls = self._cheap, Calls.of(blocks)
        if force or now_ns() >= self._due_ns:
            sources, self._due_ns = (
                [*sources, *self._costly, *self._devices],
                now_ns() + MIN_INTERVAL_NS,
            )
        found: dict[Fact, Column] = {}
        for source in sources:
            try:
                found.update((fact, x) for fact, x in source(calls).items() if x.max() >= 0)
            except Exception:
                log.debug("%s gave no evidence", type(source).__name__, exc_info=True)
        completed, first = [], 0
        for runs in blocks:
            own = {fact: column[first : first + len(runs)] for fact, column in found.items()}
            completed.append(replace(runs, facts={**runs.facts, **own, **runs.facts}))
            first += len(runs)
        return tuple(completed)
