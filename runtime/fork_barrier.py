"""Makes a fork wait while another thread imports, optimises, loads or compiles.

That work takes locks that no at-fork hook can reset in the child: those of half-imported modules,
of LLVM, and of `cached_property`. An inference takes none of them, and delays no fork.
"""

import functools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

FORK_TIMEOUT_S = 60.0
"""The longest that a fork waits, since the work may itself be waiting for the forking thread."""

_entry_lock = threading.RLock()
_busy_threads: set[int] = set()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Make other threads' forks wait until the block ends.

    Any number of threads may be inside. Enter it before taking a lock, never after.
    """
    _install_hooks()
    thread = threading.get_ident()
    if thread in _busy_threads:
        yield
        return
    try:
        with _entry_lock:
            _busy_threads.add(thread)
        yield
    finally:
        _busy_threads.discard(thread)


@functools.cache
def _install_hooks() -> None:
    os.register_at_fork(
        before=_wait_for_busy_threads, after_in_parent=_release_entry_lock, after_in_child=_in_child
    )


def _wait_for_busy_threads() -> None:
    _entry_lock.acquire()
    deadline = time.monotonic() + FORK_TIMEOUT_S
    while _busy_threads - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.002)


def _release_entry_lock() -> None:
    with suppress(RuntimeError):  # the hooks were installed in the middle of this fork
        _entry_lock.release()


def _in_child() -> None:
    _busy_threads.intersection_update({threading.get_ident()})
    _release_entry_lock()
