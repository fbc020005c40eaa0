"""Carries running services across a fork, and closes them when the interpreter exits."""

import atexit
import functools
import logging
import os
import sys
import threading
from typing import Protocol

from .. import fork
from .recording.recorder import forget_thread_id
from .sigterm import SigtermFlusher

log = logging.getLogger(__name__)


class Running(Protocol):
    @property
    def _exports(self) -> bool: ...

    def _restart_after_fork(self) -> None: ...

    def close(self) -> None: ...


_running: dict[Running, None] = {}
_closing = threading.Lock()


def watch(service: Running) -> None:
    _install_hooks()
    _close_with_worker(os.getpid())
    _running[service] = None
    _close_with_termination()


def forget(service: Running) -> None:
    _running.pop(service, None)


@functools.cache
def _install_hooks() -> None:
    fork.install_hook()  # first, so that sinks have fresh locks before their threads restart
    atexit.register(_close_all)
    os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _close_with_worker(pid: int) -> None:
    """Workers of multiprocessing leave through `os._exit`, past atexit but not its finalisers."""
    util = sys.modules.get("multiprocessing.util")
    if util is not None:

        def register(_: object = None) -> None:
            util.Finalize(None, _close_all, exitpriority=0)
            _close_with_termination()

        if sys.modules["multiprocessing"].parent_process() is not None:
            register()
        util.register_after_fork(_close_all, register)  # a new worker clears its finalisers


def _close_with_termination() -> None:
    """No other process's signals are touched, nor those of a worker with nothing to deliver."""
    workers = sys.modules.get("multiprocessing.process")
    if workers and workers.parent_process() and any(each._exports for each in list(_running)):
        _sigterm_flusher.install()


def _close_all() -> None:
    with _closing:
        for service in list(_running):
            service.close()


_sigterm_flusher = SigtermFlusher(_close_all, busy=lambda: _closing.locked())


def _after_fork() -> None:
    global _closing
    _closing = threading.Lock()
    _sigterm_flusher.leave_to_parent()
    forget_thread_id()
    if _running:
        _close_with_worker(os.getpid())
    for service in list(_running):
        try:
            service._restart_after_fork()
        except Exception:
            log.exception("profiling could not restart in the forked process")
