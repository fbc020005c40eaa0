"""Text on the wire: SWTrace strings, escapes for what they cannot hold, and static GUIDs."""

import functools
import re
import struct
from urllib.parse import quote, unquote

from ....errors import ProtocolError

MAX_STRING = 4096
_PRINTABLE = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
_EMPTY = "%"
_M, _MASK = 0xC6A4A7935BD1E995, (1 << 64) - 1


def pack_string(text: str) -> bytes:
    """An SWTrace string: length, text, NUL and padding to four bytes.

    The length counts the NUL, but not the padding.
    """
    return struct.pack("<I", len(text) + 1) + text.encode("ascii") + bytes(4 - len(text) % 4)


def unpack_string(data: bytes, at: int, order: str, end: int | None = None) -> tuple[str, int]:
    """Read an SWTrace string. Returns the text, and the offset after its padding."""
    (size,) = struct.unpack_from(order + "I", data, at)
    if size > MAX_STRING or at + 4 + size > (len(data) if end is None else end):
        raise ProtocolError(f"a string of {size} bytes is too long for its packet")
    text = data[at + 4 : at + 4 + size].removesuffix(b"\0").decode("utf-8", "replace")
    return text, at + 4 + (size + 3 & ~3)


def escape(text: str) -> str:
    """Any text as printable ASCII that is never empty: percent-encoded UTF-8."""
    if text.isascii() and text.isprintable() and "%" not in text:
        return text or _EMPTY
    return quote(text, _PRINTABLE, errors="surrogatepass")


def unescape(text: str) -> str:
    return "" if text == _EMPTY else unquote(text, errors="surrogatepass")


def identifier(text: str) -> str:
    """The text with `_` for all but letters and digits.

    The alphabet of categories, counter sets and units has no room for an escape.
    """
    return re.sub(r"[^A-Za-z0-9_]", "_", text) or "_"


@functools.lru_cache(maxsize=1024)
def static_guid(text: str) -> int:
    """A label's GUID: GNU's `std::hash` (MurmurHash64A) with bit 63 set, as a signed integer."""
    data = text.encode("ascii")
    whole = len(data) & ~7
    state = 0xC70F6907 ^ (len(data) * _M & _MASK)
    for (word,) in struct.iter_unpack("<Q", data[:whole]):
        word = word * _M & _MASK
        state = (state ^ ((word ^ word >> 47) * _M & _MASK)) * _M & _MASK
    if whole < len(data):
        state = (state ^ int.from_bytes(data[whole:], "little")) * _M & _MASK
    state = (state ^ state >> 47) * _M & _MASK
    return ((state ^ state >> 47) | 1 << 63) - (1 << 64)
