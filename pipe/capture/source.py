"""A capture's bytes, gzipped or not, read in bounded pieces."""

import gzip
import io
import zlib

from ...errors import CaptureError

CHUNK_BYTES = 1 << 20
MAX_EXPANSION = 500
"""Captures shrink up to about 20 times. A file made to exhaust its reader shrinks 1,000 times."""
EXPANSION_GRACE_BYTES = 8 << 20


class Source:
    """Reads a file forwards, unzipping it if need be.

    It never seeks, so a pipe will do. A gzip stream that is cut short just ends, and sets
    `truncated`.
    """

    def __init__(self, file: io.BufferedReader) -> None:
        self.offset = 0
        self.truncated = False
        self.end_at_damage = False
        """Set by a reader that checks its own data: damaged gzip data then only ends the file."""
        self._file = file
        gzipped = file.peek(2)[:2] == b"\x1f\x8b"
        self._stream = gzip.GzipFile(fileobj=file) if gzipped else file
        self._measurable = gzipped and file.seekable()
        self._ahead = b""

    def peek(self, size: int) -> bytes:
        self._ahead = self.read(size) + self._ahead
        self.offset -= min(size, len(self._ahead))
        return self._ahead[:size]

    def read(self, size: int = CHUNK_BYTES) -> bytes:
        """Read `size` bytes, or fewer at the end of the file."""
        pieces, self._ahead = [self._ahead[:size]], self._ahead[size:]
        missing = size - len(pieces[0])
        try:
            while missing and not self.truncated and (piece := self._stream.read1(missing)):
                pieces.append(piece)
                missing -= len(piece)
        except EOFError:
            self.truncated = True
        except (gzip.BadGzipFile, zlib.error) as error:
            if not self.end_at_damage:
                raise CaptureError(f"its gzip data is damaged ({error})") from None
            self.truncated = True
        self.offset += size - missing
        measurable = self._measurable and self.offset > EXPANSION_GRACE_BYTES
        if measurable and self.offset > MAX_EXPANSION * self._file.tell():
            raise CaptureError(f"it expands over {MAX_EXPANSION} times: unzip it if you trust it")
        return b"".join(pieces)
