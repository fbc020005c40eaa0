"""Finds a capture's frames, passing over whatever is damaged."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...errors import ProtocolError
from ..wire.packets import MAX_COMPACT_BODY
from .format import FIELDS, HEADER_BYTES, MARKER, OPENING, SIGNATURE, VERSION, is_header
from .source import CHUNK_BYTES, Source

_OPENING = OPENING.pack(SIGNATURE, VERSION)


class Frame(NamedTuple):
    offset: int
    stream: int
    content: int
    tally: int
    body: bytes | None
    """None if it fails its checksum."""
    cut_short: bool = False
    """The file ends inside the body, which therefore cannot be checked."""


@dataclass(slots=True)
class Damage:
    """What was wrong with a file that could still be read."""

    cut_short: bool = False
    first_offset: int | None = None
    skipped_bytes: int = 0
    inferences: int = 0
    """Those known to be lost, by the tallies of other frames."""


def find_header(data: bytes, start: int = 0) -> int:
    """The offset of the first undamaged frame header from `start` on, or -1."""
    while (start := data.find(MARKER, start)) >= 0:
        if is_header(data[start : start + HEADER_BYTES]):
            break
        start += 1
    return start


class FrameFinder:
    """Iterates over the frames of a file, and notes in `damage` the bytes that are in none."""

    def __init__(self, source: Source, damage: Damage) -> None:
        self._source, self._damage = source, damage
        self._data, self._at = b"", 0
        self._checked_in_vain = 0

    def __iter__(self) -> Iterator[Frame]:
        while header := self._peek(HEADER_BYTES):
            if is_header(header):
                yield self._read_frame(header)
            elif header.startswith(_OPENING):  # also where files were joined
                self._at += len(_OPENING)
            else:
                self._skip_to_header()

    @property
    def _offset(self) -> int:
        return self._source.offset - len(self._data) + self._at

    def _peek(self, size: int) -> bytes:
        if (missing := self._at + size - len(self._data)) > 0:
            more = self._source.read(max(missing, CHUNK_BYTES))
            self._data, self._at = self._data[self._at :] + more, 0
        return self._data[self._at : self._at + size]

    def _read_frame(self, header: bytes) -> Frame:
        offset = self._offset
        _, stream, content, tally, size, checksum = FIELDS.unpack_from(header)
        if size > MAX_COMPACT_BODY:
            raise ProtocolError(f"at byte {offset}: a frame is past {MAX_COMPACT_BODY} bytes")
        self._at += HEADER_BYTES
        body = self._peek(size)
        if len(body) == size and zlib.crc32(body) == checksum:
            self._at += size
            return Frame(offset, stream, content, tally, body)
        if len(body) < size and find_header(body) < 0:
            self._at += len(body)
            self._damage.cut_short = True
            return Frame(offset, stream, content, tally, body, cut_short=True)
        self._checked_in_vain += len(body)
        if self._checked_in_vain > 4 * (offset + MAX_COMPACT_BODY):  # or the time would be squared
            raise ProtocolError(f"at byte {offset}: its frames overlap")
        self._note_damage(offset, HEADER_BYTES)
        self._skip_to_header()  # not by `size`: bytes may have gone missing
        return Frame(offset, stream, content, tally, None)

    def _skip_to_header(self) -> None:
        """Pass over bytes up to the next frame, or to the end.

        A file that ends in zeros, as after a power cut, or inside a header, was only cut short.
        """
        start, blank = self._offset, True
        while (found := find_header(self._data, self._at)) < 0:
            blank = blank and self._data.count(0, self._at) == len(self._data) - self._at
            self._at = max(self._at, len(self._data) - HEADER_BYTES + 1)
            if len(rest := self._peek(HEADER_BYTES)) < HEADER_BYTES:
                self._at += len(rest)
                if blank or self._offset - start < HEADER_BYTES:
                    self._damage.cut_short = True
                    return
                break
        else:
            self._at = found
        self._note_damage(start, self._offset - start)

    def _note_damage(self, offset: int, size: int) -> None:
        self._damage.skipped_bytes += size
        if self._damage.first_offset is None:
            self._damage.first_offset = offset
