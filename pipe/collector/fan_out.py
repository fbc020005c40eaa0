"""Writes the collector's batches to its sinks."""

import logging
from collections.abc import Sequence

from ..capture import CaptureFolder
from ..fixed_shapes import FixedShapes, takes_symbols
from ..model import Batch
from ..model.batch import accounted_for, with_earlier_loss
from ..sink import CountedLossError, Sink, close_sink
from .deduplication import Deduplicator

log = logging.getLogger(__name__)


class FanOut:
    """Deduplicates each batch and writes it to every sink. A sink that raises stops no other."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self.sinks, self.deduplicator = list(sinks), Deduplicator()
        self.inferences = self.sink_errors = 0
        self.unrecorded = 0
        self.recording_error: str | None = None
        self._fixed_shapes = FixedShapes()
        self._missed: dict[tuple[int, str], int] = {}
        self._failing: set[int] = set()

    def deliver(self, connection: object, batch: Batch) -> None:
        batch = self.deduplicator.deduplicate(connection, batch)
        self.inferences += batch.inference_count
        plain = batch if all(map(takes_symbols, self.sinks)) else self._fixed_shapes.convert(batch)
        for index, sink in enumerate(self.sinks):
            self._write(index, batch if takes_symbols(sink) else plain)

    def close(self) -> None:
        self.sink_errors += sum(not close_sink(sink) for sink in self.sinks)

    def _write(self, index: int, batch: Batch) -> None:
        """Write to one sink. What it fails to take is reported as dropped in its next batch."""
        sink, key = self.sinks[index], (index, batch.process.runtime_id)
        batch = with_earlier_loss(batch, "write", self._missed.pop(key, 0))
        try:
            sink.write(batch)
        except Exception as error:
            self.sink_errors += 1
            if isinstance(error, CountedLossError):
                self.unrecorded += error.inferences
                self.recording_error = str(error)
            elif not batch.last:
                self._missed[key] = accounted_for(batch)
            if index not in self._failing:
                log.warning("%s is losing inferences: %s", type(sink).__name__, error)
                log.debug("it raised", exc_info=True)
            self._failing.add(index)
        else:
            if batch.inferences:
                self._failing.discard(index)
                if isinstance(sink, CaptureFolder):
                    self.recording_error = None
