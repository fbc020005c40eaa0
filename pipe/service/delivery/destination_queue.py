"""One destination's bounded queue of batches, and its account of every inference."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ...model import Batch, Counter, Inferences, Process
from ..counters import CounterReader
from ..recording.catalogue import Loaded
from ..recording.pump import Drained

QUEUE_RINGS = 4
"""A queue may hold this many times `ring_bytes`: as columns, a ring's records double in size."""


@dataclass(frozen=True, slots=True)
class Accounting:
    """run = written + dropped + not_subscribed + pending, at every instant."""

    run: int = 0
    written: int = 0
    dropped: int = 0
    not_subscribed: int = 0
    """Run while nobody listened, or with the timeline off."""
    pending: int = 0
    """Queued. A flush brings it to 0."""


def _cost(inferences: tuple[Inferences, ...]) -> int:
    return 2048 + sum(2048 + len(block) * 80 + 2 * block.layer_ns.nbytes for block in inferences)


class DestinationQueue:
    """The pump offers rounds; the destination's thread takes batches and says how each fared.

    Loaded and counters are worked out as differences from what this destination has been told.
    So a round that finds the queue full costs only its inferences, and a late subscriber is no
    special case.
    """

    def __init__(
        self, process: Process, ring_bytes: int, inherited: Mapping[Counter, int], past: bool
    ) -> None:
        self.notify: Callable[[], object] = lambda: None
        """Called when there is something to take."""
        self._process, self._ring_bytes, self._keeps_past = process, ring_bytes, past
        self._changed = threading.Condition()
        self._counters = CounterReader(inherited)
        self._subscribed = self._with_counters = False
        self._told = Loaded()
        self._told_in_flight: Mapping[int, int] | None = None
        self._untold_losses: dict[str, int] = {}
        self._queue: deque[Batch] = deque()
        self._past: deque[Drained] = deque()
        self._queue_bytes = self._past_bytes = self._queued = self._settled = 0
        self._run = self._written = self._dropped = self._pending = 0
        self._own_cpu_ns = self._told_cpu_ns = 0

    def accounting(self, unrecorded: int) -> Accounting:
        with self._changed:
            run = self._run + unrecorded
            unheard = run - self._written - self._dropped - self._pending
            return Accounting(run, self._written, self._dropped, unheard, self._pending)

    def subscribe(self, *, with_past: bool = False, with_counters: bool = True) -> None:
        """Start from nothing told. The past is only what was never queued, so none goes twice."""
        with self._changed:
            self._subscribed, self._with_counters = True, with_counters
            self._told, self._told_in_flight = Loaded(), None
            self._counters.introduce_again()
            for earlier in self._past if with_past else ():
                self._enqueue(replace(earlier, live=self._told), keep=True)
            self._past.clear()
            self._past_bytes = 0

    def unsubscribe(self) -> None:
        with self._changed:
            self._subscribed = False
            self._untold_losses = {}

    def offer(self, found: Drained, last: bool = False) -> None:
        with self._changed:
            self._run = found.position + found.run
            if self._subscribed:
                self._enqueue(found, last=last)
            elif self._keeps_past and found.run:
                self._remember(found)

    def _remember(self, found: Drained) -> None:
        kept = Drained(
            found.anchor, found.position, Loaded(), Loaded(), found.inferences, found.lost
        )
        self._past.append(kept)
        self._past_bytes += _cost(kept.inferences)
        while self._past_bytes > self._ring_bytes and len(self._past) > 1:
            self._past_bytes -= _cost(self._past.popleft().inferences)

    def _enqueue(self, found: Drained, *, keep: bool = False, last: bool = False) -> None:
        count = found.run - found.lost
        self._lose("ring", found.lost)
        if self._queue_bytes > QUEUE_RINGS * self._ring_bytes and not last:
            self._lose("queue", count)
            return
        batch = self._news(found, keep, last)
        if batch is not None:
            self._queue.append(batch)
            self._queue_bytes += _cost(batch.inferences)
            self._pending += count
            self._queued += 1
            self._told_cpu_ns += batch.telemetry_cpu_ns or 0
            self.notify()

    def _lose(self, stage: str, count: int) -> None:
        if count:
            self._dropped += count
            self._untold_losses[stage] = self._untold_losses.get(stage, 0) + count

    def _news(self, found: Drained, keep: bool, last: bool) -> Batch | None:
        """With `keep`, nothing is said to have ended: the round does not know what is live."""
        ran = {block.plan.guid: block.plan for block in found.inferences}
        told, live = self._told, found.live
        plans = {**told.plans, **live.plans, **found.added.plans, **ran}
        networks = {**told.networks, **live.networks, **found.added.networks}
        for plan in ran.values():
            networks.setdefault(plan.network.guid, plan.network)
        self._told = live = Loaded(networks, plans) if keep else live
        losses, self._untold_losses = self._untold_losses, {}
        totals = found.totals if self._with_counters else {}
        batch = Batch(
            self._process,
            found.anchor,
            networks=tuple(n for guid, n in networks.items() if guid not in told.networks),
            plans=tuple(p for guid, p in plans.items() if guid not in told.plans),
            inferences=found.inferences,
            counters=self._counters.changes(totals, found.anchor.stamp_ns),
            dropped=losses,
            in_flight=found.in_flight,
            retired=tuple(p for guid, p in plans.items() if guid not in live.plans),
            unloaded=tuple(n for guid, n in networks.items() if guid not in live.networks),
            last=last,
            position=found.position + found.lost - sum(losses.values()),
            telemetry_cpu_ns=max(found.pump_cpu_ns + self._own_cpu_ns - self._told_cpu_ns, 0),
        )
        moved = (found.in_flight or None) != self._told_in_flight
        self._told_in_flight = found.in_flight or None
        changes = batch.networks, batch.plans, batch.retired, batch.unloaded, batch.counters
        return batch if found.inferences or losses or last or moved or any(changes) else None

    def peek(self) -> Batch | None:
        """The oldest batch. It stays queued, and counts against the bound, until `settle`."""
        with self._changed:
            return self._queue[0] if self._queue else None

    def settle(self, written: int | None = None, stage: str = "write") -> None:
        """Be done with the oldest batch: all of it was written, or only so many inferences."""
        with self._changed:
            batch = self._queue.popleft()
            count = batch.inference_count
            self._queue_bytes -= _cost(batch.inferences)
            self._pending -= count
            self._written += count if written is None else written
            self._lose(stage, 0 if written is None else count - written)
            self._settled += 1
            self._own_cpu_ns = time.thread_time_ns()
            self._changed.notify_all()

    def abandon(self) -> None:
        """The listener has gone, and what was queued for it is lost."""
        with self._changed:
            while self._queue:
                self.settle(0)
            self.unsubscribe()

    def wait_until_sent(self, timeout_s: float) -> bool:
        """Wait for the batches that are queued now, whatever joins them meanwhile."""
        with self._changed:
            goal = self._queued
            return self._changed.wait_for(lambda: self._settled >= goal, max(timeout_s, 0))
