"""Writes a command's output files whole or not at all."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ..errors import CaptureError, ConfigurationError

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
        draft = _hidden_beside(target)
        _create_like(draft, target)
        try:
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise CaptureError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def keeping_old(path: Path | None) -> Iterator[Callable[[], None]]:
    """For a file that is written in place: what it held comes back, unless that is given up."""
    aside: list[Path] = []
    if path is not None and path.is_file() and os.access(path, os.W_OK):
        path = Path(os.path.realpath(path))
        with contextlib.suppress(OSError):  # a read-only folder: there is nowhere to keep it
            aside.append(path.rename(_hidden_beside(path)))
            _create_like(path, aside[0])

    def give_up() -> None:
        while aside:
            aside.pop().unlink(missing_ok=True)

    try:
        yield give_up
    finally:
        if path is not None and aside:
            aside.pop().replace(path)


def _hidden_beside(path: Path) -> Path:
    return path.with_name(f".layertap-{os.getpid()}-{hash(path):x}")


def _create_like(new: Path, old: Path) -> None:
    new.touch(exist_ok=False)
    with contextlib.suppress(OSError):  # a private file stays private
        new.chmod(old.stat().st_mode & 0o777 | 0o200)


def spare_capture(path: Path) -> None:
    """Refuse one, such as of a folder that is being read, or a name that the shell's * gave."""
    from ..pipe import read_capture

    with contextlib.suppress(CaptureError, OSError):
        if path.is_file() and next(read_capture(path), None) is not None:
            raise ConfigurationError(f"{path} is a capture, and was left as it is")
