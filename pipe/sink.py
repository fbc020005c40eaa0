"""`Sink`: the interface of everything that consumes batches."""

import logging
from collections.abc import Collection
from typing import Protocol, runtime_checkable

from ..errors import CaptureError
from .arguments import require
from .model import Batch


@runtime_checkable
class Sink(Protocol):
    """A consumer of telemetry. Calls come from one thread at a time, never an inference's."""

    def write(self, batch: Batch) -> None: ...

    def close(self) -> None: ...


class CountedLossError(CaptureError):
    """A sink could not write a batch and has counted the loss, so its next batch must not."""

    def __init__(self, message: str, inferences: int = 0) -> None:
        super().__init__(message)
        self.inferences = inferences


def close_sink(sink: Sink) -> bool:
    """Close a sink and return whether that worked. A failure is logged, never raised."""
    try:
        sink.close()
    except Exception as error:
        logging.getLogger(__name__).warning("%s failed to close: %s", type(sink).__name__, error)
        return False
    return True


def check_sinks(sinks: Collection[object]) -> None:
    require(isinstance(sinks, Collection), "sinks", "a list", sinks)
    for sink in sinks:
        usable = isinstance(sink, Sink) and not isinstance(sink, type)
        require(usable, "a sink", "an object with write(batch) and close()", sink)
