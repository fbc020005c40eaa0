"""One destination's bounded queue of batches. When it is full, it drops and counts inferences."""

import collections
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ...model import Batch, Counter, Process
from ..counters import CounterReader
from ..recording.catalogue import LoadedStructure
from ..recording.pump import DrainResult
from .backlog import Backlog
from .footprint import held_bytes

QUEUE_RINGS = 4
"""A queue may hold this many times `ring_bytes`: as columns, a ring's records double in size."""


@dataclass(frozen=True, slots=True)
class Accounting:
    """What became of the inferences, for one destination.

    run = written + dropped + not_subscribed + pending, at every instant.
    """

    run: int = 0
    written: int = 0
    dropped: int = 0
    not_subscribed: int = 0
    """Run while nobody listened, or with the timeline off."""
    pending: int = 0
    """Queued. A flush brings it to 0."""


class DestinationQueue:
    """Turns what the pump drains into batches for one destination, and queues them.

    The pump calls `offer`; the destination's thread calls `peek`, then `complete`. Structure and
    counters are sent as differences from what this destination already has. So a full queue loses
    only inferences, and a late subscriber is no special case.
    """

    def __init__(
        self,
        process: Process,
        ring_bytes: int,
        inherited_totals: Mapping[Counter, int],
        keep_backlog: bool,
    ) -> None:
        self.notify: Callable[[], object] = lambda: None
        """Called when there is something to take."""
        self._process, self._ring_bytes, self._keeps_backlog = process, ring_bytes, keep_backlog
        self._changed = threading.Condition()
        self._counters = CounterReader(inherited_totals)
        self._subscribed = self._with_counters = False
        self._announced = LoadedStructure()
        self._announced_in_flight: Mapping[int, int] | None = None
        self._unreported_drops = collections.Counter[str]()
        self._queue: deque[tuple[Batch, int]] = deque()
        self._backlog = Backlog(ring_bytes)
        self._queue_bytes = self._queued = self._completed = 0
        self._run = self._written = self._dropped = self._pending = 0
        self._own_cpu_ns = self._reported_cpu_ns = 0

    def accounting(self, unrecorded: int) -> Accounting:
        with self._changed:
            run = self._run + unrecorded
            not_subscribed = run - self._written - self._dropped - self._pending
            return Accounting(run, self._written, self._dropped, not_subscribed, self._pending)

    def subscribe(self, *, replay_backlog: bool = False, with_counters: bool = True) -> None:
        """Start queueing: resend all structure, and optionally replay the backlog.

        The backlog holds only inferences that were never queued, so none is sent twice.
        """
        with self._changed:
            self._subscribed, self._with_counters = True, with_counters
            self._announced, self._announced_in_flight = LoadedStructure(), None
            self._counters.resend_all()
            backlog = self._backlog.take()
            for earlier in backlog if replay_backlog else ():
                self._enqueue(replace(earlier, live=self._announced), replaying=True)

    def unsubscribe(self) -> None:
        with self._changed:
            self._subscribed = False
            self._unreported_drops.clear()

    def offer(self, drained: DrainResult, last: bool = False) -> None:
        """Queue what the pump drained.

        While unsubscribed, add it to the backlog, if one is kept.
        """
        with self._changed:
            self._run = drained.position + drained.run
            if self._subscribed:
                self._enqueue(drained, last=last)
            elif self._keeps_backlog and drained.run:
                self._backlog.add(drained)

    def _enqueue(
        self, drained: DrainResult, *, replaying: bool = False, last: bool = False
    ) -> None:
        """Queue a batch or, if the queue is full, drop its inferences and count them."""
        count = drained.run - drained.lost
        self._count_dropped("ring", drained.lost)
        if self._queue_bytes > QUEUE_RINGS * self._ring_bytes and not last:
            self._count_dropped("queue", count)
            return
        batch = self._build_batch(drained, replaying, last)
        if batch is not None:
            # A description is charged to the batch that ends it, which is the last to hold it.
            size = held_bytes(batch.inferences, batch.retired, batch.unloaded)
            self._queue.append((batch, size))
            self._queue_bytes += size
            self._pending += count
            self._queued += 1
            self._reported_cpu_ns += batch.telemetry_cpu_ns or 0
            self.notify()

    def _count_dropped(self, drop_point: str, count: int) -> None:
        if count:
            self._dropped += count
            self._unreported_drops[drop_point] += count

    def _build_batch(self, drained: DrainResult, replaying: bool, last: bool) -> Batch | None:
        """The batch of all that is new to this destination; None if nothing is.

        While `replaying`, nothing is retired or unloaded: the backlog does not record what was
        loaded.
        """
        ran = {block.plan.guid: block.plan for block in drained.inferences}
        announced, live = self._announced, drained.live
        plans = {**announced.plans, **live.plans, **drained.added.plans, **ran}
        networks = {**announced.networks, **live.networks, **drained.added.networks}
        for plan in ran.values():
            networks.setdefault(plan.network.guid, plan.network)
        self._announced = live = LoadedStructure(networks, plans) if replaying else live
        drops = dict(self._unreported_drops)
        self._unreported_drops.clear()
        totals = drained.totals if self._with_counters else {}
        batch = Batch(
            self._process,
            drained.anchor,
            networks=tuple(n for guid, n in networks.items() if guid not in announced.networks),
            plans=tuple(p for guid, p in plans.items() if guid not in announced.plans),
            inferences=drained.inferences,
            counters=self._counters.changes(totals, drained.anchor.stamp_ns),
            dropped=drops,
            in_flight=drained.in_flight,
            retired=tuple(p for guid, p in plans.items() if guid not in live.plans),
            unloaded=tuple(n for guid, n in networks.items() if guid not in live.networks),
            last=last,
            position=drained.position + drained.lost - sum(drops.values()),
            telemetry_cpu_ns=max(drained.pump_cpu_ns + self._own_cpu_ns - self._reported_cpu_ns, 0),
        )
        in_flight_changed = (drained.in_flight or None) != self._announced_in_flight
        self._announced_in_flight = drained.in_flight or None
        changes = batch.networks, batch.plans, batch.retired, batch.unloaded, batch.counters
        return (
            batch
            if drained.inferences or drops or last or in_flight_changed or any(changes)
            else None
        )

    def peek(self) -> Batch | None:
        """The oldest batch. It stays queued, and counts against the bound, until `complete`."""
        with self._changed:
            return self._queue[0][0] if self._queue else None

    def complete(self, written: int | None = None, *, report: bool = True) -> None:
        """Remove the oldest batch.

        If only `written` of its inferences went, the rest are dropped. With `report`, a later
        batch tells of them and, if nothing went, of the drops that this one was to tell.
        """
        with self._changed:
            batch, size = self._queue.popleft()
            count = batch.inference_count
            self._queue_bytes -= size
            self._pending -= count
            lost = 0 if written is None else count - written
            self._written += count - lost
            self._dropped += lost
            if report and lost:
                self._unreported_drops["write"] += lost
                self._unreported_drops.update({} if written else batch.dropped)
            self._completed += 1
            self._own_cpu_ns = time.thread_time_ns()
            self._changed.notify_all()

    def drop_all(self) -> None:
        """Count all that is queued as dropped, and unsubscribe: the connection has gone."""
        with self._changed:
            while self._queue:
                self.complete(0)
            self.unsubscribe()

    def wait_until_sent(self, timeout_s: float) -> bool:
        """Wait for the batches that are queued now, whatever joins them meanwhile."""
        with self._changed:
            goal = self._queued
            return self._changed.wait_for(lambda: self._completed >= goal, max(timeout_s, 0))
