"""Version 1's batch: a checksum, the length of a JSON header, the header, and tables.

A table has one fixed-size record an inference, so a packet cut short still yields whole records.
"""

import itertools
import json
import struct
from collections.abc import Iterator
from dataclasses import astuple
from typing import Any

import numpy as np

from .....errors import ProtocolError
from ....fixed_shapes import FIRST_GUID, FixedShapes
from ....model import Batch, ClockAnchor, Column, Counter, CounterSample, Inferences, Process
from ...armnn.timeline.layertap_structure_reader import LayertapStructureReader
from ...packets import Kind, ParseGuard, Piece, checked_packet
from ...values import int64, natural, read_counter, to_json
from ..splitting import split
from .tables import pack_table, record_type, unpack_table

PACKET_CELLS = 1 << 17
_HEADER_CELLS = 16
_GUIDS = itertools.count(FIRST_GUID + FIRST_GUID // 2)
"""Shared by all connections, since a collector may hear one process on several."""


def _cells_of(runs: Inferences) -> Column:
    return np.full(len(runs), len(runs.plan.workloads) + _HEADER_CELLS)


class Writer:
    """Encodes batches as compact packets. A counter is defined with its first reading."""

    def __init__(self) -> None:
        self.without_symbols = FixedShapes(_GUIDS).convert
        """Every batch must pass through this, before its structure is declared."""
        self._defined: dict[int, Counter] = {}

    def encode(self, batch: Batch) -> Iterator[Piece]:
        for part in split(batch, PACKET_CELLS, _cells_of):
            yield Piece(self._packet(part), part.inference_count)

    def _packet(self, batch: Batch) -> bytes:
        used = {sample.counter.uid: sample.counter for sample in batch.counters}
        new = [counter for uid, counter in used.items() if self._defined.get(uid) != counter]
        self._defined |= used
        tables = [pack_table(block) for block in batch.inferences]
        header = {
            "anchor": batch.anchor and [batch.anchor.stamp_ns, batch.anchor.unix_ns],
            "position": batch.position,
            "networks": [network.guid for network in batch.networks],
            "plans": [plan.guid for plan in batch.plans],
            "tables": [
                [block.plan.guid, len(block), fields, list(block.errors.items())]
                for block, (fields, _) in zip(batch.inferences, tables, strict=True)
            ],
            "define": [astuple(counter) for counter in new],
            "counters": [[s.counter.uid, s.time_ns, s.value] for s in batch.counters],
            "dropped": list(batch.dropped.items()),
            "in_flight": None if batch.in_flight is None else list(batch.in_flight.items()),
            "retired": [plan.guid for plan in batch.retired],
            "unloaded": [network.guid for network in batch.unloaded],
            "last": batch.last,
            "telemetry_cpu_ns": batch.telemetry_cpu_ns,
        }
        text = to_json(header).encode()
        body = b"".join([struct.pack("<I", len(text)), text, *(data for _, data in tables)])
        return checked_packet(Kind.COMPACT_BATCH, body)


class Reader:
    """Decodes compact packets, against the networks and plans that the timeline declared."""

    def __init__(self, process: Process, structure: LayertapStructureReader) -> None:
        self.process, self._structure = process, structure
        self._counters: dict[int, Counter] = {}

    def decode(self, body: bytes, cut_short: bool = False) -> Batch:
        """Decode a packet's content. With `cut_short`, keep its whole records."""
        networks, plans = self._structure.networks, self._structure.plans
        with ParseGuard("compact packet"):
            (length,) = struct.unpack_from("<I", body)
            header = json.loads(body[4 : 4 + length].decode())
            for counter in map(read_counter, header["define"]):
                self._counters[counter.uid] = counter
            position, anchor, in_flight = header["position"], header["anchor"], header["in_flight"]
            cpu_ns = header["telemetry_cpu_ns"]
            batch = Batch(
                self.process,
                None if anchor is None else ClockAnchor(*map(int64, anchor)),
                networks=tuple(networks[guid] for guid in dict.fromkeys(header["networks"])),
                plans=tuple(plans[guid] for guid in dict.fromkeys(header["plans"])),
                inferences=tuple(self._tables(header["tables"], body, 4 + length, cut_short)),
                counters=tuple(
                    CounterSample(self._counters[uid], int64(time_ns), int64(value))
                    for uid, time_ns, value in header["counters"]
                ),
                dropped={
                    str(drop_point)[:64]: natural(n) for drop_point, n in header["dropped"][:16]
                },
                in_flight=None
                if in_flight is None
                else {int64(g): natural(n) for g, n in in_flight},
                retired=tuple(plans[guid] for guid in dict.fromkeys(header["retired"])),
                unloaded=tuple(networks[guid] for guid in dict.fromkeys(header["unloaded"])),
                last=bool(header["last"]),
                position=None if position is None else natural(position),
                telemetry_cpu_ns=None if cpu_ns is None else natural(cpu_ns),
            )
        self._structure.forget(list(batch.retired), list(batch.unloaded))
        return batch

    def _tables(
        self, tables: list[Any], body: bytes, at: int, cut_short: bool
    ) -> Iterator[Inferences]:
        cells = 0
        for guid, count, fields, errors in tables:
            plan = self._structure.plans[guid]
            record = record_type(fields, len(plan.workloads))
            if count <= 0:
                raise ProtocolError("a table of a compact packet is empty")
            cells += count * (len(plan.workloads) + _HEADER_CELLS)
            if cells > PACKET_CELLS and (count > 1 or len(tables) > 1):
                raise ProtocolError(f"a compact packet holds over {PACKET_CELLS} figures")
            present = min(count, (len(body) - at) // record.itemsize) if cut_short else count
            if present:
                table = np.frombuffer(body, record, present, at)
                failed = {natural(i): str(name) for i, name in errors if i < present}
                yield unpack_table(
                    plan, table, {name: int64(base) for name, base, _ in fields}, failed
                )
            if present < count:
                return
            at += count * record.itemsize
