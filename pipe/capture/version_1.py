"""Reads version 1 of our capture format, whose frames hold a connection's packets."""

import struct
from collections.abc import Iterator

from ...errors import ProtocolError
from ..model import Batch
from ..wire.decoder import Decoder
from .format import OPENING
from .frames import Damage
from .source import CHUNK_BYTES, Source
from .stream_reader import MAX_STREAMS

FRAME = struct.Struct("<II")
"""The stream's number, counted from 1, and the length of what follows."""


def read_version_1(source: Source, damage: Damage) -> Iterator[Batch]:
    source.read(OPENING.size)
    decoders: dict[int, Decoder] = {}
    while header := source.read(FRAME.size):
        if len(header) < FRAME.size or not any(header):  # a power cut can leave zeros
            damage.cut_short = True
            return
        number, size = FRAME.unpack(header)
        decoder = decoders.pop(number) if number in decoders else Decoder()
        decoders[number] = decoder  # now the most recent
        if len(decoders) > MAX_STREAMS:
            del decoders[next(iter(decoders))]
        decoder.offset = source.offset
        while size and (data := source.read(min(size, CHUNK_BYTES))):
            size -= len(data)
            yield from decoder.feed(data)
        if size:
            yield from decoder.finish(salvage=True)
            damage.cut_short = True
            return
        if decoder.inside_packet:
            raise ProtocolError(f"at byte {decoder.offset}: a packet runs past its frame")
        if decoder.has_ended:
            del decoders[number]
