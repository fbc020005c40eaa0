"""Feeds one sink from a thread of its own, so that a slow sink holds up nothing else."""

import logging
from functools import partial
from queue import SimpleQueue

from ...fixed_shapes import FixedShapes, takes_symbols
from ...sink import CountedLossError, Sink, close_sink
from ...threads import BackgroundThread
from .destination_queue import DestinationQueue

log = logging.getLogger(__name__)


class SinkFeed:
    """Writes a queue's batches to a sink, and closes it after the batch marked `last`."""

    def __init__(self, name: str, sink: Sink, queue: DestinationQueue) -> None:
        self.name, self.sink, self.queue = name, sink, queue
        self._ready: SimpleQueue[None] = SimpleQueue()
        self._fixed_shapes = None if takes_symbols(sink) else FixedShapes()
        self._failing = False
        self._thread = BackgroundThread(self._run, "layertap-sink")
        queue.notify = partial(self._ready.put, None)

    def start(self) -> None:
        self._thread.start()

    def join(self, timeout_s: float) -> None:
        self._thread.join(max(timeout_s, 0))
        if self._thread.is_alive():
            log.warning("%s did not finish in time, and is left behind", self.name)

    def _run(self) -> None:
        while not self._write_next():
            pass
        close_sink(self.sink)

    def _write_next(self) -> bool:
        """Wait for a batch and write it. Returns whether it was the last."""
        self._ready.get()
        batch = self.queue.peek()
        assert batch is not None
        try:
            self.sink.write(self._fixed_shapes.convert(batch) if self._fixed_shapes else batch)
        except Exception as error:
            if not self._failing:
                log.warning("%s is losing inferences: %s", self.name, error)
                log.debug("it raised", exc_info=True)
            self._failing = True
            self.queue.complete(0, report=not isinstance(error, CountedLossError))
        else:
            self._failing = False
            self.queue.complete()
        return batch.last
