"""Inferences as a table of fixed-size records, each column as narrow as its values allow.

A slow model's tables hold one or two inferences, so the number of numpy calls decides the speed of
reading. Columns are therefore ordered by size, and all those of one size are read in one call.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...model import NOT_MEASURED, Column, Fact, Inferences, Plan
from ...model.facts import MAX_FACTS
from .layout import PROCESS_ID

PACKET_FIGURES = 1 << 17
"""A batch with more than this is split, to keep a packet near a megabyte at most."""

HEAD = struct.Struct("<4I5H2B")
"""The table's length in bytes, its plan's id, its inferences and how many of them are timed; the
number of columns of each of SIZES; the number of matrices, and the bytes of trace context."""
MATRIX = struct.Struct("<BBq")
"""A matrix's id, the size of its values, and their base."""
SIZES = 8, 4, 2, 1, 0

SEQUENCE, THREAD, START, DURATION, WAIT, CPU, TIMED = range(7)
"""The built-in columns. Any other has the id of a declared fact."""
OWN, GAP, CALLS = range(3)
"""The matrices, which have a value for each row of each timed inference."""

TRACE_BYTES = 25
TYPES: dict[int, np.dtype[Any]] = {8: np.dtype("<i8")} | {n: np.dtype(f"<u{n}") for n in (4, 2, 1)}
_BASE_CODES = ("b", 1 << 7), ("h", 1 << 15), ("i", 1 << 31), ("q", 1 << 63)
_UNTIMED_ROWS_A_FIGURE = 8
_STACKED_INFERENCES = 1024


