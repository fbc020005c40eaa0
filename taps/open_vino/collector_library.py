"""Loads a shared library that has no code, only names for addresses in this process."""

import ctypes
import os
import struct
from collections.abc import Mapping

from ..injection.machine_code import keep_forever

_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SYMBOL, _TAG = struct.Struct("<IBBHQQ"), struct.Struct("<QQ")
_LITTLE_ELF64, _SHARED_OBJECT, _X86_64 = b"\x7fELF\2\1\1", 3, 62
_LOAD, _DYNAMIC, _STACK, _READ_WRITE, _PAGE = 1, 2, 0x6474E551, 6, 4096
_GLOBAL_FUNCTION, _ABSOLUTE = 0x12, 0xFFF1
_END, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _OWN_NAME = 0, 4, 5, 6, 10, 11, 14
_TAG_COUNT = 7


def load(name: str, symbols: Mapping[str, int]) -> None:
    """Make `dlopen(name)` give these symbols in this process. In any other, it finds nothing."""
    # The loader knows a library by its path too, so this descriptor must never be used again.
    descriptor = os.memfd_create(name)
    os.write(descriptor, _image(name, symbols))
    keep_forever(ctypes.CDLL(f"/proc/self/fd/{descriptor}"))


def _image(name: str, symbols: Mapping[str, int]) -> bytes:
    strings, table = b"\0%s\0" % name.encode(), bytes(_SYMBOL.size)
    for symbol, address in symbols.items():
        table += _SYMBOL.pack(len(strings), _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
        strings += symbol.encode() + b"\0"
    # The hash table has one bucket, whose chain leads from the last symbol down to the first.
    count = len(symbols)
    hashes = struct.pack(f"<{count + 4}I", 1, count + 1, count, 0, *range(count))

    tags_at = _HEADER.size + 3 * _SEGMENT.size
    table_at = tags_at + _TAG_COUNT * _TAG.size
    hashes_at = table_at + len(table)
    strings_at = hashes_at + len(hashes)
    tags = {
        _OWN_NAME: 1, _SYMBOLS: table_at, _HASH: hashes_at, _STRINGS: strings_at,
        _STRINGS_SIZE: len(strings), _SYMBOL_SIZE: _SYMBOL.size, _END: 0,
    }  # fmt: skip
    spans = {
        _LOAD: (0, strings_at + len(strings), _PAGE),
        _DYNAMIC: (tags_at, table_at - tags_at, 8),
        _STACK: (0, 0, 8),  # without it, the loader would make the stack executable
    }
    header = _HEADER.pack(
        _LITTLE_ELF64, _SHARED_OBJECT, _X86_64, 1, 0, _HEADER.size, 0, 0, _HEADER.size,
        _SEGMENT.size, len(spans), 0, 0, 0,
    )  # fmt: skip
    segments = (
        _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
        for kind, (start, size, alignment) in spans.items()
    )
    entries = (_TAG.pack(*tag) for tag in tags.items())
    return b"".join((header, *segments, *entries, table, hashes, strings))
