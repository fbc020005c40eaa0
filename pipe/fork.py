"""Restarts sinks in a forked child, where their threads are gone and locks may be held."""

import functools
import os
import weakref
from collections.abc import Callable
from contextlib import suppress

_methods: list[weakref.WeakMethod[Callable[[], None]]] = []


def restart_after_fork(method: Callable[[], None]) -> None:
    """Call a bound method in every child, for as long as its object lives."""
    install_hook()
    for gone in [reference for reference in _methods if reference() is None]:
        with suppress(ValueError):  # another thread got there first
            _methods.remove(gone)
    _methods.append(weakref.WeakMethod(method))


@functools.cache
def install_hook() -> None:
    """Register the fork hook, once. Hooks run in order, and this one must precede a service's."""
    os.register_at_fork(after_in_child=_restart)


def _restart() -> None:
    for reference in list(_methods):
        if method := reference():
            method()
