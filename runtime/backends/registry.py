"""Finds backend classes: our own, those of installed packages, and those in a folder."""

import importlib
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from ...errors import BackendError, ConfigurationError, one_line
from .interface import INTERFACE_VERSION, Backend

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "layertap.backends"

BUILT_IN = {
    "CpuAcc": "cpu_acc",
    "CpuRef": "cpu_ref",
    "GpuAcc": "gpu_acc",
    "OnnxRuntime": "onnx_runtime",
}


def built_in(name: str) -> type[Backend]:
    """Import a built-in backend, and return its class."""
    found: type[Backend] = getattr(importlib.import_module(f".{BUILT_IN[name]}", __package__), name)
    return found


def checked(candidate: object) -> type[Backend]:
    """Return `candidate` if it is a backend class of our interface; else raise BackendError."""
    if not (isinstance(candidate, type) and issubclass(candidate, Backend)):
        raise BackendError(f"{candidate!r} is not a subclass of Backend")
    if not isinstance(getattr(candidate, "name", None), str) or inspect.isabstract(candidate):
        raise BackendError(f"{candidate.__name__} lacks a name, or a method that it must have")
    (major, minor), (our_major, our_minor) = candidate.interface_version, INTERFACE_VERSION
    if major != our_major or minor > our_minor:
        raise BackendError(
            f"{candidate.name} is written for backend interface {major}.{minor}, "
            f"and this is {our_major}.{our_minor}"
        )
    return candidate


def discover(folder: Path | None) -> Iterator[type[Backend]]:
    """Yield the dynamic backends, the folder's first. A broken one is skipped with a warning."""
    if folder is not None and not folder.is_dir():
        raise ConfigurationError(f"the folder of dynamic backends, {folder}, does not exist")
    for file in sorted(folder.glob("[!_.]*.py")) if folder else ():
        yield from _load_or_skip(str(file), partial(_load_file, file))
    for entry in _installed(tuple(sys.path)):
        yield from _load_or_skip(entry.value, partial(_load_entry_point, entry))


@cache
def _installed(search_path: tuple[str, ...]) -> tuple[EntryPoint, ...]:
    """The installed entry points. `search_path` is only the cache's key."""
    return tuple(entry_points(group=ENTRY_POINT_GROUP))


def _load_entry_point(entry: EntryPoint) -> list[object]:
    return [entry.load()]


def _load_file(file: Path) -> list[object]:
    """Import a Python file, and return the named backend classes that it defines."""
    spec = importlib.util.spec_from_file_location(f"layertap_backend_{file.stem}", file)
    assert spec is not None and spec.loader is not None  # so for every .py file
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    classes = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, Backend)]
    return [x for x in classes if x.__module__ == spec.name and "name" in vars(x)]


def _load_or_skip(origin: str, load: Callable[[], list[object]]) -> list[type[Backend]]:
    """Load and check backend classes; on any failure, log a warning and return none."""
    try:
        return [checked(candidate) for candidate in load()]
    except (Exception, SystemExit) as error:
        log.warning("skipping the backend in %s: %s", origin, one_line(error))
        return []
