"""Flushes telemetry before a process ends itself in a way that skips its exit handlers.

Servers do that at the end of a graceful stop: uvicorn raises the signal again, and forked workers
call `os._exit`. Python has no hook for either, so the functions themselves are wrapped.
"""

import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from .sigterm import FLUSH_TIMEOUT_S

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


@functools.cache
def flush_before_abrupt_exits(flush: Callable[[], None]) -> None:
    """Have `os._exit`, and a stop signal that the process sends itself, call `flush` first."""
    _wrap(os, "_exit", flush, lambda status: isinstance(status, int))
    _wrap(signal, "raise_signal", flush, _is_fatal)
    _wrap(os, "kill", flush, lambda pid, number: pid == os.getpid() and _is_fatal(number))


def flush_at_celery_shutdown(flush: Callable[[], None]) -> None:
    """Have a Celery worker call `flush` before it reports its end, on which its pool kills it."""
    if signals := sys.modules.get("celery.signals"):
        signals.worker_process_shutdown.connect(
            lambda **_: _flush_briefly(flush), weak=False, dispatch_uid=__name__
        )


def _is_fatal(number: int) -> bool:
    return number in _STOP_SIGNALS and signal.getsignal(number) is signal.SIG_DFL


def _wrap(
    module: ModuleType, name: str, flush: Callable[[], None], is_exit: Callable[..., bool]
) -> None:
    original = getattr(module, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        with suppress(TypeError, RuntimeError):  # wrong arguments, or no thread can be started
            if is_exit(*arguments, **keywords):
                _flush_briefly(flush)
        return original(*arguments, **keywords)

    wrapper.__module__ = module.__name__  # where pickle looks for it
    setattr(module, name, wrapper)


def _flush_briefly(flush: Callable[[], None]) -> None:
    """Wait for `flush` for a bounded time. A signal handler's exception cannot cancel the exit."""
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
