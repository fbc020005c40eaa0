"""What a runtime tells its profiling service of itself: its settings and libraries' versions."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from importlib import metadata
from numbers import Number

from ..pipe.cgroups import usable_cores
from .options import CreationOptions

LIBRARIES = ("llvmlite", "numba", "onnx", "onnxruntime", "pyopencl")

_SECRET = re.compile(r"(^|[_.-])(password|secret|token|key|credentials?)$", re.IGNORECASE)


@functools.cache
def library_versions() -> Mapping[str, str]:
    """The versions of those LIBRARIES that are installed. None of them is imported."""
    found = {}
    for name in LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def settings_of(options: CreationOptions) -> dict[str, str]:
    """The threads of an inference, and each option given to a backend as `backend.option`."""
    found = {"threads": str(options.threads or usable_cores())}
    for backend, given in options.backend_options.items():
        found.update(_flattened(str(backend).casefold(), given))
    return found


def _flattened(name: str, value: object) -> Iterator[tuple[str, str]]:
    if _SECRET.search(name):  # captures and reports get passed around
        yield name, "(hidden)"
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flattened(f"{name}.{key}", inner)
    else:
        yield name, _text(value)


def _text(value: object) -> str:
    """A value as text that is the same in every run: an object's `repr` holds its address."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_text, value))
    plain = isinstance(value, str | Number | Enum | os.PathLike | None)
    return str(value) if plain else type(value).__name__
