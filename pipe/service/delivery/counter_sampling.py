"""One profiler's choice of counters, and their periodic and per-job capture."""

import logging
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from ...model import Counter, now_ns
from ...wire.armnn.commands import Command
from ...wire.armnn.counters import (
    MAX_CAPTURED,
    MAX_VALUE,
    encode_capture,
    encode_directory,
    fit_directory,
)
from ...wire.packets import Kind
from ..counters import CounterHandle, CounterReader, CounterRegistry
from ..recording.catalogue import Catalogue
from ..recording.ring import Ring

log = logging.getLogger(__name__)

MIN_PERIOD_US = 10_000
MAX_JOB_READINGS = 4096
JOB_POLL_NS = 50_000_000


class CounterSampler:
    """Samples the counters that one profiler selected, periodically or around each job.

    A job is an inference: of the network that the selection's object id names, or else of any.
    """

    def __init__(
        self, registry: CounterRegistry, ring: Ring, catalogue: Catalogue, reader: CounterReader
    ) -> None:
        self._catalogue = catalogue
        self._registry, self._ring, self._reader = registry, ring, reader
        self._listed: dict[int, CounterHandle] = {}
        self._registered = 0
        self._periodic = Command(Kind.PERIODIC_SELECTION)
        self._due_ns = 0
        self._job = Command(Kind.JOB_SELECTION)
        self._job_reader = CounterReader({})
        self._job_readings: deque[tuple[bool, int, int, dict[Counter, int]]] = deque()

    def directory(self) -> bytes:
        """The counter directory packet. Only the counters that fit it can be selected."""
        handles = self._registry.handles()
        groups = fit_directory(handle.counters for handle in handles)
        if len(groups) < len(handles) != self._registered:
            left_out = len(handles) - len(groups)
            log.info("%d counters do not fit Arm's directory, and go only to layertap", left_out)
        self._registered = len(handles)
        by_uid = {handle.uid: handle for handle in handles}
        self._listed = {counter.uid: by_uid[group[0].uid] for group in groups for counter in group}
        return encode_directory(groups)

    def select(self, command: Command) -> list[bytes]:
        """Apply a selection. Returns any packets due, then the echo of what was accepted."""
        due = list(self._job_packets())
        uids = tuple(sorted(uid for uid in command.uids if uid in self._listed))[:MAX_CAPTURED]
        if command.kind == Kind.PERIODIC_SELECTION:
            period = command.argument and max(command.argument, MIN_PERIOD_US)
            accepted = self._periodic = Command(command.kind, period, uids)
            self._due_ns = 0
        else:
            self.stop()
            accepted = self._job = replace(command, uids=uids)
            if uids:
                self._ring.set_watchers((*self._ring.watchers, self._watch))
        return [*due, accepted.encode()]

    def stop(self) -> None:
        self._ring.set_watchers(tuple(x for x in self._ring.watchers if x != self._watch))

    def due_ns(self, now_ns: int) -> int | None:
        """When to call `packets` next; None if nothing is selected."""
        times = [self._due_ns] if self._periodic.argument and self._periodic.uids else []
        return min(times + [now_ns + JOB_POLL_NS] * bool(self._job.uids), default=None)

    def packets(self, now_ns: int, final: bool = False) -> Iterator[bytes]:
        """Yield what is due: a changed directory, per-job captures, a periodic capture."""
        if len(self._registry) != self._registered:
            yield self.directory()
        yield from self._job_packets()
        periodic = self._periodic
        if periodic.argument and periodic.uids and (final or now_ns >= self._due_ns):
            period_ns = 1000 * periodic.argument
            on_time = now_ns < self._due_ns + period_ns
            self._due_ns = (self._due_ns if on_time else now_ns) + period_ns
            values = _values(self._reader, self._totals(periodic.uids))
            yield encode_capture(Kind.PERIODIC_CAPTURE, now_ns, values)

    def _totals(self, uids: tuple[int, ...]) -> dict[Counter, int]:
        handles = dict.fromkeys(handle for uid in uids if (handle := self._listed.get(uid)))
        return {c: total for c, total in self._registry.totals(handles).items() if c.uid in uids}

    def _watch(self, network: int, finished: bool) -> None:
        """Read the counters as a job starts or ends, in the inference's thread.

        If the backlog is full the reading is skipped, and its increase shows in the next.
        """
        job = self._job
        if len(self._job_readings) < MAX_JOB_READINGS and (
            job.argument == network or job.argument not in self._catalogue.live.networks
        ):
            self._job_readings.append((finished, now_ns(), job.argument, self._totals(job.uids)))

    def _job_packets(self) -> Iterator[bytes]:
        for _ in range(len(self._job_readings)):
            finished, time_ns, job, totals = self._job_readings.popleft()
            kind = Kind.AFTER_JOB if finished else Kind.BEFORE_JOB
            yield encode_capture(kind, time_ns, _values(self._job_reader, totals), job)


def _values(reader: CounterReader, totals: dict[Counter, int]) -> list[tuple[int, int]]:
    return [(c.uid, reader.value(c, total, MAX_VALUE)) for c, total in totals.items()]
