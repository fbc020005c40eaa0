"""Holds numpy's BLAS to the backend's `threads` while a stage of CpuRef runs."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ...fork_barrier import delaying_forks
from ..interface import Runner, Segment, Stamps
from ..layerwise import LayerwiseRunner, LayerwiseStage, Workload


class _BlasLimits:
    """The limits in force. BLAS has one setting for the whole process, so the lowest applies."""

    def __init__(self) -> None:
        self._blas: Any = None
        self._limits: list[int] = []
        self._unlimited: list[int] = []
        self._lock = threading.Lock()

    def find_libraries(self) -> None:
        """Find the BLAS libraries that are loaded, once."""
        with delaying_forks(), self._lock:
            if self._blas is None:
                from threadpoolctl import ThreadpoolController

                self._blas = ThreadpoolController().select(user_api="blas")
                os.register_at_fork(after_in_child=self._forget_other_threads)

    @contextmanager
    def at_most(self, threads: int) -> Iterator[None]:
        """Lower BLAS's threads for a while. The application's setting is never exceeded."""
        with self._lock:
            if not self._limits:
                self._unlimited = [library.num_threads for library in self._blas.lib_controllers]
            self._limits.append(threads)
        try:
            with self._lock:
                self._apply(threads)
            yield
        finally:
            with self._lock:
                self._limits.remove(threads)
                self._apply(threads)

    def _apply(self, changed: int) -> None:
        """Set the libraries' threads, after a limit of `changed` has come or gone."""
        for library, unlimited in zip(self._blas.lib_controllers, self._unlimited, strict=True):
            if changed < unlimited:
                library.set_num_threads(min([unlimited, *self._limits]))
                # threadpoolctl now ignores other threads, until this one leaves a block of limits.
                with self._blas.limit():
                    pass

    def _forget_other_threads(self) -> None:
        self._lock = threading.Lock()
        while self._limits:
            self._apply(self._limits.pop())


_LIMITS = _BlasLimits()


class BlasLimitedStage(LayerwiseStage):
    """A stage whose layers use at most `threads` of BLAS's."""

    def __init__(self, segment: Segment, workloads: Sequence[Workload], threads: int) -> None:
        super().__init__(segment, workloads)
        self.threads = threads
        _LIMITS.find_libraries()

    def create_runner(self, stamps: Stamps) -> Runner:
        return _Runner(self, stamps)


class _Runner(LayerwiseRunner):
    _stage: BlasLimitedStage

    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        with _LIMITS.at_most(self._stage.threads):
            return super().run(inputs, into, timed)
