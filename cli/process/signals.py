"""Turns Ctrl-C and SIGTERM into a request to stop, so that a command can finish in order."""

import queue
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_signals() -> Iterator[queue.SimpleQueue[int]]:
    """Catch SIGINT and SIGTERM, and yield a queue that receives the signal's number.

    A second signal ends the process at once.
    """
    stops: queue.SimpleQueue[int] = queue.SimpleQueue()  # unlike an Event, safe in a handler
    previous = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}

    def stop(number: int, frame: object) -> None:
        for each in previous:
            signal.signal(each, signal.SIG_DFL)
        stops.put(number)

    for each in previous:
        signal.signal(each, stop)
    try:
        yield stops
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)
