"""Writes a command's output files whole or not at all."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...errors import CaptureError, ConfigurationError

STANDARD_OUTPUT = Path("-")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """As `replacing`, where `-` is the standard output."""
    if path != STANDARD_OUTPUT:
        with replacing(path) as draft:
            yield draft
        return
    with tempfile.NamedTemporaryFile(prefix="layertap-") as spool:
        yield Path(spool.name)
        shutil.copyfileobj(spool, sys.stdout.buffer)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write that becomes `path` only if all goes well."""
    target = Path(os.path.realpath(path))
    spare_capture(path)
    try:
        if path.is_char_device() or path.is_fifo():
            yield path
            return
        if path.is_dir():
            raise ConfigurationError(f"{path} is a folder")
        draft = target.with_name(f".layertap-{os.getpid()}-{hash(target):x}")
        draft.touch(exist_ok=False)
        try:
            with contextlib.suppress(OSError):  # a private file stays private
                draft.chmod(target.stat().st_mode & 0o777 | 0o200)
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CaptureError(f"cannot write {path}: {error.strerror}") from error


def spare_capture(path: Path) -> None:
    """Refuse one, such as of a folder that is being read, or a name that the shell's * gave."""
    from ...pipe import read_capture

    with contextlib.suppress(CaptureError, OSError):
        if path.is_file() and next(read_capture(path), None) is not None:
            raise ConfigurationError(f"{path} is a capture, and was left as it is")
