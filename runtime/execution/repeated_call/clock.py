"""Converts readings of the processor's cycle counter to the stamps' clock."""

import ctypes
import functools

import numpy as np

from ....pipe.model import Column, now_ns
from ...backends.cpu_acc.jit import host_instruction_set
from ...backends.cpu_acc.jit.compiler import address_of
from .native import read_cycles

_BASELINE_NS = 10**9
"""The rate is measured over about so long. A longer stretch could span a suspend."""


class CycleClock:
    """Converts cycle counts to nanoseconds.

    The kernel's raw clock is linear in the counter, so two readings of both give the line.
    """

    def __init__(self) -> None:
        address = address_of(read_cycles, host_instruction_set(), {})
        self._read = ctypes.PYFUNCTYPE(ctypes.c_int64)(address)
        self._older = self._newer = self._both()

    def __call__(self, ticks: Column) -> Column:
        """The times of these recent readings."""
        (old_ticks, old_ns), (new_ticks, new_ns) = self._older, self._both()
        if new_ns - self._newer[1] > _BASELINE_NS:
            self._older, self._newer = self._newer, (new_ticks, new_ns)
        ages_ns = (ticks - new_ticks) * ((new_ns - old_ns) / max(new_ticks - old_ticks, 1))
        return ages_ns.astype(np.int64) + new_ns

    def _both(self) -> tuple[int, int]:
        """One instant on both clocks: the tightest of a few tries, as one may be interrupted."""
        tries = [(self._read(), now_ns(), self._read()) for _ in range(5)]
        before, time_ns, after = min(tries, key=lambda times: times[2] - times[0])
        return (before + after) // 2, time_ns


@functools.cache
def cycle_clock() -> CycleClock:
    """The process's one clock."""
    return CycleClock()
