"""The hot path: what an inference does to be recorded. It never raises, waits or drops the GIL."""

import struct
import sys
import threading
from time import thread_time_ns

import numpy as np

from ...model import NOT_MEASURED, now_ns
from .ring import STAMPS, TIMED, TRACE_FLAGS, UNTIMED, PlanRecords, Resolver, Ring

CPU_TIME_EVERY_NS = 200_000
"""Thread time costs a system call, up to 1 µs. This spacing holds two of them to 1%."""

_pack_header = struct.Struct("=5q").pack_into
_pack_span = struct.Struct("=B7x16s8s").pack_into
_modules = sys.modules


class _ThisThread(threading.local):
    """Caches the kernel's id of each thread, which would cost every inference a system call."""

    def __init__(self) -> None:
        self.id = threading.get_native_id()


_this_thread = _ThisThread()


def refresh_thread_id() -> None:
    """Read the thread's id again. The thread that survives a fork has a new one."""
    _this_thread.id = threading.get_native_id()


class Recorder:
    """Records the inferences of one plan, for one thread at a time.

    Call `begin`, write `stamps[i + 1]` as row `i` ends, then call exactly one of `commit`,
    `commit_untimed`, `commit_later` and `fail`.
    """

    __slots__ = (
        "_context", "_cost", "_cpu_due_ns", "_cpu_ns", "_key", "_plan_records", "_record",
        "_ring", "_wait_ns", "_words", "stamps",
    )  # fmt: skip

    def __init__(self, ring: Ring, plan_records: PlanRecords) -> None:
        self._ring, self._plan_records, self._cost, self._key = (
            ring,
            plan_records,
            plan_records.record_cost,
            id(self),
        )
        self._record = bytearray(8 * (STAMPS + len(plan_records.plan.workloads) + 1))
        self._words = memoryview(self._record).cast("q")
        self._context: object = None
        self._cpu_due_ns = self._cpu_ns = self._wait_ns = 0
        self.stamps = np.frombuffer(self._record, np.int64)[STAMPS:]
        """Nanoseconds of CLOCK_MONOTONIC_RAW, at an address that never changes."""

    def __del__(self) -> None:
        self._plan_records.running.discard(self._key)

    def begin(self, wait_ns: int = 0, timed: bool = True) -> None:
        """Start an inference, for which the caller has already waited `wait_ns`.

        One that will not be `timed` row by row goes without its CPU time too.
        """
        ring = self._ring
        ring.begun += 1
        self._plan_records.running.add(self._key)
        self._wait_ns = wait_ns
        if "opentelemetry.trace" in _modules:
            self._record_span()
        if ring.watchers:
            self._notify_watchers(False)
        start_ns = now_ns()
        if start_ns < self._cpu_due_ns or not timed:
            self._cpu_ns = NOT_MEASURED
        else:
            self._cpu_due_ns = start_ns + CPU_TIME_EVERY_NS
            self._cpu_ns = thread_time_ns()
            start_ns = now_ns()
        self._words[STAMPS] = start_ns

    def commit(self, _outcome: int = TIMED, _resolve: Resolver | None = None) -> None:
        """End an inference whose every row was stamped."""
        ring, plan_records, cpu_ns = self._ring, self._plan_records, self._cpu_ns
        try:
            plan_records.running.remove(self._key)
        except KeyError:  # ended twice, or begun before a fork
            return
        if cpu_ns >= 0:
            cpu_ns = min(thread_time_ns() - cpu_ns, self._words[-1] - self._words[STAMPS])
        sequence, record = next(plan_records.sequence), self._record
        try:
            _pack_header(record, 0, sequence, _this_thread.id, self._wait_ns, cpu_ns, _outcome)
        except struct.error:
            _pack_header(record, 0, sequence, _this_thread.id, NOT_MEASURED, cpu_ns, _outcome)
        if _resolve is not None:
            if ring.admit(plan_records.unresolved_cost):
                plan_records.unresolved.append((bytes(record), _resolve))
        elif (used := ring.used + self._cost) <= ring.wake_at:  # `admit`, without the call
            ring.used = used
            plan_records.records.append(self._words.tobytes())
        elif ring.admit(self._cost):
            plan_records.records.append(self._words.tobytes())
        ring.filled[plan_records] = None
        if ring.watchers:
            self._notify_watchers(True)

    def commit_untimed(self) -> None:
        """End an inference that is timed as a whole, but not row by row."""
        self._words[-1] = now_ns()
        self.commit(UNTIMED)

    def commit_later(self, resolve: Resolver) -> None:
        """End an inference whose rows a device timed.

        The pump's thread calls `resolve` for each row's start and end, on the stamps' clock.
        """
        self._words[-1] = now_ns()
        self.commit(UNTIMED, resolve)

    def fail(self, error_type: str) -> None:
        """End an inference that raised the exception of this name."""
        self._words[-1] = now_ns()
        self.commit(self._ring.outcome_of(str(error_type)[:200]))

    def count_only(self) -> None:
        """Count an inference as run but not subscribed, in place of `begin` and its ending."""
        self._ring.begun += 1
        self._ring.unrecorded += 1

    def _record_span(self) -> None:
        """Write the ids of the caller's current OpenTelemetry span into the record."""
        try:
            context = _modules["opentelemetry.context"].get_current()
            if context is self._context:  # contexts are immutable
                return
            self._context = context
            span = _modules["opentelemetry.trace"].get_current_span(context).get_span_context()
            ids = span.trace_id.to_bytes(16), span.span_id.to_bytes(8)
            _pack_span(self._record, 8 * TRACE_FLAGS, span.trace_flags, *ids)
        except Exception:  # half imported, or a span of the application's own making
            self._context = None
            _pack_span(self._record, 8 * TRACE_FLAGS, 0, b"", b"")

    def _notify_watchers(self, finished: bool) -> None:
        for watcher in self._ring.watchers:
            watcher(self._plan_records.plan.network.guid, finished)
