"""The hot path: what an inference does to be recorded. It never raises, waits or drops the GIL."""

import struct
import sys
from array import array
from dataclasses import replace
from time import thread_time_ns

import numpy as np

from ...model import NOT_MEASURED, Fact, Plan, RowTimes, facts, now_ns
from .caller import current_span, this_thread
from .catalogue import Catalogue
from .records import (
    CPU,
    END,
    FACTS,
    OUTCOME,
    SEQUENCE,
    START,
    THREAD,
    TIMED,
    TRACE_FLAGS,
    UNTIMED,
    WAIT,
    Layout,
    Resolver,
)
from .ring import BEGUN, NEXT_SEQUENCE, RUNNING, UNRECORDED, Ring

CPU_TIME_EVERY_NS = 200_000
"""Thread time costs a system call, up to 1 µs. This spacing holds two of them to 1%."""

_SPAN_BYTES = slice(8 * TRACE_FLAGS, 8 * WAIT)
_pack_word = struct.Struct("=q").pack_into
_modules = sys.modules


class Recorder:
    """Records the inferences of one plan, for one thread at a time.

    Call `begin`, write `stamps[i + 1]` as row `i` ends, then call exactly one of `commit`,
    `commit_untimed`, `commit_later` and `fail`. Or call `report` alone, once it is over.
    """

    __slots__ = (
        "_blank_facts", "_catalogue", "_cost", "_cpu_due_ns", "_cpu_start_ns", "_fact_words",
        "_has_stamps", "_head", "_network_counts", "_noted", "_records", "_ring", "_running_in",
        "_stamp_bytes", "_stamp_words", "_words", "stamps",
    )  # fmt: skip

    def __init__(
        self, ring: Ring, catalogue: Catalogue, plan: Plan, layout: Layout | None = None
    ) -> None:
        layout = layout or Layout((), (len(plan.workloads),))
        self._ring, self._catalogue = ring, catalogue
        self._running_in: object = None
        self._cpu_due_ns = self._cpu_start_ns = 0
        self._noted, self._has_stamps = False, True
        self._blank_facts = array("q", [NOT_MEASURED] * (layout.head_words - WAIT))
        self._use(plan, layout, bytearray(8 * WAIT) + self._blank_facts.tobytes())
        self._network_counts = self._records.network_counts
        self._stamp_bytes = bytearray(8 * layout.stamp_count)
        self._stamp_words = memoryview(self._stamp_bytes).cast("q")
        self.stamps = np.frombuffer(self._stamp_bytes, np.int64)
        """Nanoseconds of CLOCK_MONOTONIC_RAW, at an address that never changes."""

    def __del__(self) -> None:
        if self._running_in is self._ring.epoch:
            self._network_counts[RUNNING] -= 1

    def begin(self, wait_ns: int = 0, timed: bool = True) -> None:
        """Start an inference, for which the caller has already waited `wait_ns`.

        One that will not be `timed` row by row goes without its CPU time too.
        """
        self._open()
        try:
            self._words[WAIT] = wait_ns
        except (TypeError, ValueError):
            self._words[WAIT] = NOT_MEASURED
        start_ns = now_ns()
        if start_ns < self._cpu_due_ns or not timed:
            self._cpu_start_ns = NOT_MEASURED
        else:
            self._cpu_due_ns = start_ns + CPU_TIME_EVERY_NS
            self._cpu_start_ns = thread_time_ns()
            start_ns = now_ns()
        self._words[START] = self._stamp_words[0] = start_ns

    def note(self, fact: Fact, value: int, *, keep: bool = False) -> None:
        """Give a fact of the inference that ends next; with `keep`, of all later ones too.

        A value that is no whole number from 0 to 2**63 counts as not measured.
        """
        if (word := self._fact_words.get(fact) or self._add_fact(fact)) is None:
            return
        try:
            self._words[word] = max(int(value), NOT_MEASURED)
        except (TypeError, ValueError, OverflowError):
            self._words[word] = NOT_MEASURED
        if keep:
            self._blank_facts[word - WAIT] = self._words[word]
        else:
            self._noted = True

    def commit(self) -> None:
        """End an inference whose every row was stamped. It ends where its last row does."""
        self._close(TIMED, end_ns=self._stamp_words[-1])

    def commit_untimed(self) -> None:
        """End an inference that is timed as a whole, but not row by row."""
        self._close(UNTIMED)

    def commit_later(self, resolve: Resolver) -> None:
        """End an inference whose rows a device timed.

        The pump's thread calls `resolve` for each row's start and end, on the stamps' clock, or
        for their `RowTimes`.
        """
        self._close(UNTIMED, resolve)

    def fail(self, error_type: str) -> None:
        """End an inference that raised the exception of this name."""
        self._close(self._ring.outcome_of(error_type))

    def report(
        self,
        start_ns: int,
        end_ns: int,
        rows: RowTimes | Resolver | None = None,
        *,
        error_type: str | None = None,
        thread_id: int | None = None,
    ) -> None:
        """Record an inference that is already over, in place of `begin` and its ending.

        Without `rows` it is timed only as a whole. Give `thread_id` if another thread ran it.
        """
        ring, words = self._ring, self._words
        ring.counts[BEGUN] += 1
        try:
            words[START], words[END] = start_ns, end_ns
            words[THREAD] = this_thread.id if thread_id is None else thread_id
        except (TypeError, ValueError):
            ring.lost += 1
            return
        if "opentelemetry.trace" in _modules:
            self._head[_SPAN_BYTES] = current_span() if thread_id is None else bytes(32)
        words[OUTCOME] = UNTIMED if error_type is None else ring.outcome_of(error_type)
        self._store(False, rows, end_ns)

    def count_only(self) -> None:
        """Count an inference as run but not subscribed, in place of `begin` and its ending."""
        self._ring.counts[BEGUN] += 1
        self._ring.counts[UNRECORDED] += 1

    def _open(self) -> None:
        """Count an inference as begun, and note the caller's span."""
        ring = self._ring
        ring.counts[BEGUN] += 1
        if self._running_in is not ring.epoch:
            self._running_in = ring.epoch
            self._network_counts[RUNNING] += 1
        if "opentelemetry.trace" in _modules:
            self._head[_SPAN_BYTES] = current_span()
        if ring.watchers:
            self._notify_watchers(False)

    def _close(self, outcome: int, rows: Resolver | None = None, end_ns: int | None = None) -> None:
        """End the inference that `_open` began: now, unless `end_ns` says when."""
        ring, words = self._ring, self._words
        if self._running_in is not ring.epoch:  # ended twice, or begun before a fork
            return
        self._running_in = None
        self._network_counts[RUNNING] -= 1
        words[THREAD], words[OUTCOME] = this_thread.id, outcome
        if self._cpu_start_ns >= 0:
            words[CPU] = thread_time_ns() - self._cpu_start_ns
        self._store(outcome != UNTIMED and self._has_stamps, rows, end_ns)
        if ring.watchers:
            self._notify_watchers(True)

    def _store(self, stamped: bool, rows: RowTimes | Resolver | None, end_ns: int | None) -> None:
        """Number the record, and copy it into the ring if there is room."""
        ring, records, words, counts = self._ring, self._records, self._words, self._network_counts
        words[SEQUENCE] = counts[NEXT_SEQUENCE]
        counts[NEXT_SEQUENCE] += 1
        record = self._head + self._stamp_bytes if stamped else self._head[:]
        if self._noted:
            words[WAIT:], self._noted = self._blank_facts, False
        else:
            words[WAIT], words[CPU] = self._blank_facts[0], NOT_MEASURED
        if ring.admit(self._cost if rows is None else records.deferred_cost):
            # The clock is read last, so that the inference covers its own recording.
            _pack_word(record, 8 * END, now_ns() if end_ns is None else end_ns)
            if stamped:
                records.stamped.append(record)
            else:
                records.unstamped.append((record, rows))
            ring.filled[records] = None

    def _add_fact(self, fact: Fact) -> int | None:
        """Widen the records by a word for this fact, and give its index; None past the limit."""
        layout = self._records.layout
        if len(layout.facts) >= facts.MAX_NOTED_FACTS or not isinstance(fact, Fact):
            return None
        self._blank_facts.append(NOT_MEASURED)
        wider = replace(layout, facts=(*layout.facts, fact))
        self._use(self._records.plan, wider, self._head + self._blank_facts[-1:].tobytes())
        return layout.head_words

    def _use(self, plan: Plan, layout: Layout, head: bytearray) -> None:
        self._records = self._catalogue.records_of(plan, layout)
        self._cost = self._records.record_cost
        self._head, self._words = head, memoryview(head).cast("q")
        self._fact_words = {facts.WAIT: WAIT, facts.CPU: CPU}
        self._fact_words |= {fact: word for word, fact in enumerate(layout.facts, FACTS)}

    def _notify_watchers(self, finished: bool) -> None:
        for watcher in self._ring.watchers:
            watcher(self._records.plan.network.guid, finished)
