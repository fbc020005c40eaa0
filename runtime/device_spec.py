"""The registry of one runtime's backends. Nothing here is shared with another runtime."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import BackendError, ConfigurationError, LayertapError, one_line
from .backends import Backend, BackendSettings, registry
from .options import CreationOptions

log = logging.getLogger(__name__)

BackendChoice = str | type[Backend]
"""A name in any case, or a class, which is added if it is new."""

DEFAULT_BACKENDS = ("CpuAcc", "CpuRef")


class DeviceSpec:
    """Looks up backends by name, and instantiates each one on first use."""

    def __init__(self, options: CreationOptions | None = None) -> None:
        self._options = options = options or CreationOptions()
        self._dynamic: dict[str, type[Backend]] = {}
        self._instances: dict[str, Backend] = {}
        self._unavailable_reasons: dict[Backend, str | None] = {}
        self._added: Callable[[int], None] = lambda count: None
        self._removed: Callable[[int], None] = lambda count: None
        self.add_supported_backends(options.dynamic_backends)
        folder = options.dynamic_backends_path
        for found in registry.discover(None if folder is None else Path(folder)):
            if self._registered_name(found.name) is None:
                self.add_supported_backends([found])
            elif self._dynamic.get(found.name) is not found:
                log.warning("skipping %s of %s: the name is taken", found.name, found.__module__)
        for name in (*options.backend_options, *options.custom_allocators):
            self.backend(name)  # a misspelt name or option is reported now

    @property
    def backends(self) -> tuple[str, ...]:
        """Every backend's name, available or not."""
        return (*registry.BUILT_IN, *self._dynamic)

    @property
    def supported_backends(self) -> tuple[str, ...]:
        """The names of the backends that work on this machine. Reading it opens their drivers."""
        return tuple(name for name in self.backends if self.unavailable(name) is None)

    @property
    def dynamic_backends(self) -> tuple[str, ...]:
        return tuple(self._dynamic)

    def add_supported_backends(self, backends: Iterable[type[Backend]]) -> None:
        """Register dynamic backends. A class that is already registered is skipped."""
        for backend in map(registry.checked, backends):
            if self._registered_name(backend.name) is None:
                self._dynamic[backend.name] = backend
                self._added(1)
            elif self._class(self._registered_name(backend.name) or "") is not backend:
                raise BackendError(f"there is already a backend named {backend.name}")

    def clear_dynamic_backends(self) -> None:
        """Forget the dynamic backends. Networks that are loaded keep theirs."""
        for name in self._dynamic:
            self._instances.pop(name, None)
        self._removed(len(self._dynamic))
        self._dynamic.clear()

    def backend(self, name: str) -> Backend:
        """This runtime's instance of a backend."""
        known = self._registered_name(name)
        if known is None:
            raise BackendError(f"there is no backend {name!r}; try {', '.join(self.backends)}")
        if known not in self._instances:
            options, key = self._options, known.casefold()
            settings = BackendSettings(
                options.threads,
                {n.casefold(): x for n, x in options.backend_options.items()}.get(key, {}),
                {n.casefold(): x for n, x in options.custom_allocators.items()}.get(key),
            )
            try:
                self._instances.setdefault(known, self._class(known)(settings))
            except LayertapError:
                raise
            except Exception as error:
                raise BackendError(f"{known} could not be made: {one_line(error)}") from error
        return self._instances[known]

    def unavailable(self, name: str) -> str | None:
        """Why a backend does not work on this machine; None if it does."""
        try:
            backend = self.backend(name)
            if backend not in self._unavailable_reasons:
                self._unavailable_reasons[backend] = backend.unavailable()
            return self._unavailable_reasons[backend]
        except Exception as error:
            if self._registered_name(name) is None:
                raise
            return one_line(error)

    def _reconfigure(self, backend_options: Mapping[str, Mapping[str, Any]]) -> None:
        """Have later loads use these options. Networks that are loaded keep their backends."""
        self._options = replace(self._options, backend_options=backend_options)
        given = {name.casefold(): options for name, options in backend_options.items()}
        for name, backend in list(self._instances.items()):
            if backend.settings.options != given.get(name.casefold(), {}):
                del self._instances[name]

    def _choose(
        self, choices: Sequence[BackendChoice] | None
    ) -> tuple[tuple[Backend, str | None], ...]:
        """Resolve an order of preference to backends, each with its reason if unavailable."""
        listed = DEFAULT_BACKENDS if choices is None else choices
        listed = listed.replace(",", " ").split() if isinstance(listed, str) else listed
        if not listed:
            raise ConfigurationError("the list of backends is empty")
        self.add_supported_backends(x for x in listed if not isinstance(x, str))
        backends = dict.fromkeys(self.backend(x if isinstance(x, str) else x.name) for x in listed)
        chosen = tuple((backend, self.unavailable(backend.name)) for backend in backends)
        if all(reason is not None for _, reason in chosen):
            raise BackendError("; ".join(f"{x.name} is unavailable: {why}" for x, why in chosen))
        return chosen

    def _attach_counters(
        self, added: Callable[[int], None], removed: Callable[[int], None]
    ) -> None:
        """Attach the registration counters, and count the backends that are already here."""
        self._added, self._removed = added, removed
        added(len(self.backends))

    def close(self) -> None:
        """Close every backend and release its allocator."""
        made = list(dict.fromkeys((*self._instances.values(), *self._unavailable_reasons)))
        self.clear_dynamic_backends()
        self._instances.clear()
        self._unavailable_reasons.clear()
        for backend in made:
            try:
                backend.close()
            except Exception as error:
                log.warning("%s failed to close: %s", backend.name, one_line(error))

    def _registered_name(self, name: str) -> str | None:
        """The registered spelling of a case-insensitive name; None if there is no such backend."""
        return next((x for x in self.backends if x.casefold() == name.strip().casefold()), None)

    def _class(self, name: str) -> type[Backend]:
        return self._dynamic.get(name) or registry.built_in(name)
