"""Packet types, framing, and the limits on what a peer may send."""

import struct
import zlib
from dataclasses import dataclass
from enum import IntEnum

from ...errors import ProtocolError

MAGIC = 0x45495434
HEADER_BYTES = 8
MAX_BODY = 4096 - HEADER_BYTES
"""What we send in a standard packet, as Arm NN does."""
MAX_STANDARD_BODY = 64 << 10
MAX_COMPACT_BODY = 16 << 20
MAX_ENTITIES = 1_000_000
"""Networks, layers, plans and workloads that one stream may have loaded at once."""
MAX_TEXT_BYTES = 256 << 20
"""The labels of those entities, together."""

_PARSING_ERRORS = (
    struct.error, LookupError, ValueError, TypeError, ArithmeticError, AttributeError,
    RecursionError,
)  # fmt: skip


class Kind(IntEnum):
    """A packet's type, which is its first word."""

    METADATA = 0x0000_0000
    ACKNOWLEDGE = 0x0001_0000
    COUNTER_DIRECTORY = 0x0002_0000
    REQUEST_DIRECTORY = 0x0003_0000
    PERIODIC_SELECTION = 0x0004_0000
    JOB_SELECTION = 0x0005_0000
    ACTIVATE = 0x0006_0000
    DEACTIVATE = 0x0007_0000
    PERIODIC_CAPTURE = 0x0C00_0000
    BEFORE_JOB = 0x0C08_0000
    AFTER_JOB = 0x0C09_0000
    TIMELINE_DIRECTORY = 0x0400_0000
    TIMELINE = 0x0401_0000
    # Family 44 is ours. It passes only between two layertap ends.
    COMPACT_VERSION = 0xB000_0000
    COMPACT_BATCH = 0xB001_0000
    COMPACT_DECLARATION = 0xB002_0000


STANDARD_KINDS = tuple(kind for kind in Kind if kind >> 26 <= 3)


@dataclass(frozen=True, slots=True)
class Piece:
    """Bytes to send, and how many inferences they complete."""

    data: bytes | memoryview
    inferences: int = 0
    divisible: bool = False
    """Its inferences are of one size, and each can be read without those after it."""

    def inferences_within(self, sent: int) -> int:
        """How many inferences a reader gets from the first `sent` bytes."""
        whole = sent == len(self.data)
        return self.inferences * sent // len(self.data) if self.divisible or whole else 0


def packet(kind: Kind, body: bytes = b"", order: str = "<") -> bytes:
    return struct.pack(order + "II", kind, len(body)) + body


def checked_packet(kind: Kind, content: bytes) -> bytes:
    """A compact packet: its body is a CRC-32, and then the content."""
    return struct.pack("<III", kind, 4 + len(content), zlib.crc32(content)) + content


def checked_content(body: bytes, cut_short: bool = False) -> bytes:
    """The content of a compact packet. That of one cut short cannot be checked."""
    content = body[4:]
    if not cut_short and struct.pack("<I", zlib.crc32(content)) != body[:4]:
        raise ProtocolError("a compact packet fails its checksum")
    return content


def check_limits(entities: int, text_bytes: int) -> None:
    if entities > MAX_ENTITIES:
        raise ProtocolError(f"it has more than {MAX_ENTITIES} entities loaded at once")
    if text_bytes > MAX_TEXT_BYTES:
        raise ProtocolError(f"its labels take more than {MAX_TEXT_BYTES >> 20} MiB")


def byte_order(start: bytes) -> str:
    """The `struct` prefix of a stream, from its first 12 bytes."""
    for order in "<>":
        if start[:4] == bytes(4) and start[8:12] == struct.pack(order + "I", MAGIC):
            return order
    raise ProtocolError("it does not open with stream metadata")


class ParseGuard:
    """A context that turns parsing errors into a ProtocolError, with the byte offset if given.

    So the parser inside need not check each field.
    """

    def __init__(self, what: str, offset: int | None = None) -> None:
        self._what, self._offset = what, offset

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        if isinstance(error, _PARSING_ERRORS):
            error = ProtocolError(
                f"malformed {self._what} ({type(error).__name__}: {error!s:.100})"
            )
        if isinstance(error, ProtocolError):
            if self._offset is not None:
                error = ProtocolError(f"at byte {self._offset}: {error}")
            raise error from None
