"""Has the pump do long work in slices, so that an inference never waits long for the GIL.

Python takes the GIL from a busy thread only after 5 ms, and an inference needs it back after each
of its native calls.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

SLICE_S, PAUSE_S = 0.000_25, 0.002
"""A model that needs the GIL between all its layers loses about a tenth of its speed meanwhile."""
PATIENCE_S, SHORT_PAUSE_S = 1.0, 0.000_1
"""Work that has taken so long pauses only for as long as a waiting thread needs to wake."""


class _Pacer:
    def __init__(self, is_urgent: Callable[[], bool]) -> None:
        self._is_urgent, self._began_s = is_urgent, time.monotonic()
        self._due_s = self._began_s + SLICE_S

    def pace(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            if (now_s := time.monotonic()) > self._due_s:
                if not self._is_urgent():
                    time.sleep(PAUSE_S if now_s < self._began_s + PATIENCE_S else SHORT_PAUSE_S)
                self._due_s = time.monotonic() + SLICE_S


class _Thread(threading.local):
    pacer: _Pacer | None = None


_thread = _Thread()


@contextmanager
def pacing(is_urgent: Callable[[], bool]) -> Iterator[None]:
    """Have this thread's `paced` loops pause, except while `is_urgent` says that someone waits."""
    _thread.pacer = _Pacer(is_urgent)
    try:
        yield
    finally:
        _thread.pacer = None


def paced(items: Iterable[T]) -> Iterable[T]:
    """The items of a long loop. Inside `pacing`, the thread pauses after each slice of its work."""
    return items if _thread.pacer is None else _thread.pacer.pace(items)
