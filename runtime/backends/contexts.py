"""Calls the backends' hooks around each load and unload."""

import logging
from collections.abc import Callable, Iterable

from ...errors import BackendError, one_line
from ...pipe import ProfilingService
from . import Backend, BackendContext

log = logging.getLogger(__name__)


class BackendContexts:
    """Holds each backend's context for one runtime."""

    def __init__(self, service: ProfilingService) -> None:
        self._service = service
        self._contexts: dict[Backend, BackendContext | None] = {}

    def of(self, backends: Iterable[Backend]) -> "Hooks":
        """The hooks of these backends. A backend's context and counters are made on first use."""
        found = {}
        for backend in backends:
            if backend not in self._contexts:
                try:
                    context = backend.create_context()
                    backend.register_counters(self._service)
                except Exception as error:
                    raise BackendError(
                        f"{backend.name} could not start: {one_line(error)}"
                    ) from error
                self._contexts[backend] = context
            if (context := self._contexts[backend]) is not None:
                found[backend.name] = context
        return Hooks(found)

    def clear(self) -> None:
        self._contexts.clear()


class Hooks:
    """Calls the hooks of the backends that one network lists."""

    def __init__(self, contexts: dict[str, BackendContext]) -> None:
        self._contexts = contexts

    @property
    def after_enqueue(self) -> list[Callable[[int], None]]:
        return [context.after_enqueue_workload for context in self._contexts.values()]

    def call_or_raise(self, hook: str, network_id: int) -> None:
        """Call a hook of each context, and raise BackendError at the first that refuses."""
        for name in self._contexts:
            self._call(name, hook, network_id)

    def call_and_log(self, hook: str, network_id: int) -> None:
        """Call a hook of every context, and only log a refusal: the step cannot be undone."""
        for name in self._contexts:
            try:
                self._call(name, hook, network_id)
            except BackendError as error:
                log.warning("%s", error)

    def _call(self, name: str, hook: str, network_id: int) -> None:
        try:
            getattr(self._contexts[name], hook)(network_id)
        except Exception as error:
            raise BackendError(
                f"{name} refused in {hook} of network {network_id}: {one_line(error)}"
            ) from error
