"""Tunes glibc's malloc, so that a long-lived process does not hold on to freed memory.

By default each thread gets an arena, which stays as large as the last report built there.
With another C library these functions do nothing.
"""

import ctypes

_C_LIBRARY = ctypes.CDLL(None)
_M_ARENA_MAX = -8


def use_one_arena() -> None:
    """Make all threads share one malloc arena. Call it before any thread starts.

    Under the GIL, threads gain nothing from an arena each.
    """
    if configure := getattr(_C_LIBRARY, "mallopt", None):
        configure(_M_ARENA_MAX, 1)


def release_free_pages() -> None:
    """Return the free pages to the system."""
    if trim := getattr(_C_LIBRARY, "malloc_trim", None):
        trim(ctypes.c_size_t(0))
