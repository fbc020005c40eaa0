"""Flushes a multiprocessing worker's telemetry on SIGTERM, with which a Pool ends its workers.

The worker still dies of the signal, and soon. A Python handler runs only when the main thread is
between two bytecodes, so the flush runs on a thread that the signal's wakeup descriptor wakes.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .abrupt_exits import FLUSH_TIMEOUT_S, flush_briefly


class SigtermFlusher:
    """Calls `flush` on SIGTERM. `busy` says whether the main thread may be doing that already."""

    def __init__(self, flush: Callable[[], None], busy: Callable[[], bool]) -> None:
        self._flush, self._busy = flush, busy
        self._pipe: tuple[int, int] | None = None

    def install(self) -> None:
        """Handle SIGTERM, unless the application has its own handler or wakeup descriptor."""
        if self._pipe or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
            return
        if threading.current_thread() is not threading.main_thread():
            return
        read_fd, write_fd = self._pipe = os.pipe()
        os.set_blocking(write_fd, False)
        if (previous_fd := signal.set_wakeup_fd(write_fd)) != -1:
            signal.set_wakeup_fd(previous_fd)
            self._close_pipe()
            return
        threading.Thread(
            None, self._flush_on_signal, "layertap-sigterm", (read_fd,), daemon=True
        ).start()
        signal.signal(signal.SIGTERM, self._handle)

    def reset_after_fork(self) -> None:
        """Undo `install` in a forked child, whose signals would otherwise end the parent."""
        if self._pipe:
            if (previous_fd := signal.set_wakeup_fd(-1)) != self._pipe[1]:
                signal.set_wakeup_fd(previous_fd)
            if self._is_handler():
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self._close_pipe()

    def _is_handler(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._handle

    def _handle(self, *_: object) -> None:
        if self._pipe is None:  # an application's handler in a child has passed the signal on
            _die()
        else:
            with suppress(OSError):  # the wakeup descriptor may be another's by now
                os.write(self._pipe[1], b"\0")
            if not self._busy():
                time.sleep(2 * FLUSH_TIMEOUT_S)  # the application must not go on working
                _die()

    def _flush_on_signal(self, read_fd: int) -> None:
        while number := os.read(read_fd, 1)[0]:  # 0 comes from the handler
            if number == signal.SIGTERM and self._is_handler():
                break
        try:
            flush_briefly(self._flush)
        finally:
            _die()

    def _close_pipe(self) -> None:
        pipe, self._pipe = self._pipe, None
        for end in pipe or ():
            os.close(end)


def _die() -> None:
    """End this process by SIGTERM's default action.

    It goes through libc: Python lets only the main thread restore the action, and `os.kill` would
    flush once more.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGTERM, None)
    libc.kill(os.getpid(), signal.SIGTERM)
