"""Writes a command's output files whole or not at all."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import typer

from ...errors import CaptureError, ConfigurationError
from ...text import printable

STANDARD_OUTPUT = Path("-")


def write_and_tell(path: Path, content: bytes) -> None:
    """Write a file as `writing` does, and say so on standard error."""
    with writing(path) as draft:
        draft.write_bytes(content)
    if path != STANDARD_OUTPUT:
        typer.echo(printable(f"Wrote {path}"), err=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Like `replacing`, but the path `-` means standard output."""
    if path != STANDARD_OUTPUT:
        with replacing(path) as draft:
            yield draft
        return
    with tempfile.NamedTemporaryFile(prefix="layertap-") as spool:
        yield Path(spool.name)
        shutil.copyfileobj(spool, sys.stdout.buffer)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file, and rename it to `path` if the block succeeds.

    A device or a FIFO is written directly.
    """
    target = Path(os.path.realpath(path))
    refuse_to_overwrite_capture(path)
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


def refuse_to_overwrite_capture(path: Path) -> None:
    """Raise if `path` is a capture file.

    An output can name one by accident, as through a shell's * or in a folder that is being read.
    """
    from ...pipe import read_capture
    from ...taps.profiles import is_profile

    with contextlib.suppress(CaptureError, OSError):
        if is_profile(path) or (path.is_file() and next(read_capture(path), None) is not None):
            raise ConfigurationError(f"{path} is a capture, and was left as it is")
