"""Carries running services across a fork, and closes them when the interpreter exits."""

import atexit
import functools
import logging
import os
import sys
import threading
from typing import Protocol

from .. import fork
from .abrupt_exits import flush_at_celery_shutdown, flush_before_abrupt_exits
from .recording.caller import refresh_thread_id
from .sigterm import SigtermFlusher

log = logging.getLogger(__name__)


class RunningService(Protocol):
    """What this module needs of a `ProfilingService`."""

    @property
    def _exports(self) -> bool: ...

    def _restart_after_fork(self) -> None: ...

    def close(self) -> None: ...


_running: dict[RunningService, None] = {}
_closing = threading.Lock()


def track(service: RunningService) -> None:
    """Have a service restarted after a fork, and closed when the process ends."""
    _install_hooks()
    _close_at_worker_exit(os.getpid())
    _running[service] = None
    if service._exports:
        flush_before_abrupt_exits(_close_all)
    _close_at_sigterm()


def untrack(service: RunningService) -> None:
    _running.pop(service, None)


@functools.cache
def _install_hooks() -> None:
    fork.install_hook()  # first, so that sinks have fresh locks before their threads restart
    atexit.register(_close_all)
    os.register_at_fork(after_in_child=_after_fork)


@functools.cache
def _close_at_worker_exit(pid: int) -> None:
    """Have services closed when a worker of multiprocessing or Celery exits.

    `pid` is only the cache's key. Workers leave through `os._exit`, which skips atexit but not
    multiprocessing's finalisers.
    """
    flush_at_celery_shutdown(_close_all)
    util = sys.modules.get("multiprocessing.util")
    if util is not None:

        def register(_: object = None) -> None:
            util.Finalize(None, _close_all, exitpriority=0)
            _close_at_sigterm()

        if sys.modules["multiprocessing"].parent_process() is not None:
            register()
        util.register_after_fork(_close_all, register)  # a new worker clears its finalisers


def _close_at_sigterm() -> None:
    """Have services closed on SIGTERM, in a multiprocessing worker that exports telemetry.

    The signals of any other process are left alone.
    """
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
    _sigterm_flusher.reset_after_fork()
    refresh_thread_id()
    if _running:
        _close_at_worker_exit(os.getpid())
    for service in list(_running):
        try:
            service._restart_after_fork()
        except Exception:
            log.exception("profiling could not restart in the forked process")
