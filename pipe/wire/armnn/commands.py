"""Encodes and decodes a profiler's commands. A runtime echoes the two selections in this form."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ....errors import ProtocolError
from ..packets import HEADER_BYTES, Kind, packet

MAX_COMMAND_BODY = 8 + 2 * 65536
_ARGUMENT = {Kind.PERIODIC_SELECTION: "I", Kind.JOB_SELECTION: "Q", Kind.COMPACT_VERSION: "I"}
_BARE = {Kind.ACKNOWLEDGE, Kind.REQUEST_DIRECTORY, Kind.ACTIVATE, Kind.DEACTIVATE}


@dataclass(frozen=True, slots=True)
class Command:
    """One command from a profiler, with the counters that it selects, if any."""

    kind: Kind
    argument: int = 0
    """A period in microseconds, a job's object id, or a version of the compact encoding."""
    uids: tuple[int, ...] = ()

    def encode(self, order: str = "<") -> bytes:
        if self.kind in _BARE:
            return packet(self.kind, b"", order)
        layout = f"{order}{_ARGUMENT[self.kind]}{len(self.uids)}H"
        return packet(self.kind, struct.pack(layout, self.argument, *self.uids), order)


def decode_command(kind: Kind, body: bytes, order: str = "<") -> Command:
    if kind in _BARE or not body:
        return Command(kind)
    count, odd = divmod(len(body) - struct.calcsize(order + _ARGUMENT[kind]), 2)
    if count < 0 or odd:
        raise ProtocolError(f"a {kind.name.lower()} cannot be {len(body)} bytes long")
    argument, *uids = struct.unpack(f"{order}{_ARGUMENT[kind]}{count}H", body)
    return Command(kind, argument, tuple(uids))


class CommandReader:
    """Splits received bytes into commands.

    Like Arm NN, it ignores a header's low 16 bits and skips a packet that it does not know.
    """

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Command]:
        self._buffer += data
        while len(self._buffer) >= HEADER_BYTES:
            word, size = struct.unpack_from("<II", self._buffer)
            if size > MAX_COMMAND_BODY:
                raise ProtocolError(f"a command of {size} bytes is past {MAX_COMMAND_BODY}")
            if len(self._buffer) < HEADER_BYTES + size:
                return
            body = bytes(self._buffer[HEADER_BYTES : HEADER_BYTES + size])
            del self._buffer[: HEADER_BYTES + size]
            if (word := word & 0xFFFF_0000) in _BARE or word in _ARGUMENT:
                yield decode_command(Kind(word), body)
