"""A bounded queue of encoded telemetry, and the thread that delivers it or counts its loss."""

import itertools
import logging
import math
import random
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from ...pipe.fork import restart_after_fork
from ...pipe.threads import BackgroundThread
from ...pipe.transport.patience import patience_with
from ..metrics import Totals, catalogue
from .settings import Destination
from .transport import Answer, Transport, transport_for

MAX_REQUEST_BYTES = 3 << 20
"""gRPC servers commonly stop at 4 MiB."""
MAX_QUEUE_BYTES = 32 << 20
FIRST_BACKOFF_S = 0.25
MAX_BACKOFF_S = 8.0
MAX_THROTTLE_S = 300.0
LOG_EVERY_S = 60.0
REASONS = ("queue_full", "unreachable", "refused", "rejected", "shutdown")

_log = logging.getLogger(__name__)
_jitter = random.SystemRandom()  # the application's seeded stream is not ours to draw from


@dataclass(frozen=True, slots=True)
class EncodedRequest:
    """A serialised OTLP export request, and how many spans or points it holds.

    Concatenated requests are also a valid request, which is how the sender batches them.
    """

    body: bytes
    items: int


@dataclass(frozen=True, slots=True)
class Limits:
    """A sender's bounds on its queue, its requests and its retries."""

    queue_items: int
    request_items: int
    delay_s: float
    """How long to let a request fill."""
    retry_s: float
    """How long to keep trying one request."""


