"""The three seams of pipe: two towards whatever is profiled, one towards whoever listens."""

import logging
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from .model import Batch

if TYPE_CHECKING:
    from .service import ProfilingService


@runtime_checkable
class IInitialiseProfilingService(Protocol):
    """Something with counters to offer."""

    def initialise_profiling_service(self, service: "ProfilingService") -> None:
        """Register counters. Called once, before any profiler is sent the directory."""


@runtime_checkable
class IReportStructure(Protocol):
    """Something that holds networks."""

    def report_structure(self, service: "ProfilingService") -> None:
        """Report every loaded network and plan again, for a profiler that has just asked."""


@runtime_checkable
class Sink(Protocol):
    """A consumer of telemetry. Calls come from one thread at a time, never an inference's."""

    def write(self, batch: Batch) -> None: ...

    def close(self) -> None: ...


def close_sink(sink: Sink) -> bool:
    """A failure is logged and no more, so that the other sinks are closed too."""
    try:
        sink.close()
    except Exception as error:
        logging.getLogger(__name__).warning("%s failed to close: %s", type(sink).__name__, error)
        return False
    return True
