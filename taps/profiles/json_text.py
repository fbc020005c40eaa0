"""Reads JSON that may be larger than memory, gzipped, or cut short."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from ...errors import CaptureError
from ...pipe.capture.source import Source

MAX_VALUE_CHARACTERS = 16 << 20

_FILLER = re.compile(r"[\s,:\0]*")
_decode = json.JSONDecoder(strict=False).raw_decode


class JsonText:
    """The text of a file, read forwards. `cut_short` is set if it ends inside a value."""

    def __init__(self, source: Source) -> None:
        self.cut_short = False
        wide = source.peek(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's `>`
        self._decoder = codecs.getincrementaldecoder("utf-16" if wide else "utf-8-sig")("replace")
        self._source, self._text, self._at = source, "", 0
        self._read_more()

    @property
    def start(self) -> str:
        """Its first megabyte or so. Ask before reading anything."""
        return self._text

    def rest(self, most: int) -> str:
        """All that is left, which may be at most so many characters."""
        pieces, size = [self._text[self._at :]], len(self._text) - self._at
        while data := self._source.read():
            pieces.append(self._decoder.decode(data))
            if (size := size + len(pieces[-1])) > most:
                raise CaptureError(f"it is past the limit of {most >> 20} MiB")
        return "".join(pieces)

    def events(self, header: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The events of a Chrome trace. Any fields that precede them go into `header`."""
        if self._take("{"):
            while (key := self._value()) != "traceEvents" and not self.cut_short:
                header[key] = self._value()
        if not self._take("[") and not self.cut_short:
            raise CaptureError("it is damaged: its events are not a list")
        while not self._take("]") and not self.cut_short:
            if isinstance(event := self._value(), dict):
                yield event

    def _take(self, mark: str) -> bool:
        """Pass over separators, and then over `mark` if that is next."""
        while (at := _skip_filler(self._text, self._at)) == len(self._text):
            self._at = at
            if not self._read_more():
                self.cut_short = True
                return False
        found = self._text.startswith(mark, at)
        self._at = at + found
        return found

    def _value(self) -> Any:
        """The next value; None if the file ends inside it."""
        self._take("\0")
        while not self.cut_short:
            try:
                value, self._at = _decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error well before the end of the text so far is not for want of more.
                unended = error.msg.startswith("Unterminated string")
                if not unended and len(self._text.rstrip("\0")) - error.pos > 16:
                    near = self._text[max(error.pos - 20, 0) : error.pos + 20]
                    raise CaptureError(f"it is damaged near {near!r}: {error.msg}") from None
                if len(self._text) - self._at > MAX_VALUE_CHARACTERS:
                    limit = MAX_VALUE_CHARACTERS >> 20
                    raise CaptureError(f"an event is past the limit of {limit} MiB") from None
                self.cut_short = not self._read_more()
            else:
                return value
        return None

    def _read_more(self) -> bool:
        data = self._source.read()
        self._text, self._at = self._text[self._at :] + self._decoder.decode(data), 0
        return bool(data)


def _skip_filler(text: str, at: int) -> int:
    match = _FILLER.match(text, at)
    return match.end() if match else at
