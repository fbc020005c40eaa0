"""A loaded network's own statistics, and captures of a set number of runs."""

import threading
from array import array
from collections.abc import Callable

import numpy as np

from ..errors import ConfigurationError, NetworkError
from ..pipe import Batch, ProfilingService
from ..pipe.arguments import check_count
from ..pipe.fixed_shapes import FixedShapes
from ..pipe.fork import restart_after_fork
from ..pipe.model import Inferences
from ..pipe.model.inferences import select
from ..pipe.statistics import NetworkStatistics, Statistics
from .profiler_switches import CAPTURING, RECORDING

MAX_CAPTURE_RUNS = 1_000_000
_MAX_UNRELATED_RUNS = 100_000
"""After this many inferences that are not its own, a capture stops waiting for a lost one."""


class Capture:
    """Collects the next `runs` inferences of a network, each timed layer by layer."""

    def __init__(
        self,
        runs: int,
        service: ProfilingService,
        fix_shapes: Callable[[list[Inferences]], list[Inferences]],
    ) -> None:
        self.runs, self._service, self._fix_shapes = runs, service, fix_shapes
        self._unclaimed = runs
        self._starts_ns: list[int] = []
        self._candidates: list[Inferences] = []
        self._done = threading.Event()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def inferences(self, timeout_s: float | None = None) -> list[Inferences]:
        """Wait for the runs and return their times. There are fewer after an early unload."""
        return self._fix_shapes(self._wait(timeout_s))

    def _wait(self, timeout_s: float | None) -> list[Inferences]:
        if not self._done.wait(timeout_s):
            raise NetworkError(f"only {len(self._starts_ns)} of {self.runs} runs have finished")
        self._service.flush()
        chosen = (
            select(x, np.flatnonzero(np.isin(x.start_ns, self._starts_ns)))
            for x in self._candidates
        )
        return [runs for runs in chosen if len(runs)]

    def statistics(self, timeout_s: float | None = None) -> NetworkStatistics | None:
        """Wait for the runs and return their statistics."""
        summary = Statistics()
        for runs in self._wait(timeout_s):
            summary.add(runs)
        return next(iter(summary.networks()), None)

    def _finished(self, start_ns: int) -> None:
        self._starts_ns.append(start_ns)
        if len(self._starts_ns) == self.runs:
            self._done.set()

    def _offer(self, runs: Inferences) -> bool:
        """Keep inferences that may belong to this capture. Return False once it needs no more."""
        self._candidates.append(runs)
        if not self.done:
            return True
        seen = np.concatenate([x.start_ns for x in self._candidates])
        overdue = len(seen) > self.runs + _MAX_UNRELATED_RUNS  # one of ours was lost on the way
        return not (overdue or np.isin(self._starts_ns, seen).all())


class Profiler:
    """Keeps one network's statistics, switches its profiling, and starts captures.

    `Runtime.get_profiler` returns it. It stays readable after its network is unloaded.
    """

    def __init__(self, service: ProfilingService, enabled: bool) -> None:
        self._service = service
        self._switches = array("q", [enabled and service.options.enabled, False, False])
        self._statistics = Statistics()
        self._captures: list[Capture] = []
        self._collecting: list[Capture] = []
        self._is_unloaded = False
        self._fixed_shapes = FixedShapes()
        self._lock = threading.Lock()
        restart_after_fork(self._reset_after_fork)

    @property
    def enabled(self) -> bool:
        """Whether inferences are recorded. If not, none is timed or reaches an exporter."""
        return bool(self._switches[RECORDING])

    def enable(self) -> None:
        self._require_service()
        self._switches[RECORDING] = True

    def disable(self) -> None:
        self._switches[RECORDING] = False

    def statistics(self) -> NetworkStatistics | None:
        """The statistics of all finished, recorded inferences; None if there are none."""
        self._service.flush()
        return next(iter(self._statistics.networks()), None)

    def reset(self) -> None:
        """Start the statistics afresh, after a warm-up for example."""
        self._service.flush()
        self._statistics = Statistics()

    def capture(self, runs: int) -> Capture:
        """Record exactly the next `runs` inferences, even if the profiler is off."""
        self._require_service()
        check_count("a capture's runs", runs, MAX_CAPTURE_RUNS)
        capture = Capture(runs, self._service, self._fix_shapes)
        with self._lock:
            if self._is_unloaded:
                raise NetworkError("the network has been unloaded")
            self._collecting.append(capture)
            self._captures.append(capture)
            self._switches[CAPTURING] = True
        return capture

    def _require_service(self) -> None:
        if not self._service.options.enabled:
            raise ConfigurationError("the runtime was made with ProfilingOptions(enabled=False)")

    def _fix_shapes(self, blocks: list[Inferences]) -> list[Inferences]:
        """The same inferences, each with a plan that has plain numbers for shapes and costs."""
        batch = Batch(self._service.process, inferences=tuple(blocks))
        with self._lock:
            return list(self._fixed_shapes.convert(batch).inferences)

    def _claim(self) -> list[Capture]:
        """Count the inference that is about to run into each open capture, and return those."""
        with self._lock:
            claimed = self._captures
            for capture in claimed:
                capture._unclaimed -= 1
            self._captures = [capture for capture in claimed if capture._unclaimed]
            self._switches[CAPTURING] = bool(self._captures)
        return claimed

    def _add(self, runs: Inferences) -> None:
        self._statistics.add(runs)
        for capture in list(self._collecting):
            if not capture._offer(runs):
                self._collecting.remove(capture)

    def _unloaded(self) -> None:
        with self._lock:
            self._is_unloaded = True
        for capture in list(self._collecting):
            capture._done.set()

    def _reset_after_fork(self) -> None:
        """Give a forked child empty statistics and new locks, which it may have inherited held."""
        self._lock, self._statistics = threading.Lock(), Statistics()


class ProfilerFeed:
    """The sink that hands each network's inferences to its profiler."""

    symbolic_plans = True
    exports = False
    """Nothing leaves the process, so this sink needs no prompt delivery or flush at SIGTERM."""

    def __init__(self) -> None:
        self.profilers: dict[int, Profiler] = {}
        """By the network's GUID."""

    def write(self, batch: Batch) -> None:
        for runs in batch.inferences:
            if profiler := self.profilers.get(runs.plan.network.guid):
                profiler._add(runs)
        for plan in batch.retired:
            if profiler := self.profilers.get(plan.network.guid):
                profiler._statistics.retire(plan)
        for network in batch.unloaded:
            self.profilers.pop(network.guid, None)

    def close(self) -> None:
        self.profilers.clear()
