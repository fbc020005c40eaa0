"""The layout of a record, and the conversion of one plan's records to `Inferences`.

A record is int64 words: a fixed header, a word for each fact, and then the rows' stamps.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ...model import NOT_MEASURED, Column, Fact, Inferences, Plan, RowTimes, facts

log = logging.getLogger(__name__)

SEQUENCE, THREAD, OUTCOME, START, END, TRACE_FLAGS, TRACE_ID = range(7)
SPAN_ID, WAIT, CPU, FACTS = range(8, 12)
"""Where each field starts in a record."""

TIMED, UNTIMED, FIRST_ERROR = range(3)
"""Outcomes. From FIRST_ERROR on, an outcome stands for the name of an exception."""

Resolver = Callable[[], RowTimes | tuple[ArrayLike, ArrayLike]]
"""Gives an inference's rows on the pump's thread: as `RowTimes`, or as their starts and ends."""

Unstamped = tuple[bytes | bytearray, RowTimes | Resolver | None]
"""A record without stamps, and its rows if they were timed some other way."""

UntimedCall = tuple[int, int, int, int, int, bytes, bytes]
"""A call that sampling passed over: its SEQUENCE, THREAD, START and END, the time that its inputs
took, its span and its sizes."""


@dataclass(frozen=True, slots=True)
class Layout:
    """Which facts and stamps a plan's records have."""

    facts: tuple[Fact, ...]
    row_groups: tuple[int, ...]
    """How many rows run back to back in each group. A group has a stamp for its start, and one
    for each row's end. The time between two groups is in no row."""

    @property
    def head_words(self) -> int:
        return FACTS + len(self.facts)

    @property
    def stamp_count(self) -> int:
        return sum(self.row_groups) + len(self.row_groups)

    @property
    def words(self) -> int:
        return self.head_words + self.stamp_count

    def row_starts(self) -> slice | Column:
        """Which stamps are the starts of rows. Each row's end is the stamp after its start."""
        if len(self.row_groups) == 1:
            return slice(0, self.row_groups[0])
        groups = np.repeat(np.arange(len(self.row_groups)), self.row_groups)
        return np.arange(len(groups)) + groups


def to_inferences(
    plan: Plan,
    layout: Layout,
    stamped: Column,
    unstamped: Sequence[Unstamped],
    untimed: Sequence[UntimedCall],
    error_names: Mapping[int, str],
) -> Inferences:
    """Records as columns, in the order of their sequence numbers. `stamped` has one a row."""
    head, calls = stamped[:, : layout.head_words], None
    starts, durations = _stamped_rows(stamped, layout)
    if len(layout.row_groups) > 1:  # the starts are a copy, so the stamps need not stay alive
        head = head.copy()
    if unstamped or untimed:
        heads = _table([record for record, _ in unstamped], layout.head_words)
        head = np.concatenate([head, heads, *([_heads_of(untimed, layout)] if untimed else [])])
        rows = [x for _, x in unstamped]
        starts, durations, calls = _with_unstamped(starts, durations, rows, len(head))
    if (head[1:, SEQUENCE] < head[:-1, SEQUENCE]).any():
        order = np.argsort(head[:, SEQUENCE], kind="stable")
        head, starts, durations = head[order], starts[order], durations[order]
        calls = None if calls is None else calls[order]
    head.flags.writeable = starts.flags.writeable = durations.flags.writeable = False  # shared
    failed = np.flatnonzero(head[:, OUTCOME] >= FIRST_ERROR).tolist()
    octets = head.view(np.uint8)
    return Inferences(
        plan,
        sequence=head[:, SEQUENCE],
        thread_id=head[:, THREAD],
        start_ns=head[:, START],
        end_ns=head[:, END],
        wait_ns=head[:, WAIT],
        cpu_ns=np.minimum(head[:, CPU], np.maximum(head[:, END] - head[:, START], 0)),
        layer_start_ns=starts,
        layer_ns=durations,
        trace_id=octets[:, 8 * TRACE_ID : 8 * SPAN_ID],
        parent_span_id=octets[:, 8 * SPAN_ID : 8 * WAIT],
        trace_flags=octets[:, 8 * TRACE_FLAGS],
        errors={index: error_names[head[index, OUTCOME]] for index in failed},
        facts={fact: head[:, word] for word, fact in enumerate(layout.facts, FACTS)},
        layer_calls=calls,
    )


def _table(lines: Sequence[bytes | bytearray], words: int) -> Column:
    return np.frombuffer(b"".join(lines), np.int64).reshape(len(lines), words)


def _heads_of(untimed: Sequence[UntimedCall], layout: Layout) -> Column:
    """The records of these calls, which neither waited nor planned. Their sizes follow SAMPLED."""
    inputs, planning, sampled = (
        FACTS + layout.facts.index(fact) for fact in (facts.INPUTS, facts.PLANNING, facts.SAMPLED)
    )
    *numbers, spans, sizes = zip(*untimed, strict=True)
    heads, count = np.full((len(untimed), layout.head_words), NOT_MEASURED), len(sizes[0]) // 8
    heads[:, [SEQUENCE, THREAD, START, END, inputs]] = np.array(numbers, np.int64).T
    heads[:, [OUTCOME, WAIT, planning, sampled]] = UNTIMED, 0, 0, 0
    heads[:, TRACE_FLAGS:WAIT] = _table(spans, WAIT - TRACE_FLAGS)
    heads[:, sampled + 1 : sampled + 1 + count] = _table(sizes, count)
    return heads


def _stamped_rows(table: Column, layout: Layout) -> tuple[Column, Column]:
    """The starts and durations of the rows that finished."""
    stamps, rows = table[:, layout.head_words :], layout.row_starts()
    steps = np.diff(stamps)
    starts, durations = stamps[:, rows], steps[:, rows]
    if (failed := table[:, OUTCOME] >= FIRST_ERROR).any():
        # Past a failure the stamps are an earlier run's, so time seems to go backwards there.
        unfinished = np.logical_or.accumulate(steps < 0, axis=1)[:, rows] & failed[:, None]
        starts = np.where(unfinished, NOT_MEASURED, starts)
        durations[unfinished] = NOT_MEASURED
    return starts, durations


def _with_unstamped(
    starts: Column, durations: Column, rows: Sequence[RowTimes | Resolver | None], lines: int
) -> tuple[Column, Column, Column | None]:
    """The two matrices with so many lines, the next from `rows`, and the calls if any repeats."""
    first, width = starts.shape
    both = np.full((2, lines, width), NOT_MEASURED, np.int64)
    both[:, :first] = starts, durations
    calls: Column | None = None
    for index, given in enumerate(rows, first):
        if given is None:
            continue
        try:
            times = resolved(given)
            both[0, index], both[1, index] = times.start_ns, np.maximum(times.own_ns, 0)
            if times.calls is not None:
                calls = np.ones(both.shape[1:], np.int64) if calls is None else calls
                calls[index] = np.maximum(times.calls, 0)
            both[1, index, both[0, index] == NOT_MEASURED] = NOT_MEASURED
        except Exception:
            both[:, index] = NOT_MEASURED
            log.debug("a source did not give its rows' times", exc_info=True)
    if calls is not None:
        calls[both[1] < 0] = NOT_MEASURED
    return both[0], both[1], calls


def resolved(rows: RowTimes | Resolver) -> RowTimes:
    """The rows' times, in whichever form they were given."""
    found = rows if isinstance(rows, RowTimes) else rows()
    if isinstance(found, RowTimes):
        return found
    start_ns, end_ns = (np.asarray(times, np.int64) for times in found)
    return RowTimes(start_ns, end_ns - start_ns)
