"""Makes a fork wait while another thread imports, optimises, loads or compiles.

That work takes locks which no hook can renew in a child: those of half-imported modules, of
LLVM, and of `cached_property`. An inference takes none of them, and holds up no fork.
"""

import functools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

PATIENCE_S = 60.0
"""Then the fork goes ahead, since the work may itself be waiting for the thread that forks."""

_door = threading.RLock()
_working: set[int] = set()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Any number of threads may be inside. Enter it before taking a lock, never after."""
    _install_hooks()
    thread = threading.get_ident()
    if thread in _working:
        yield
        return
    try:
        with _door:
            _working.add(thread)
        yield
    finally:
        _working.discard(thread)


@functools.cache
def _install_hooks() -> None:
    os.register_at_fork(before=_close_door, after_in_parent=_open_door, after_in_child=_in_child)


def _close_door() -> None:
    _door.acquire()
    deadline = time.monotonic() + PATIENCE_S
    while _working - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.002)


def _open_door() -> None:
    with suppress(RuntimeError):  # the hooks were installed in the middle of this fork
        _door.release()


def _in_child() -> None:
    _working.intersection_update({threading.get_ident()})
    _open_door()