class Sender:
    """Queues one signal's requests, and delivers them on a thread with retries and backoff.

    Every item is counted exactly once, as exported or as dropped.
    """

    def __init__(self, destination: Destination, limits: Limits, totals: Totals) -> None:
        self.destination, self.limits, self._totals = destination, limits, totals
        self._connect = transport_for(destination)
        self._closed = False
        self.patience = patience_with(destination.redacted_url)
        self._start()
        restart_after_fork(self._start)
        totals.watch(catalogue.EXPORT_QUEUE, lambda: {(destination.signal,): self._bytes})

    def _start(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[EncodedRequest] = deque()
        self._items = self._bytes = 0  # of the queue and the request under way
        self._flushes_waiting = 0
        self._paused_until = self._logged_at = -math.inf
        self.dropped = 0
        self.problem = ""
        self._count(catalogue.EXPORTED, 0)
        self._count(catalogue.EXPORT_RETRIES, 0)
        for reason in REASONS:
            self._count(catalogue.EXPORT_DROPPED, 0, reason)
        # Not left until there is work: that may be at exit, when no thread can start.
        name = f"layertap-otlp-{self.destination.signal}"
        self._thread = BackgroundThread(self._run, name)
        self._thread.start()

    def room(self) -> tuple[int, int]:
        """How many more items, and bytes, the queue takes."""
        with self._changed:
            return self.limits.queue_items - self._items, MAX_QUEUE_BYTES - self._bytes

    def put(self, parts: Iterable[EncodedRequest]) -> None:
        """Queue requests. The caller checks `room` first."""
        for part in parts:
            with self._changed:
                if self._closed:
                    self.drop(part.items, "shutdown", "the exporter is closed")
                    continue
                self._queue.append(part)
                self._items += part.items
                self._bytes += len(part.body)
                self._changed.notify_all()

    def drop(self, items: int, reason: str, why: str) -> None:
        """Count items as lost. `reason` is the metric's label, and `why` goes to the log."""
        with self._changed:
            self.dropped += items
            self._count(catalogue.EXPORT_DROPPED, items, reason)
            self._log_problem(why, f"lost {items}")

    def flush(self, timeout_s: float) -> bool:
        """Send at once, and wait until nothing is left. False if the time ran out."""
        with self._changed:
            self._flushes_waiting += 1
            self._changed.notify_all()
            try:
                return self._changed.wait_for(lambda: not self._items, timeout_s)
            finally:
                self._flushes_waiting -= 1

    def close(self) -> None:
        """Stop, and count what is left as dropped. A hung request is left to its daemon thread."""
        with self._changed:
            left, self._closed = self._items, True
            if left:
                self._logged_at = -math.inf
                self.drop(left, "shutdown", self.problem or "no answer in time")
            self._queue.clear()
            self._items = self._bytes = 0
            self._changed.notify_all()
        self._thread.join(self.patience.limit(0.1) if left else 1)
        if left:
            self.patience.note_timeout()

    def _run(self) -> None:
        transport: Transport | None = None
        while parts := self._take():
            request = b"".join(part.body for part in parts)
            items = sum(part.items for part in parts)
            try:
                transport = transport or self._connect()
                answer = self._deliver(transport, request)
            except Exception as error:  # the thread must outlive any fault of the libraries
                answer = Answer("refused", repr(error))
            self._count_outcome(answer, items, len(request))
        if transport is not None:
            transport.close()

    def _take(self) -> list[EncodedRequest]:
        """Wait until a batch is full or due, and take it off the queue. Empty after `close`."""
        limit = self.limits.request_items
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            self._changed.wait_for(
                lambda: self._items >= limit or self._flushes_waiting or self._closed,
                self.limits.delay_s,
            )
            parts: list[EncodedRequest] = []
            items = size = 0
            while self._queue:
                items += self._queue[0].items
                size += len(self._queue[0].body)
                if parts and (items > limit or size > MAX_REQUEST_BYTES):
                    break
                parts.append(self._queue.popleft())
            return parts

    def _deliver(self, transport: Transport, request: bytes) -> Answer:
        """Send a request, retrying until it is accepted or refused or `retry_s` has passed."""
        give_up = time.monotonic() + self.limits.retry_s
        backoff_s = FIRST_BACKOFF_S
        answer = Answer("retry", self.problem)
        for attempt in itertools.count():
            # The pause outlasts a request: a receiver that asked for one is not sent the next.
            with self._changed:
                pause_s = min(self._paused_until, give_up) - time.monotonic()
                if self._changed.wait_for(lambda: self._closed, max(pause_s, 0)):
                    break
            if self._paused_until > give_up:
                break
            self._count(catalogue.EXPORT_RETRIES, attempt > 0)
            answer = transport.send(request)
            if answer.verdict != "retry":
                self.patience.note_answer()
                break
            self._log_problem(answer.message, "trying again")
            # Jitter comes on top of the receiver's pause, or all its clients would return at once.
            asked_s = min(answer.delay_s, MAX_THROTTLE_S)
            self._paused_until = time.monotonic() + asked_s + backoff_s * _jitter.uniform(0.5, 1)
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)
        return answer

    def _count_outcome(self, answer: Answer, items: int, size: int) -> None:
        """Count a finished request's items as exported or dropped, and free their room."""
        lost, reason = {
            "accepted": (min(answer.rejected, items), "rejected"),
            "retry": (items, "unreachable"),
            "refused": (items, "refused"),
        }[answer.verdict]
        with self._changed:
            if self._closed:
                return
            self._count(catalogue.EXPORTED, items - lost)
            if lost:
                self.drop(lost, reason, answer.message or reason)
            elif answer.message:
                self._log_problem(answer.message, "all was accepted")
            self._items -= items
            self._bytes -= size
            self._changed.notify_all()

    def _count(self, family: catalogue.Family, amount: int, *labels: str) -> None:
        self._totals.count(family, (self.destination.signal, *labels), amount)

    def _log_problem(self, why: str, outcome: str) -> None:
        """Remember the latest problem, and log at most one every `LOG_EVERY_S`."""
        self.problem = why[:300]
        if (now := time.monotonic()) - self._logged_at >= LOG_EVERY_S:
            self._logged_at, to = now, self.destination
            _log.warning("OTLP %s to %s: %s; %s", to.signal, to.redacted_url, self.problem, outcome)
