"""Inferences as a table of fixed-size records, each column as narrow as its values allow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..model import NOT_MEASURED, Inferences, Plan

Field = tuple[str, int, int]
"""A column's name, the base added to each of its values, and their size in bytes (0 to 8)."""

_TRACE_WIDTHS = {"trace_id": (16,), "parent_span_id": (8,), "trace_flags": ()}


def pack_table(block: Inferences) -> tuple[list[Field], bytes]:
    """A layer's start is stored as the gap since the last one's end, which is usually 0."""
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
    """Two columns always take room, which bounds how much a packet can grow as it is read."""
    low, high = (int(column.min()), int(column.max())) if column.size else (0, 0)
    sizes = (1, 2, 4, 8) if name in ("start_ns", "layer_ns") else (0, 1, 2, 4, 8)
    return name, low, next(size for size in sizes if high - low < 1 << 8 * size)


def record_type(fields: list[Field], rows: int) -> np.dtype[np.void]:
    shapes = {"layer_ns": (rows,), "gap_ns": (rows,), **_TRACE_WIDTHS}
    return np.dtype([(name, f"<u{size}", shapes.get(name, ())) for name, _, size in fields if size])


def unpack_table(
    plan: Plan, table: NDArray[np.void], bases: Mapping[str, int], errors: Mapping[int, str]
) -> Inferences:
    count, stored = len(table), table.dtype.names or ()

    def column(name: str) -> NDArray[np.int64]:
        if name not in stored:
            return np.full(count, bases[name], np.int64)
        values = table[name].astype(np.int64)
        values += bases[name]
        return values

    def octets(name: str) -> NDArray[np.uint8]:
        if name not in stored:
            return np.zeros((count, *_TRACE_WIDTHS[name]), np.uint8)
        return table[name].astype(np.uint8)

    start_ns, layer_ns = column("start_ns"), column("layer_ns")
    starts = np.empty_like(layer_ns)
    starts[:, :1], starts[:, 1:] = start_ns[:, None], layer_ns[:, :-1]
    if "gap_ns" in stored or bases["gap_ns"]:
        starts += column("gap_ns").reshape(count, -1)
    np.cumsum(starts, axis=1, out=starts)
    starts[column("unmeasured") != 0] = NOT_MEASURED
    return Inferences(
        plan,
        column("sequence"),
        column("thread_id"),
        start_ns,
        start_ns + column("duration_ns"),
        column("wait_ns"),
        column("cpu_ns"),
        starts,
        layer_ns,
        octets("trace_id"),
        octets("parent_span_id"),
        octets("trace_flags"),
        errors,
    )
