"""Our capture format: a signature and a version, then frames that can each be checked alone."""

import struct
import zlib

SIGNATURE = b"LAYERTAP"
VERSION = 2
OPENING = struct.Struct("<8sI")
SUFFIX = ".ltap"

MARKER = b"\xf7\x4c\xd2\x9a"
"""Starts every frame, so that a reader can find the next one after damage."""
FIELDS = struct.Struct("<4sIIQII")
"""The marker, the stream, the content, the tally, and the body's length and CRC-32. The tally is
how many inferences the stream has held or counted as dropped, this frame's included."""
HEADER_BYTES = FIELDS.size + 4
"""The fields, and their own CRC-32."""

BATCH, END, UNWRITTEN = range(3)
"""A frame's content. Any higher number is the id of the declaration that it holds."""


def pack_frame(stream: int, content: int, tally: int, body: bytes = b"") -> bytes:
    fields = FIELDS.pack(MARKER, stream, content, tally, len(body), zlib.crc32(body))
    return fields + zlib.crc32(fields).to_bytes(4, "little") + body


def is_header(data: bytes) -> bool:
    """Whether these bytes are a frame's header, whole and undamaged."""
    checksum = zlib.crc32(data[: FIELDS.size]).to_bytes(4, "little")
    return data.startswith(MARKER) and data[FIELDS.size :] == checksum
