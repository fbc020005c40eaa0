"""The compact encoding: a whole Batch in one packet, for a peer that is layertap and has asked.

The body is a checksum, the length of a JSON header, the header, and then for each plan a table
with one fixed-size record an inference. So a packet that is cut short still yields whole records.
"""

import json
import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from ....errors import ProtocolError
from ...model import Batch, ClockAnchor, Counter, CounterSample, Inferences, Process
from ..armnn.timeline.layertap_structure_reader import LayertapStructureReader
from ..packets import Kind, ParseGuard, packet
from .tables import pack_table, record_type, unpack_table

VERSION = 1
PACKET_CELLS = 1 << 17
"""A batch with more figures than this is split, to keep a packet near a megabyte at most."""
PACKET_SAMPLES = 4096
_HEADER_CELLS = 16


def split(batch: Batch, cells: int = PACKET_CELLS) -> Iterator[Batch]:
    """Split a batch into parts of about `cells` figures at most.

    New structure and drops go with the first part, and endings with the last.
    """
    parts: list[list[Inferences]] = [[]]
    room = most = min(cells, PACKET_CELLS)
    for block in batch.inferences:
        width = len(block.plan.workloads) + _HEADER_CELLS
        step = max(1, most // width)
        for at in range(0, len(block), step):
            piece = block if len(block) <= step else block.between(at, at + step)
            if (room := room - width * len(piece)) < 0 and parts[-1]:
                parts.append([])
                room = most - width * len(piece)
            parts[-1].append(piece)
    parts += [[] for _ in range(len(parts) * PACKET_SAMPLES, len(batch.counters), PACKET_SAMPLES)]
    position = batch.position
    for index, blocks in enumerate(parts):
        counters = batch.counters[index * PACKET_SAMPLES : (index + 1) * PACKET_SAMPLES]
        part = replace(batch, inferences=tuple(blocks), counters=counters, position=position)
        if index > 0:
            part = replace(part, networks=(), plans=(), dropped={}, telemetry_cpu_ns=None)
        if index < len(parts) - 1:
            part = replace(part, retired=(), unloaded=(), last=False)
        if position is not None:
            position += part.inference_count + sum(part.dropped.values())
        yield part


class CompactWriter:
    """Encodes batches as compact packets. A counter is defined with its first reading."""

    def __init__(self) -> None:
        self._defined: dict[int, Counter] = {}

    def encode(self, batch: Batch) -> bytes:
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
        text = json.dumps(header, separators=(",", ":"), default=int).encode()
        body = b"".join([struct.pack("<I", len(text)), text, *(data for _, data in tables)])
        return packet(Kind.COMPACT_BATCH, struct.pack("<I", zlib.crc32(body)) + body)


class CompactReader:
    """Decodes compact packets, against the networks and plans that the timeline declared."""

    def __init__(self, process: Process, structure: LayertapStructureReader) -> None:
        self._process, self._structure = process, structure
        self._counters: dict[int, Counter] = {}

    def decode(self, body: bytes, cut_short: bool = False) -> Batch:
        """Decode a packet's body. With `cut_short`, skip the checksum and keep whole records."""
        networks, plans = self._structure.networks, self._structure.plans
        with ParseGuard("compact packet"):
            checksum, length = struct.unpack_from("<II", body)
            if not cut_short and zlib.crc32(memoryview(body)[4:]) != checksum:
                raise ProtocolError("a compact packet fails its checksum")
            header = json.loads(body[8 : 8 + length].decode())
            for counter in map(_counter, header["define"]):
                self._counters[counter.uid] = counter
            position, anchor, in_flight = header["position"], header["anchor"], header["in_flight"]
            cpu_ns = header["telemetry_cpu_ns"]
            return Batch(
                self._process,
                None if anchor is None else ClockAnchor(*map(_int64, anchor)),
                networks=tuple(networks[guid] for guid in dict.fromkeys(header["networks"])),
                plans=tuple(plans[guid] for guid in dict.fromkeys(header["plans"])),
                inferences=tuple(self._tables(header["tables"], body, 8 + length, cut_short)),
                counters=tuple(
                    CounterSample(self._counters[uid], _int64(time_ns), _int64(value))
                    for uid, time_ns, value in header["counters"]
                ),
                dropped={
                    str(drop_point)[:64]: _count(n) for drop_point, n in header["dropped"][:16]
                },
                in_flight=None
                if in_flight is None
                else {_int64(g): _count(n) for g, n in in_flight},
                retired=tuple(plans[guid] for guid in dict.fromkeys(header["retired"])),
                unloaded=tuple(networks[guid] for guid in dict.fromkeys(header["unloaded"])),
                last=bool(header["last"]),
                position=None if position is None else _count(position),
                telemetry_cpu_ns=None if cpu_ns is None else _count(cpu_ns),
            )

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
                failed = {_count(i): str(name) for i, name in errors if i < present}
                yield unpack_table(
                    plan, table, {name: _int64(base) for name, base, _ in fields}, failed
                )
            if present < count:
                return
            at += count * record.itemsize


def _int64(value: object) -> int:
    if type(value) is not int or not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"{value!r:.30} is not a 64-bit integer")
    return value


def _count(value: object) -> int:
    if (count := _int64(value)) < 0:
        raise ValueError(f"{count} is negative")
    return count


def _counter(facts: list[Any]) -> Counter:
    uid, category, name, description, units, absolute, multiplier, device, core, group = facts
    if not 0 <= _int64(uid) <= 0xFFFF or not math.isfinite(multiplier) or len(str(facts)) > 16384:
        raise ValueError(f"counter {uid} cannot be used")
    units, device, group = (None if text is None else str(text) for text in (units, device, group))
    names, core = (str(category), str(name), str(description)), None if core is None else int(core)
    return Counter(uid, *names, units, bool(absolute), float(multiplier), device, core, group)
