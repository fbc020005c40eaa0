"""Inferences as a table of fixed-size records, each column as narrow as its values allow."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....model import NOT_MEASURED, Inferences, Plan

Field = tuple[str, int, int]
"""A column's name, the base added to each of its values, and their size in bytes (0 to 8)."""

_SCALARS = "sequence", "thread_id", "start_ns", "duration_ns", "wait_ns", "cpu_ns", "unmeasured"
_TRACE_WIDTHS = {"trace_id": (16,), "parent_span_id": (8,), "trace_flags": ()}


def pack_table(block: Inferences) -> tuple[list[Field], bytes]:
    """Pack inferences into a table.

    Returns its fields and its bytes. A layer's start is stored as the gap since the previous one's
    end, which is usually 0.
    """
    start_ns, layer_ns, starts = block.start_ns, block.layer_ns, block.layer_start_ns
    gaps = np.empty_like(layer_ns)
    gaps[:, :1] = starts[:, :1] - start_ns[:, None]
    np.subtract(starts[:, 1:], starts[:, :-1], out=gaps[:, 1:])
    gaps[:, 1:] -= layer_ns[:, :-1]
    unmeasured = (layer_ns[:, :1] == NOT_MEASURED).any(axis=1)
    if unmeasured.any():
        unmeasured &= ((layer_ns == NOT_MEASURED) & (starts == NOT_MEASURED)).all(axis=1)
        gaps[unmeasured] = 0
    columns: dict[str, NDArray[Any]] = {
        "sequence": block.sequence,
        "thread_id": block.thread_id,
        "start_ns": start_ns,
        "duration_ns": block.duration_ns,
        "wait_ns": block.wait_ns,
        "cpu_ns": block.cpu_ns,
        "unmeasured": unmeasured.astype(np.int64),
        "layer_ns": layer_ns,
        "gap_ns": gaps,
    }
    fields = [_narrowest(name, column) for name, column in columns.items()]
    if block.trace_id.any() or block.parent_span_id.any() or block.trace_flags.any():
        columns |= {name: getattr(block, name) for name in _TRACE_WIDTHS}
        fields += [(name, 0, 1) for name in _TRACE_WIDTHS]
    table = np.empty(len(block), record_type(fields, len(block.plan.workloads)))
    for name, base, size in fields:
        if size:
            table[name] = columns[name] - base if base else columns[name]
    return fields, table.tobytes()


def _narrowest(name: str, column: NDArray[np.int64]) -> Field:
    """The base and the smallest size that hold a column.

    `start_ns` and `layer_ns` always take a byte or more, which bounds how much a packet can grow as
    it is read.
    """
    low, high = (int(column.min()), int(column.max())) if column.size else (0, 0)
    sizes = (1, 2, 4, 8) if name in ("start_ns", "layer_ns") else (0, 1, 2, 4, 8)
    return name, low, next(size for size in sizes if high - low < 1 << 8 * size)


@functools.lru_cache(maxsize=1024)
def _layout(sizes: tuple[tuple[str, int], ...], rows: int) -> np.dtype[np.void]:
    shapes = {"layer_ns": (rows,), "gap_ns": (rows,), **_TRACE_WIDTHS}
    if not {"start_ns", "layer_ns"} <= {name for name, size in sizes if size}:
        raise ValueError("a table stores no times")
    return np.dtype([(name, f"<u{size}", shapes.get(name, ())) for name, size in sizes if size])


def record_type(fields: list[Field], rows: int) -> np.dtype[np.void]:
    """The numpy type of one record, for a plan with this many rows."""
    if len(fields) > 32 or any(len(name) > 32 for name, _, _ in fields):
        raise ValueError("a table has too many columns")
    return _layout(tuple([(name, size) for name, _, size in fields]), rows)


def unpack_table(
    plan: Plan, table: NDArray[np.void], bases: Mapping[str, int], errors: Mapping[int, str]
) -> Inferences:
    """Rebuild the inferences that `pack_table` packed.

    A slow model's tables hold one or two inferences, so the number of numpy calls decides the
    speed.
    """
    count, stored = len(table), table.dtype.names or ()
    scalars = np.zeros((len(_SCALARS), count), np.int64)
    for index, name in enumerate(_SCALARS):
        if name in stored:
            scalars[index] = table[name]
    scalars += np.array([bases[name] for name in _SCALARS], np.int64)[:, None]
    sequence, thread_id, start_ns, duration_ns, wait_ns, cpu_ns, unmeasured = scalars
    layer_ns = table["layer_ns"].astype(np.int64)
    layer_ns += bases["layer_ns"]
    starts = np.empty(layer_ns.shape, np.int64)
    starts[:, :1], starts[:, 1:] = start_ns[:, None], layer_ns[:, :-1]
    if "gap_ns" in stored:
        starts += table["gap_ns"].astype(np.int64)
    if bases["gap_ns"]:
        starts += bases["gap_ns"]
    np.add.accumulate(starts, axis=1, out=starts)
    if "unmeasured" in stored or bases["unmeasured"]:
        starts[unmeasured != 0] = NOT_MEASURED
    trace_id, span_id, flags = [
        table[name].astype(np.uint8) if name in stored else np.zeros((count, *width), np.uint8)
        for name, width in _TRACE_WIDTHS.items()
    ]
    return Inferences(
        plan, sequence, thread_id, start_ns, start_ns + duration_ns, wait_ns, cpu_ns, starts,
        layer_ns, trace_id, span_id, flags, errors,
    )  # fmt: skip
