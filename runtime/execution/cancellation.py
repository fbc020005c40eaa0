"""Stops running inferences from another thread."""

import threading
from typing import Any

from ...errors import ExecutionError
from .executor import Executor
from .output_buffers import Walk


class Cancellation:
    """While it is requested, the inferences that were given it fail at their next layer.

    A stage on a device, or of a backend that cannot be interrupted, is finished first.
    """

    def __init__(self) -> None:
        self.requested = False
        self._lock = threading.RLock()  # a signal handler may ask too
        self._running: dict[Executor, None] = {}

    def request(self, requested: bool = True) -> None:
        self.requested = requested
        with self._lock:  # or a walk could end here, and its executor's next one be stopped
            for executor in self._running:
                executor.interrupt(requested)

    def guard(self, executor: Executor, walk: Walk) -> Walk:
        """A walk that this can stop."""

        def guarded(values: list[Any], timed: bool) -> list[Any]:
            with self._lock:
                self._running[executor] = None
            try:
                if not self.requested:
                    return walk(values, timed)
            except ExecutionError:
                if not self.requested:
                    raise
            finally:
                with self._lock:
                    del self._running[executor]
                    executor.interrupt(False)
            raise ExecutionError("the inference was stopped, as RunOptions.terminate is set")

        return guarded
