"""Flushes telemetry before a process ends itself in a way that skips its exit handlers.

Programs do that at the end of a graceful stop. Celery's workers call `os._exit`. uvicorn restores
the default action and calls `signal.raise_signal`, and many a handler does likewise with `os.kill`.
Python has no hook for these, and servers replace any signal handler, so the functions are wrapped.
"""

import functools
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

FLUSH_TIMEOUT_S = 5.0

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_SIGNAL_MASKS = re.compile(rb"^Sig(?:Blk|Ign|Cgt):\s*(\w+)", re.MULTILINE)


@functools.cache
def flush_before_abrupt_exits(flush: Callable[[], None]) -> None:
    """Have `os._exit`, and a stop signal that the process sends itself, call `flush` first."""
    for module, name, is_exit in (
        (os, "_exit", lambda status: isinstance(status, int)),
        (signal, "raise_signal", _is_fatal),
        (os, "kill", lambda pid, number: pid == os.getpid() and _is_fatal(number)),
    ):
        setattr(module, name, _FlushingCall(module, name, flush, is_exit))


def flush_at_celery_shutdown(flush: Callable[[], None]) -> None:
    """Have a Celery worker call `flush` before it reports its end, on which its pool kills it."""
    if signals := sys.modules.get("celery.signals"):
        signals.worker_process_shutdown.connect(
            lambda **_: flush_briefly(flush), weak=False, dispatch_uid=__name__
        )


def flush_briefly(flush: Callable[[], None]) -> None:
    """Wait for `flush`, on another thread, for at most `FLUSH_TIMEOUT_S`.

    An exception from a signal handler does not end the wait: a pool signals a worker that exits.
    """
    deadline, done = time.monotonic() + FLUSH_TIMEOUT_S, threading.Event()

    def run() -> None:
        try:
            flush()
        finally:
            done.set()

    threading.Thread(target=run, name="flushing at exit", daemon=True).start()
    while not done.is_set() and (left_s := deadline - time.monotonic()) > 0:
        with suppress(BaseException):
            done.wait(left_s)


def _is_fatal(number: int) -> bool:
    """Whether this is a stop signal that would end the process now.

    The kernel is asked, as `signal.getsignal` knows nothing of native handlers, or of a blocked
    signal. A container's first process is immune to the default action.
    """
    if number not in _STOP_SIGNALS or os.getpid() == 1:
        return False
    masks = _SIGNAL_MASKS.findall(Path("/proc/thread-self/status").read_bytes())
    return not any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


class _FlushingCall:
    """Stands in for a built-in function. Like one, it pickles by name and binds to no object."""

    def __init__(
        self, module: ModuleType, name: str, flush: Callable[[], None], is_exit: Callable[..., bool]
    ) -> None:
        original = getattr(module, name)
        functools.update_wrapper(self, original, updated=())
        self.__module__ = module.__name__
        self._original, self._name, self._flush, self._is_exit = original, name, flush, is_exit

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            with suppress(Exception):  # wrong arguments, which the original reports, or no thread
                if self._is_exit(*arguments, **keywords):
                    flush_briefly(self._flush)
        finally:  # even after a Ctrl-C, or a forked child would run on in its parent's code
            result = self._original(*arguments, **keywords)
        return result

    def __reduce__(self) -> str:
        return self._name
