"""Tells one model file from another, quickly enough for the thread that loads it."""

import hashlib
import io
import os
from pathlib import Path

from ...pipe.model.structure import FILE_HASH

_BLOCKS, _BLOCK_BYTES = 32, 4096


def fingerprint(model: str | os.PathLike[str] | bytes) -> str | None:
    """A hash of a file's size and of blocks spread over it; None if it cannot be read again."""
    try:
        with io.BytesIO(model) if isinstance(model, bytes) else Path(model).open("rb") as stream:
            size = stream.seek(0, os.SEEK_END)
            digest = hashlib.sha256(str(size).encode())
            for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                stream.seek(start)
                digest.update(stream.read(_BLOCK_BYTES))
    except OSError:
        return None
    return FILE_HASH + digest.hexdigest()[:12]
