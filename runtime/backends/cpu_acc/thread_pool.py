"""The worker threads of one backend, which live in the executor's native loop."""

import logging
import os
import threading
import weakref
from functools import cache
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from .weights import aligned_zeros

_log = logging.getLogger(__name__)


@cache
def load_executor() -> ModuleType:
    """Import the executor, which brings in numba and may have to be compiled."""
    from .jit.compiler import exclusively

    with exclusively():
        from . import executor
    return executor


class Pool:
    """Its threads start when first needed, and again in a forked child."""

    def __init__(self, threads: int) -> None:
        executor = load_executor()
        self._threads = threads
        self._state = aligned_zeros(
            ((executor.UNCLAIMED + threads * executor.LINE) // 8,), np.int64
        )
        self._workers: list[threading.Thread] = []
        self.address = self._state.ctypes.data
        self._reset()
        self.close = weakref.finalize(self, _dismiss, self._state, self._workers)
        _pools().add(self)

    def _reset(self) -> None:
        self._state[:] = 0
        self._state[load_executor().THREADS // 8] = self._threads
        self._workers.clear()
        self._starting = threading.Lock()
        self.started = False

    def start(self) -> None:
        """Work goes on without any thread that cannot be had."""
        with self._starting:
            if self.started:
                return
            self.started = True
            for index in range(1, self._threads):
                name = f"layertap-cpu-{index}"
                worker = threading.Thread(None, _serve, name, (self._state, index), daemon=True)
                try:
                    worker.start()
                except RuntimeError as error:
                    _log.warning("CpuAcc has %d of %d threads: %s", index, self._threads, error)
                    return
                self._workers.append(worker)


def _serve(state: NDArray[np.int64], index: int) -> None:
    load_executor().serve(state.ctypes.data, index)


def _dismiss(state: NDArray[np.int64], workers: list[threading.Thread]) -> None:
    load_executor().dismiss(state.ctypes.data)
    for worker in workers:
        if worker is not threading.current_thread():
            worker.join()


@cache
def _pools() -> "weakref.WeakSet[Pool]":
    """Every pool. A forked child has none of their threads, and may inherit one in mid-step."""
    pools: weakref.WeakSet[Pool] = weakref.WeakSet()

    def reset_all() -> None:
        for pool in pools:
            pool._reset()

    os.register_at_fork(after_in_child=reset_all)
    return pools
