"""Reads many small batches as one, for a reader that wants only their inferences.

A slow service's batches hold an inference or two, and numpy's cost for each call then outweighs all
else. But tables of one layout differ only in their numbers, so they are stacked and read at once.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ...model import NOT_MEASURED, Batch, ClockAnchor, Column, Inferences, Process
from ...model.inferences import concatenate, select
from . import layout, tables
from .tables import HEAD, MATRIX, SIZES

MAX_MERGED_BYTES = 8 << 10
"""A larger batch is read alone just as fast."""
_MAX_LAYOUTS = 1024
_CLOCK_STEP_NS = 10**7
_BASE_BYTES = dict(zip(b"bhiq", (1, 2, 4, 8), strict=True))


@dataclass(slots=True)
class _Layout:
    """The tables that share their plan, their counts, their columns and the sizes of all those."""

    example: Inferences
    """The first of them, which the ordinary reader has checked."""
    fact_ids: list[int]
    figures: int
    waiting: list[bytes] = field(default_factory=list)


class Merger:
    """Holds back one stream's plain batches: those with no notes, in layouts that were seen before.

    Their counter samples and their inferences in flight are left out.
    """

    def __init__(self) -> None:
        self.figures = 0
        """What is held back, as `tables.figures` counts it."""
        self._layouts: dict[bytes, _Layout] = {}
        self._matrices_at: dict[bytes, int] = {}
        self._anchor: ClockAnchor | None = None
        self._offset_ns = 0
        self._cpu_ns: int | None = None
        self._held = False

    def learn(self, body: bytes, batch: Batch) -> None:
        """Note the layouts of a batch that the ordinary reader has decoded."""
        if batch.plans or batch.retired or batch.unloaded or len(self._layouts) > _MAX_LAYOUTS:
            self._layouts.clear()  # an id may be gone
            self._matrices_at.clear()
        if len(body) <= MAX_MERGED_BYTES:
            for (key, table), runs in zip(self._tables(body), batch.inferences, strict=False):
                _, _, count, timed, *widths, matrices, _ = HEAD.unpack_from(table)
                ids = _ids(table, sum(widths))
                is_known = max(key[len(key) - 2 * matrices :][:matrices], default=0) <= tables.CALLS
                if timed in (0, count) and is_known and len(set(ids)) == len(ids):
                    figures = tables.figures(count, timed, len(runs.plan.workloads), len(ids))
                    facts = sorted(number for number in ids if number >= layout.PROCESS_ID)
                    self._layouts.setdefault(
                        key, _Layout(runs, facts, max(figures, len(table) // 8))
                    )

    def hold(self, body: bytes, inferences: int) -> bool:
        """Hold a batch back if it is plain and has so many inferences. Returns whether it was."""
        try:
            flags, stamp_ns, unix_ns, _, cpu_ns, note_bytes, *_ = layout.HEADER.unpack_from(body)
            if note_bytes or flags & layout.LAST or cpu_ns < 0 or len(body) > MAX_MERGED_BYTES:
                return False
            found = [(self._layouts[key], table) for key, table in self._tables(body)]
        except (KeyError, ValueError, struct.error):
            return False
        offset_ns = unix_ns - stamp_ns if flags & layout.HAS_ANCHOR else None
        if inferences != sum([len(known.example.start_ns) for known, _ in found]):
            return False
        if not self._held:
            self._anchor = None if offset_ns is None else ClockAnchor(stamp_ns, unix_ns)
            self._held, self._offset_ns = True, offset_ns or 0
        elif abs((offset_ns or 0) - self._offset_ns) > _CLOCK_STEP_NS:
            return False
        if flags & layout.HAS_CPU:
            self._cpu_ns = (self._cpu_ns or 0) + cpu_ns
        for known, table in found:
            known.waiting.append(table)
            self.figures += known.figures
        return True

    def release(self, process: Process) -> Iterator[Batch]:
        """Yield what is held back as one batch, with a block for each plan."""
        if self._held:
            by_plan: dict[int, list[Inferences]] = {}
            for known in self._layouts.values():
                if known.waiting:
                    by_plan.setdefault(known.example.plan.guid, []).append(_unpack_stack(known))
            joined = map(concatenate, by_plan.values())
            blocks = tuple(select(runs, runs.sequence.argsort(kind="stable")) for runs in joined)
            batch = Batch(process, self._anchor, inferences=blocks, telemetry_cpu_ns=self._cpu_ns)
            self._held, self._cpu_ns, self.figures = False, None, 0
            yield batch

    def _tables(self, body: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield each table of a batch, after the bytes that determine its layout."""
        note_bytes, samples, running, count = layout.HEADER.unpack_from(body)[5:]
        at = layout.HEADER.size + note_bytes
        at += samples * layout.SAMPLE.size + running * layout.IN_FLIGHT.size
        for _ in range(count):
            head = HEAD.unpack_from(body, at)
            table, width = body[at : (at := at + head[0])], sum(head[4:9])
            if at > len(body) or not table:
                raise ValueError("a table runs past its end")
            key = table[: HEAD.size + 5 * width]
            if (first := self._matrices_at.get(key)) is None:
                first = len(key) + sum(map(_BASE_BYTES.__getitem__, key[HEAD.size :][:width]))
                if len(self._matrices_at) <= 2 * _MAX_LAYOUTS:
                    self._matrices_at[key] = first
            stop = first + head[9] * MATRIX.size
            ids, sizes = table[first : stop : MATRIX.size], table[first + 1 : stop : MATRIX.size]
            yield key + ids + sizes, table


