"""Attaches a tap when its runtime is imported. Until then it costs a look-up an import."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import environment

_ROOT = __name__.rsplit(".", 3)[0]


class _Finder:
    """Finds nothing itself. It has the real loader of a watched module call back."""

    def __init__(self) -> None:
        self.actions: dict[str, Callable[[ModuleType], None]] = {}
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.actions or name in self._finding:
            return None
        self._finding.add(name)  # another hook may ask all finders too
        try:
            specs = (
                x.find_spec(name, path, target) for x in sys.meta_path if hasattr(x, "find_spec")
            )
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, partial(self.fire, name))  # type: ignore[assignment]
        return spec

    def fire(self, name: str, module: ModuleType) -> None:
        if action := self.actions.pop(name, None):
            action(module)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, after: Callable[[ModuleType], None]) -> None:
        self._loader, self._after = loader, after

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._after(module)


_finder = _Finder()
_watched: set[str] = set()


def start() -> None:
    """Watch for the runtimes that the environment selects. The first model starts the service."""
    environment.tell_launcher(environment.STARTED)
    watch(environment.selected_taps())
    if os.environ.get(environment.RUNTIME_VARIABLE) == "layertap":
        from .replacement import replace_onnxruntime

        # The real one then runs only inside our runtime, which times it.
        replace_onnxruntime(lambda: _finder.actions.pop("onnxruntime", None))


def watch(taps: Iterable[str]) -> None:
    """Attach these taps: now if their runtimes are imported, and otherwise when they are."""
    for tap in taps:
        for name in environment.TAPS[tap].modules:
            if name not in _watched:
                _watched.add(name)
                _finder.actions[name] = partial(_attach, tap)
                if module := sys.modules.get(name):
                    _finder.fire(name, module)
    if _finder.actions and _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def _attach(tap: str, module: ModuleType) -> None:
    environment.tell_launcher(environment.IMPORTED + tap)
    try:
        import_module(f"{_ROOT}.taps.{environment.TAPS[tap].package}.tap").attach(module)
    except Exception as error:
        environment.tell_of_error(f"{tap} could not be tapped", error)
