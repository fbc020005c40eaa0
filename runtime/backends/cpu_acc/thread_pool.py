"""The worker threads of one backend, which live in the native loop of `workers`."""

import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

from . import workers
from .jit import Kernel, host_instruction_set
from .jit.compiler import address_of
from .weights import aligned_zeros

_log = logging.getLogger(__name__)


class ThreadPool:
    """The worker threads and the state that they share with the executor.

    The threads start when first needed, and again in a forked child.
    """

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._state = aligned_zeros(((workers.UNCLAIMED + threads * workers.LINE) // 8,), np.int64)
        self._workers: list[threading.Thread] = []
        self.address = self._state.ctypes.data
        self._reset()
        self._loop, stop = map(_native, (workers.worker_loop, workers.stop_workers))
        self.close = weakref.finalize(self, _stop_workers, stop, self._state, self._workers)
        _pools().add(self)

    def _reset(self) -> None:
        self._state[:] = 0
        self._state[workers.THREADS // 8] = self._threads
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
                    None, _run_worker, name, (self._loop, self._state, index), daemon=True
                )
                try:
                    worker.start()
                except RuntimeError as error:
                    _log.warning("CpuAcc has %d of %d threads: %s", index, self._threads, error)
                    return
                self._workers.append(worker)


def _native(routine: Kernel) -> Callable[..., int]:
    """A routine as a function that releases the GIL."""
    prototype = ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + len(routine.parameters)))
    return prototype(address_of(routine, host_instruction_set(), {}))


def _run_worker(loop: Callable[..., int], state: NDArray[np.int64], index: int) -> None:
    """Run the native loop. The thread holds `state`, and must not hold the pool."""
    loop(state.ctypes.data, index)


def _stop_workers(
    stop: Callable[..., int], state: NDArray[np.int64], threads: list[threading.Thread]
) -> None:
    stop(state.ctypes.data)
    for worker in threads:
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