def _ids(table: bytes, width: int) -> tuple[int, ...]:
    return struct.unpack_from(f"<{width}I", table, HEAD.size + width)


def _unpack_stack(known: _Layout) -> Inferences:
    """Read and forget the waiting tables of a layout, as `tables.unpack_table` would each."""
    first, stack, data = known.waiting[0], len(known.waiting), b"".join(known.waiting)
    known.waiting = []
    length, _, count, timed, *widths, matrix_count, trace_bytes = HEAD.unpack_from(first)
    width, rows = sum(widths), len(known.example.plan.workloads)

    def base(at: int, size: int) -> Column:
        values = np.ndarray(stack, f"<i{size}", data, at, (length,))
        return values.astype(np.int64).repeat(count)[:, None]

    bases, at = [], HEAD.size + 5 * width
    for code in first[HEAD.size :][:width]:
        bases.append(base(at, _BASE_BYTES[code]))
        at += _BASE_BYTES[code]
    places = range(at, (at := at + matrix_count * MATRIX.size), MATRIX.size)
    matrices = [(first[place], first[place + 1], base(place + 2, 8)) for place in places]
    sizes = np.repeat(SIZES, widths).tolist()
    record = sum(sizes) + trace_bytes + (rows * sum(x[1] for x in matrices) if timed else 0)

    def take(size: int, columns: int = 1) -> Column:
        """Return the next `columns` values of every record."""
        nonlocal at
        if not size:
            return np.zeros((stack * count, columns), np.int64)
        shape, strides = (stack, count, columns), (length, record, size)
        stored = np.ndarray(shape, tables.TYPES[size], data, at, strides)
        at += size * columns
        return stored.astype(np.int64).reshape(-1, columns)

    values = ((take(size) + low)[:, 0] for size, low in zip(sizes, bases, strict=True))
    columns = dict(zip(_ids(first, width), values, strict=True))
    trace = take(1, trace_bytes).astype(np.uint8) if trace_bytes else None
    found = {number: take(size, rows) + low for number, size, low in matrices if timed}
    return _inferences(known, columns.__getitem__, trace, found)


def _inferences(
    known: _Layout,
    column: Callable[[int], Column],
    trace: np.ndarray | None,
    rows: dict[int, Column],
) -> Inferences:
    def measured(number: int) -> Column:
        return np.maximum(column(number), NOT_MEASURED)

    start_ns, example = column(tables.START), known.example
    if trace is None or trace.shape[1] < tables.TRACE_BYTES:
        trace = np.zeros((len(start_ns), tables.TRACE_BYTES), np.uint8)
    starts = own_ns = tables.not_measured(len(start_ns), len(example.plan.workloads))
    if rows:
        own_ns = rows[tables.OWN]
        starts = tables.row_starts(start_ns, own_ns, rows[tables.GAP])
    return replace(
        example,
        sequence=column(tables.SEQUENCE),
        thread_id=column(tables.THREAD),
        start_ns=start_ns,
        end_ns=start_ns + column(tables.DURATION),
        wait_ns=measured(tables.WAIT),
        cpu_ns=measured(tables.CPU),
        layer_start_ns=starts,
        layer_ns=own_ns,
        trace_id=trace[:, :16],
        parent_span_id=trace[:, 16:24],
        trace_flags=trace[:, 24],
        errors={},
        facts=dict(zip(example.facts, map(measured, known.fact_ids), strict=False)),
        layer_calls=rows[tables.CALLS].clip(NOT_MEASURED) if tables.CALLS in rows else None,
    )
