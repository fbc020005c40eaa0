"""The worker threads of one backend, which live in the executor's native loop."""

import logging
import os
import threading
import weakref
from functools import cache
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from ...stopwatch import timed
from .weights import aligned_zeros

_log = logging.getLogger(__name__)


@cache
@timed("compiling")
def load_executor() -> ModuleType:
    """Import the executor, which brings in numba and may have to be compiled."""
    from .jit.compiler import compiler_lock

    with compiler_lock():
        from . import executor
    return executor


class ThreadPool:
    """The worker threads and the state that they share with the executor.

    The threads start when first needed, and again in a forked child.
    """

    def __init__(self, threads: int) -> None:
        executor = load_executor()
        self._threads = threads
        self._state = aligned_zeros(
            ((executor.UNCLAIMED + threads * executor.LINE) // 8,), np.int64
        )
        self._workers: list[threading.Thread] = []
        self.address = self._state.ctypes.data
        self._reset()
        self.close = weakref.finalize(self, _stop_workers, self._state, self._workers)
        _pools().add(self)

    def _reset(self) -> None:
        self._state[:] = 0
        self._state[load_executor().THREADS // 8] = self._threads
        self._workers.clear()
        self._starting = threading.Lock()
        self.started = False

    def start(self) -> None:
        """Start the workers, once. If a thread cannot be started, warn and go on with fewer."""
        with self._starting:
            if self.started:
                return
            self.started = True
            for index in range(1, self._threads):
                name = f"layertap-cpu-{index}"
                worker = threading.Thread(
                    None, _run_worker, name, (self._state, index), daemon=True
                )
                try:
                    worker.start()
                except RuntimeError as error:
                    _log.warning("CpuAcc has %d of %d threads: %s", index, self._threads, error)
                    return
                self._workers.append(worker)


def _run_worker(state: NDArray[np.int64], index: int) -> None:
    load_executor().worker_loop.ctypes(state.ctypes.data, index)


def _stop_workers(state: NDArray[np.int64], workers: list[threading.Thread]) -> None:
    load_executor().stop_workers.ctypes(state.ctypes.data)
    for worker in workers:
        if worker is not threading.current_thread():
            worker.join()


@cache
def _pools() -> "weakref.WeakSet[ThreadPool]":
    """The set of all pools, which are reset after a fork.

    A forked child has none of their threads, and may inherit a pool in mid-step.
    """
    pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()

    def reset_all() -> None:
        for pool in pools:
            pool._reset()

    os.register_at_fork(after_in_child=reset_all)
    return pools
