"""The one thread that empties the ring and offers what it found to every destination."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from ..model import ClockAnchor
from .catalogue import Catalogue
from .counters import CounterRegistry
from .outbox import Outbox, Round
from .ring import Ring

log = logging.getLogger(__name__)

INTERVAL_S = 0.2
"""A turn can delay an inference or two by holding the GIL. Five a second stay out of the p99."""


class Pump:
    """Changes of subscription run here too, between two turns, so each has an exact place."""

    def __init__(self, ring: Ring, catalogue: Catalogue, counters: CounterRegistry) -> None:
        self.outboxes: list[Outbox] = []
        self._ring, self._catalogue, self._counters = ring, catalogue, counters
        self._requests: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._position = 0
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="layertap-pump", daemon=True)

    def start(self) -> None:
        self._ring.wake = self.wake
        self._thread.start()

    def wake(self) -> None:
        self._requests.put(None)

    def call(self, action: Callable[[], object] | None, timeout_s: float) -> bool:
        """Have everything recorded so far offered, then `action` run and its effect offered."""
        if self._stopped:
            return action is None
        done = threading.Event()

        def request() -> None:
            if action is not None:
                action()
                self._turn()
            done.set()

        self._requests.put(request)
        return done.wait(max(timeout_s, 0))

    def stop(self, timeout_s: float) -> None:
        """Offer the last round."""

        def request() -> None:
            self._stopped = True
            self._ring.wake = lambda: None
            self._turn(last=True)

        self._requests.put(request)
        self._thread.join(max(timeout_s, 0))

    def _run(self) -> None:
        while not self._stopped or not self._requests.empty():
            try:
                request = self._requests.get(timeout=INTERVAL_S)
            except queue.Empty:
                request = None
            try:
                if not self._stopped:
                    self._turn()
                if request is not None:
                    request()
            except Exception:
                log.exception("the profiling pump failed a turn")

    def _turn(self, last: bool = False) -> None:
        # Endings are read before the ring, so a plan's inferences never arrive after its end.
        added = self._catalogue.update()
        blocks, count = self._ring.drain(wanted=bool(self.outboxes))
        live = self._catalogue.live_with(block.plan for block in blocks)
        lost = self._ring.lost
        self._ring.lost -= lost
        position, self._position = self._position, self._position + count + lost
        if self.outboxes:
            in_flight, totals = self._catalogue.in_flight(), self._counters.totals()
            found = Round(
                ClockAnchor.now(), position, live, added, tuple(blocks), lost, in_flight, totals,
                time.thread_time_ns(),
            )  # fmt: skip
            for outbox in self.outboxes:
                outbox.offer(found, last)
