"""The thread that drains the ring and offers its inferences to every destination."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ...model import ClockAnchor, Counter, Inferences
from ...pacing import pacing
from ...threads import BackgroundThread
from ..counters import CounterRegistry
from ..evidence import Evidence
from .catalogue import Catalogue, LoadedStructure
from .ring import Ring

log = logging.getLogger(__name__)

INTERVAL_S = 0.2
"""Draining can delay an inference or two by holding the GIL. Five a second stay out of the p99."""

BUSY_SOURCE_INTERVAL_S = 1.0
"""The interval while a tap's calls keep coming. Five turns a second would cost 1% of a core."""

IDLE_INTERVAL_S = 2.0
"""The interval while no subscriber needs low latency. A filling ring still wakes the pump."""


@dataclass(frozen=True, slots=True)
class DrainResult:
    """The result of one drain: the ring's inferences, and the catalogue and counters just then."""

    anchor: ClockAnchor
    position: int
    live: LoadedStructure
    added: LoadedStructure = field(default_factory=LoadedStructure)
    inferences: tuple[Inferences, ...] = ()
    lost: int = 0
    in_flight: Mapping[int, int] | None = None
    totals: Mapping[Counter, int] = field(default_factory=dict)
    pump_cpu_ns: int = 0

    @property
    def run(self) -> int:
        """How many inferences this accounts for, those that the ring dropped included."""
        return sum(map(len, self.inferences)) + self.lost


class Subscriber(Protocol):
    """Receives the result of each drain. `offer` must not block."""

    def offer(self, drained: DrainResult, last: bool = False) -> None: ...


class Pump:
    """Drains the ring periodically, or when woken, and offers the result to its subscribers.

    Changes of subscription run on its thread too, between two drains, so each has an exact place
    among the inferences.
    """

    def __init__(
        self, ring: Ring, catalogue: Catalogue, counters: CounterRegistry, evidence: Evidence
    ) -> None:
        self._evidence = evidence
        self._subscribers: list[Subscriber] = []
        self._ring, self._catalogue, self._counters = ring, catalogue, counters
        self._requests: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._position = 0
        self._drained_s = 0.0
        self._low_latency = False
        self._stopped = False
        self._thread = BackgroundThread(self._run, "layertap-pump")

    def add(self, subscriber: Subscriber, *, low_latency: bool = True) -> None:
        """Add a subscriber. Call this before the pump starts, or on its thread."""
        self._subscribers.append(subscriber)
        self._low_latency |= low_latency

    def start(self) -> None:
        self._ring.wake = self.wake
        self._thread.start()

    def wake(self) -> None:
        self._requests.put(None)

    def call(self, action: Callable[[], object] | None, timeout_s: float) -> bool:
        """Drain, then run `action` on the pump's thread and drain again.

        Returns False on a timeout, or if there is an action and the pump has stopped.
        """
        done = threading.Event()

        def request() -> None:
            try:
                if action is not None:
                    action()
                    self._drain(asked=True)
            finally:
                done.set()

        if not self._stopped:
            self._requests.put(request)
        if self._stopped:  # perhaps just now, and then the thread may never see the request
            return action is None
        return done.wait(max(timeout_s, 0))

    def stop(self, timeout_s: float) -> None:
        """Drain once more, marking the result as the last, and wait for the thread to end."""

        def request() -> None:
            self._stopped = True
            self._ring.wake = lambda: None
            self._drain(asked=True, last=True)

        self._requests.put(request)
        self._thread.join(max(timeout_s, 0))

    def _run(self) -> None:
        while not self._stopped or not self._requests.empty():
            try:
                interval_s = INTERVAL_S if self._low_latency else IDLE_INTERVAL_S
                request = self._requests.get(timeout=interval_s)
                drain: Callable[[], object] = partial(self._drain, asked=request is not None)
            except queue.Empty:
                request, drain = None, self._drain_at_leisure
                if self._can_wait():
                    continue
            # A drain that fails must not take a flush or the stop with it.
            for task in filter(None, (None if self._stopped else drain, request)):
                try:
                    task()
                except Exception:
                    log.exception("the profiling pump failed a turn")

    def _can_wait(self) -> bool:
        is_recent = time.monotonic() < self._drained_s + BUSY_SOURCE_INTERVAL_S
        return is_recent and any(source.is_busy() for source in self._ring.sources)

    def _drain_at_leisure(self) -> None:
        """Take a turn that nobody waits for. A flush or a filling queue ends its pauses."""
        with pacing(is_urgent=lambda: not self._requests.empty()):
            self._drain(asked=False)

    def _drain(self, asked: bool, last: bool = False) -> None:
        """Offer what the ring holds. `asked` is for a flush, which reads the evidence afresh."""
        self._drained_s = time.monotonic()
        # Endings are read before the ring, so a plan's inferences never arrive after its end.
        added = self._catalogue.update()
        drained_blocks, count = self._ring.drain(bool(self._subscribers), flush=asked)
        live = self._catalogue.live_with(block.plan for block in drained_blocks)
        lost = self._ring.lost
        self._ring.lost -= lost
        position, self._position = self._position, self._position + count + lost
        if self._subscribers:
            blocks = self._evidence.add_to(drained_blocks, force=asked)
            in_flight, totals = self._catalogue.in_flight(), self._counters.totals()
            drained = DrainResult(
                ClockAnchor.now(), position, live, added, blocks, lost, in_flight, totals,
                time.thread_time_ns(),
            )  # fmt: skip
            for subscriber in self._subscribers:
                subscriber.offer(drained, last)
