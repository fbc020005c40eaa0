"""Keeps a long-lived process as small as what it holds. Only glibc needs this, or has it.

Left alone, it gives each thread an arena that stays as large as the last report built there.
"""

import ctypes

_M_ARENA_MAX = -8


def share_between_threads() -> None:
    """Call it before any thread starts. Under the GIL, they gain nothing from an arena each."""
    if configure := getattr(ctypes.CDLL(None), "mallopt", None):
        configure(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Return the free pages to the system."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
