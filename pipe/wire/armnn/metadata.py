"""Encodes and decodes the metadata packet, which opens a stream and identifies its process."""

import json
import struct
from dataclasses import dataclass

from ....errors import ProtocolError
from ...model import Process
from ..packets import HEADER_BYTES, MAGIC, MAX_BODY, STANDARD_KINDS, Kind, ParseGuard, packet
from ..values import process_fields, read_process, to_json

OUR_INFO = "layertap"
_VERSION_1 = 1 << 22
_FIXED_BYTES = 40


@dataclass(frozen=True, slots=True)
class Metadata:
    process: Process
    order: str
    ours: bool
    """layertap wrote the stream, so it may be asked for the compact encoding."""


def encode_metadata(process: Process) -> bytes:
    """The metadata packet of a process.

    The `Process` follows the version table as JSON, where other readers do not look.
    """
    offsets, pool = [], b""
    for text in (OUR_INFO, "", process.software, process.name):
        offsets.append(_FIXED_BYTES + len(pool))
        pool += text.encode("ascii", "backslashreplace")[:255].replace(b"\0", b"") + b"\0"
    table = struct.pack("<I", len(STANDARD_KINDS) << 16)
    table += b"".join(struct.pack("<II", kind, _VERSION_1) for kind in STANDARD_KINDS)
    opening = MAGIC, _VERSION_1, MAX_BODY + HEADER_BYTES, process.pid
    body = struct.pack("<10I", *opening, *offsets, _FIXED_BYTES + len(pool), 0) + pool + table
    described = to_json(process_fields(process, MAX_BODY - len(body)))
    return packet(Kind.METADATA, body + described.encode())


def decode_metadata(body: bytes, order: str, stream_id: str) -> Metadata:
    """Parse a metadata packet's body. For a runtime that sends no id, `stream_id` makes one."""
    with ParseGuard("stream metadata"):
        _, version, _, pid, *offsets, table, _ = struct.unpack_from(order + "10I", body)
        if version >> 22 != 1:
            raise ProtocolError(f"it speaks version {version >> 22} of the protocol, not 1")
        info, _, software, name = (
            body[at : body.index(b"\0", at)][:255].decode("utf-8", "replace") for at in offsets
        )
        if info != OUR_INFO:
            return Metadata(
                Process(f"{pid}-{stream_id}", pid, name, "", software), order, ours=False
            )
        (count,) = struct.unpack_from(order + "I", body, table)
        facts = json.loads(body[table + 4 + 8 * (count >> 16) :])
        return Metadata(read_process(facts | {"pid": pid}), order, ours=True)
