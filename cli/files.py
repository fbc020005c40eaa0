"""Writes a command's output files whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import CaptureError, ConfigurationError


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write that becomes `path` only if all goes well."""
    target = Path(os.path.realpath(path))
    if _is_capture(path):
        raise ConfigurationError(f"{path} is a capture, and was left as it is")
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


def _is_capture(path: Path) -> bool:
    """Such as one of a folder that is being read, or a name that the shell's * put there."""
    from ..pipe import read_capture

    with contextlib.suppress(CaptureError, OSError):
        return path.is_file() and next(read_capture(path), None) is not None
    return False
