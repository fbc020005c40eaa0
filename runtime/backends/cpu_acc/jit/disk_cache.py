"""The disk cache of compiled kernels, keyed by a digest of all that went into each.

The digest follows a kernel's relative imports, so kernels must import the project's code that way,
and a module under its own name (no `as`).
"""

import hashlib
import logging
import re
import sys
import tempfile
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import FunctionType

import platformdirs

_log = logging.getLogger(__name__)
_DIGEST_BYTES = hashlib.sha256().digest_size
_RELATIVE_IMPORT = re.compile(r"^from (\.[\w.]*) import ([\w, ]*)", re.MULTILINE)


def folder() -> Path:
    return platformdirs.user_cache_path("layertap") / "cpu"


def read(name: str) -> bytes | None:
    """The cached machine code; None if it is missing or damaged."""
    try:
        stored = (folder() / name).read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def write(name: str, code: bytes) -> None:
    """Cache machine code atomically, as other processes may write it too.

    A failure only costs time, so it is logged and not raised.
    """
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as private:
            partial = Path(private, name)
            partial.write_bytes(hashlib.sha256(code).digest() + code)
            partial.replace(folder() / name)
    except OSError as error:
        _warn_once(folder(), error.strerror)


@cache
def _warn_once(path: Path, reason: str | None) -> None:
    _log.warning("kernels cannot be kept in %s (%s): set XDG_CACHE_HOME", path, reason)


def fingerprint(facts: object) -> str:
    """A digest of plain values and of functions, each with all the source that it can reach."""
    return hashlib.sha256(_canonical_text(facts).encode()).hexdigest()[:24]


def _canonical_text(fact: object) -> str:
    """Text that identifies a value, or a function by its position, closure and source."""
    if isinstance(fact, tuple):
        return f"({','.join(map(_canonical_text, fact))})"
    if not isinstance(fact, FunctionType):
        return repr(fact)
    captured = tuple(cell.cell_contents for cell in fact.__closure__ or ())
    place = next(position for position in fact.__code__.co_positions() if position[3])
    return f"{fact.__qualname__}{place}{_canonical_text(captured)}{_source_digest(fact.__module__)}"


@cache
def _source_digest(module_name: str) -> str:
    """A digest of a module's source and, recursively, of the modules it imports relatively."""
    module = sys.modules[module_name]
    content = Path(module.__file__ or "").read_bytes()
    digest = hashlib.sha256(content)
    for relative, names in _RELATIVE_IMPORT.findall(content.decode(errors="replace")):
        origin = resolve_name(relative, module.__package__)
        named = [f"{origin}.{name.strip()}" for name in names.split(",")]
        for imported in [name for name in named if name in sys.modules] or [origin]:
            digest.update(_source_digest(imported).encode())
    return digest.hexdigest()
