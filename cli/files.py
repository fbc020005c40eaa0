"""Writes a command's output files whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import CaptureError, ConfigurationError


@contextlib.contextmanager
def replacing(path: Path, capture: Path) -> Iterator[Path]:
    """A file to write that becomes `path` only if all goes well."""
    target = path.resolve()
    if target == capture.resolve():
        raise ConfigurationError(f"{path} is the capture itself")
    try:
        if path.is_char_device() or path.is_fifo():
            yield path
            return
        if path.is_dir():
            raise ConfigurationError(f"{path} is a folder")
        draft = target.with_name(f".layertap-{os.getpid()}-{hash(target):x}")
        draft.touch(exist_ok=False)
        try:
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CaptureError(f"cannot write {path}: {error.strerror}") from error