def figures(count: int, timed: int, rows: int, facts: int) -> int:
    """What a table counts against PACKET_FIGURES. Untimed rows take memory, though no bytes."""
    untimed_rows = (count - timed) * (rows // _UNTIMED_ROWS_A_FIGURE)
    return count * (PROCESS_ID + facts) + timed * rows + untimed_rows


def timed_mask(runs: Inferences) -> NDArray[np.bool_]:
    """Mask of the inferences that have a time for any row."""
    is_measured = runs.layer_ns != NOT_MEASURED
    timed: NDArray[np.bool_] = is_measured[:, :1].any(axis=1)
    # Usually the first row tells. Counting shows that far sooner than a pass along each inference.
    if timed.all() or np.count_nonzero(is_measured) == np.count_nonzero(is_measured[timed]):
        return timed
    return np.asarray(is_measured.any(axis=1))


def pack_table(runs: Inferences, plan_id: int, id_of: Callable[[Fact], int]) -> bytes:
    """Pack one inference or more. A fact that none of them has is left out."""
    count, timed = len(runs), timed_mask(runs)
    timed_count = int(np.count_nonzero(timed))
    facts = dict(itertools.islice(runs.facts.items(), MAX_FACTS))
    own = runs.sequence, runs.thread_id, runs.start_ns, runs.duration_ns, runs.wait_ns, runs.cpu_ns
    values = [*own, timed, *facts.values()]
    lows, highs = _extremes(values)
    highs[START] = max(highs[START], lows[START] + 1)  # so that a record is never empty
    kept = [(number, number) for number in range(TIMED + 1)]
    kept += [(at, id_of(fact)) for at, fact in enumerate(facts, TIMED + 1) if highs[at] >= 0]
    columns = [(_size(lows[at], highs[at]), number, lows[at], at) for at, number in kept]
    columns.sort(key=lambda column: -column[0])
    sizes, ids, bases, places = zip(*columns, strict=True)
    counts = [sizes.count(size) for size in SIZES]
    record = [np.empty((count, sum(sizes)), np.uint8)]
    for size, base, at, end in zip(sizes, bases, places, itertools.accumulate(sizes), strict=True):
        if size:
            record[0][:, end - size : end].view(TYPES[size])[:, 0] = values[at] - base
    trace = runs.trace_id, runs.parent_span_id, runs.trace_flags[:, None]
    if traced := any(map(_has_any, trace)):
        record += trace
    matrices, rows = _pack_rows(runs, timed, timed_count) if timed_count else ([], [])
    if timed_count == count:
        record, rows = record + rows, []
    codes = "".join(next(code for code, top in _BASE_CODES if -top <= x < top) for x in bases)
    body = b"".join([
        codes.encode(), struct.pack(f"<{len(ids)}I{codes}", *ids, *bases), *matrices,
        *(np.concatenate(parts, axis=1).tobytes() for parts in (rows, record) if parts),
    ])  # fmt: skip
    shape = count, timed_count, *counts, len(matrices), TRACE_BYTES * traced
    return HEAD.pack(HEAD.size + len(body), plan_id, *shape) + body


def _has_any(part: NDArray[np.uint8]) -> bool:
    """Whether any value is not 0. A source without tracing may give one row, broadcast."""
    return bool((part if part.strides[0] else part[0]).any())


def _extremes(columns: list[Any]) -> tuple[list[int], list[int]]:
    """Each column's least and greatest value. Stacking long ones would cost many page faults."""
    if len(columns[0]) > _STACKED_INFERENCES:
        return [int(x.min()) for x in columns], [int(x.max()) for x in columns]
    stacked = np.array(columns, np.int64)
    return stacked.min(axis=1).tolist(), stacked.max(axis=1).tolist()


def _pack_rows(
    runs: Inferences, timed: NDArray[np.bool_], timed_count: int
) -> tuple[list[bytes], list[NDArray[np.uint8]]]:
    """The descriptions and the bytes of the timed inferences' matrices.

    A row's start is stored as the gap since the previous row's end, which is usually 0.
    """
    chosen = slice(None) if timed_count == len(runs) else timed
    own_ns, starts = runs.layer_ns[chosen], runs.layer_start_ns[chosen]
    gaps = np.empty(own_ns.shape, np.int64)
    gaps[:, 0] = starts[:, 0] - runs.start_ns[chosen]
    np.subtract(starts[:, 1:], starts[:, :-1], out=gaps[:, 1:])
    gaps[:, 1:] -= own_ns[:, :-1]
    matrices = {OWN: own_ns, GAP: gaps}
    if runs.layer_calls is not None:
        matrices[CALLS] = runs.layer_calls[chosen]
    descriptions, parts = [], []
    for number, matrix in matrices.items():
        low = int(matrix.min())
        size = max(_size(low, int(matrix.max())), int(number == OWN))
        descriptions.append(MATRIX.pack(number, size, low))
        if size:
            parts.append(_octets(matrix - low, size))
    return descriptions, parts


def _size(low: int, high: int) -> int:
    """The smallest of SIZES, in bytes, that holds a value's distance from `low`."""
    return (0, 1, 2, 4, 4, 8, 8, 8, 8)[((high - low).bit_length() + 7) // 8]


def _octets(values: Column, size: int) -> NDArray[np.uint8]:
    """The bytes of the values, each narrowed to `size`."""
    return values.astype(TYPES[size], order="C").view(np.uint8)


def unpack_table(
    body: bytes,
    at: int,
    head: tuple[int, ...],
    plan: Plan,
    facts: Mapping[int, Fact],
    errors: Mapping[int, str],
) -> Inferences | None:
    """Rebuild the table that starts at `at`; of one that is cut short, its whole records if any."""
    length, _, count, timed_count, *counts, matrix_count, trace_bytes = head
    width, rows, end = sum(counts), len(plan.workloads), at + length
    codes = body[(at := at + HEAD.size) : (at := at + width)]
    if width > PROCESS_ID + MAX_FACTS or codes.strip(b"bhiq") or not 0 <= timed_count <= count:
        raise ValueError("a table's columns cannot be read")
    listed = struct.unpack_from(form := b"<%dI%b" % (width, codes), body, at)
    ids, bases, at = listed[:width], listed[width:], at + struct.calcsize(form)
    matrices = list(MATRIX.iter_unpack(body[at : (at := at + matrix_count * MATRIX.size)]))
    record_bytes = 8 * counts[0] + 4 * counts[1] + 2 * counts[2] + counts[3] + trace_bytes
    rows_bytes = rows * sum([size for _, size, _ in matrices])
    if timed_count == count:
        rows_at, rows_step = at + record_bytes, (record_bytes := record_bytes + rows_bytes)
    else:
        rows_at, rows_step, at = at, rows_bytes, at + timed_count * rows_bytes
    if not record_bytes or not count or at + count * record_bytes > end:
        raise ValueError("a table's records do not fit it")
    if end > len(body):
        whole = min(count, (len(body) - at) // record_bytes)
        if whole <= 0:
            return None
        count, errors = whole, {index: name for index, name in errors.items() if index < whole}
        timed_count = min(timed_count, count)

    values, first = np.zeros((width, count), np.int64), 0
    for size, number in zip(SIZES, counts, strict=True):
        if size and number:
            stored = np.ndarray((number, count), TYPES[size], body, at, (size, record_bytes))
            values[first : first + number] = stored
            first, at = first + number, at + number * size
    values += np.array(bases, np.int64).reshape(width, 1)
    columns = dict(zip(ids, values, strict=True))
    measured = {facts[number]: columns[number] for number in sorted(ids) if number >= PROCESS_ID}
    if len(measured) > MAX_FACTS:
        raise ValueError(f"a table has over {MAX_FACTS} facts")
    if counts[0] or min(bases) < NOT_MEASURED or max(bases) >> 62 > 0:
        for column in (columns[WAIT], columns[CPU], *measured.values()):
            np.maximum(column, NOT_MEASURED, out=column)
    if trace_bytes >= TRACE_BYTES:
        trace = np.ndarray((count, TRACE_BYTES), np.uint8, body, at, (record_bytes, 1)).copy()
        context = trace[:, :16], trace[:, 16:24], trace[:, 24]
    else:
        context = _no_trace(count)

    start_ns, calls = columns[START], None
    if not timed_count:
        starts = own_ns = not_measured(count, rows)
    elif head[2] == head[3]:
        starts, own_ns, calls = _unpack_rows(body, rows_at, rows_step, matrices, rows, start_ns)
    else:
        if len(timed := np.flatnonzero(columns[TIMED])) > timed_count:
            raise ValueError("a table lacks the rows of a timed inference")
        found = _unpack_rows(body, rows_at, rows_step, matrices, rows, start_ns[timed])
        starts, own_ns = _spread(found[0], timed, count), _spread(found[1], timed, count)
        calls = None if found[2] is None else _spread(found[2], timed, count)
    return Inferences(
        plan, columns[SEQUENCE], columns[THREAD], start_ns, start_ns + columns[DURATION],
        columns[WAIT], columns[CPU], starts, own_ns, *context, errors, measured, calls,
    )  # fmt: skip


def _unpack_rows(
    body: bytes, at: int, step: int, matrices: list[Any], rows: int, start_ns: Column
) -> tuple[Column, Column, Column | None]:
    """The starts, own times and calls of the rows of the inferences that began at `start_ns`."""
    shape, found = (len(start_ns), rows), {}
    for number, size, base in matrices:
        if size and number <= CALLS:
            matrix = np.ndarray(shape, TYPES[size], body, at, (step, size)).astype(np.int64)
            found[number] = np.add(matrix, base, out=matrix)
        elif number == OWN or not rows:
            raise ValueError("a table stores no times")
        else:
            found[number] = base
        at += size * rows
    starts = row_starts(start_ns, own_ns := found[OWN], found[GAP])
    if CALLS not in found:
        return starts, own_ns, None
    return starts, own_ns, np.maximum(found[CALLS], NOT_MEASURED, out=np.empty(shape, np.int64))


def row_starts(start_ns: Column, own_ns: Column, gaps: Column | int) -> Column:
    """When each row began, from its inference's start and the times and gaps before it."""
    starts = np.empty(own_ns.shape, np.int64)
    starts[:, 0], starts[:, 1:] = start_ns, own_ns[:, :-1]
    if type(gaps) is not int or gaps:
        starts += gaps
    return np.add.accumulate(starts, axis=1, out=starts)


def _spread(matrix: Column, timed: Column, count: int) -> Column:
    whole = np.full((count, matrix.shape[1]), NOT_MEASURED, np.int64)
    whole[timed] = matrix
    return whole


@functools.lru_cache(maxsize=256)
def not_measured(count: int, rows: int) -> Column:
    """A read-only matrix that takes no memory."""
    return np.broadcast_to(np.int64(NOT_MEASURED), (count, rows))


@functools.lru_cache(maxsize=256)
def _no_trace(count: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8], NDArray[np.uint8]]:
    zeros = np.broadcast_to(np.zeros(16, np.uint8), (count, 16))
    return zeros, zeros[:, :8], zeros[:, 0]
