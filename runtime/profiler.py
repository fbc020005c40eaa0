"""A loaded network's own statistics, and captures of a set number of runs."""

import threading
from dataclasses import fields, replace
from typing import Any

import numpy as np

from ..errors import ConfigurationError, NetworkError
from ..pipe import Batch, ProfilingService
from ..pipe.arguments import check_count
from ..pipe.fork import restart_after_fork
from ..pipe.model import Inferences
from ..pipe.statistics import NetworkStatistics, Statistics

MAX_CAPTURE_RUNS = 1_000_000
_MOST_STRANGERS = 100_000


class Capture:
    """The next so many inferences of a network, each timed layer by layer."""

    def __init__(self, runs: int, service: ProfilingService) -> None:
        self.runs, self._service = runs, service
        self._unclaimed = runs
        self._starts_ns: list[int] = []
        self._candidates: list[Inferences] = []
        self._done = threading.Event()

    @property
    def done(self) -> bool:
        return self._done.is_set()

    def inferences(self, timeout_s: float | None = None) -> list[Inferences]:
        """Wait for the runs, then give their times. Fewer come if the network is unloaded first."""
        if not self._done.wait(timeout_s):
            raise NetworkError(f"only {len(self._starts_ns)} of {self.runs} runs have finished")
        self._service.flush()
        chosen = (_rows(x, np.isin(x.start_ns, self._starts_ns)) for x in self._candidates)
        return [runs for runs in chosen if len(runs)]

    def statistics(self, timeout_s: float | None = None) -> NetworkStatistics | None:
        """The same runs, summed up."""
        summary = Statistics()
        for runs in self.inferences(timeout_s):
            summary.add(runs)
        return next(iter(summary.networks()), None)

    def _finished(self, start_ns: int) -> None:
        self._starts_ns.append(start_ns)
        if len(self._starts_ns) == self.runs:
            self._done.set()

    def _offer(self, runs: Inferences) -> bool:
        """Keep what may be ours. False once no more is needed."""
        self._candidates.append(runs)
        if not self.done:
            return True
        seen = np.concatenate([x.start_ns for x in self._candidates])
        overdue = len(seen) > self.runs + _MOST_STRANGERS  # one of ours was lost on the way
        return not (overdue or np.isin(self._starts_ns, seen).all())


class Profiler:
    """What `Runtime.get_profiler` gives. It stays readable after its network is unloaded."""

    def __init__(self, service: ProfilingService, enabled: bool) -> None:
        self._service, self._enabled = service, enabled and service.options.enabled
        self._statistics = Statistics()
        self._captures: list[Capture] = []
        self._collecting: list[Capture] = []
        self._gone = False
        self._lock = threading.Lock()
        restart_after_fork(self._leave_to_parent)

    @property
    def enabled(self) -> bool:
        """While it is off, the network takes no stamps and no exporter hears of its inferences."""
        return self._enabled

    def enable(self) -> None:
        self._require_service()
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def statistics(self) -> NetworkStatistics | None:
        """Of every recorded inference that has finished; None if there is none."""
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
        capture = Capture(runs, self._service)
        with self._lock:
            if self._gone:
                raise NetworkError("the network has been unloaded")
            self._collecting.append(capture)
            self._captures.append(capture)
        return capture

    def _require_service(self) -> None:
        if not self._service.options.enabled:
            raise ConfigurationError("the runtime was made with ProfilingOptions(enabled=False)")

    def _claim(self) -> list[Capture]:
        """The captures that the inference about to run belongs to."""
        with self._lock:
            claimed = self._captures
            for capture in claimed:
                capture._unclaimed -= 1
            self._captures = [capture for capture in claimed if capture._unclaimed]
        return claimed

    def _add(self, runs: Inferences) -> None:
        self._statistics.add(runs)
        for capture in list(self._collecting):
            if not capture._offer(runs):
                self._collecting.remove(capture)

    def _unloaded(self) -> None:
        with self._lock:
            self._gone = True
        for capture in list(self._collecting):
            capture._done.set()

    def _leave_to_parent(self) -> None:
        """A child counts its own inferences, and may have inherited either lock held."""
        self._lock, self._statistics = threading.Lock(), Statistics()


class ProfilerFeed:
    """The sink that hands each network's inferences to its profiler."""

    exports = False
    """So the pump need not hurry, and a worker needs no flush at SIGTERM, for its sake."""

    def __init__(self) -> None:
        self.profilers: dict[int, Profiler] = {}
        """By the network's GUID."""

    def write(self, batch: Batch) -> None:
        for runs in batch.inferences:
            if profiler := self.profilers.get(runs.plan.network.guid):
                profiler._add(runs)
        for network in batch.unloaded:
            self.profilers.pop(network.guid, None)

    def close(self) -> None:
        self.profilers.clear()


def _rows(runs: Inferences, chosen: np.typing.NDArray[np.bool_]) -> Inferences:
    columns = {x.name: getattr(runs, x.name) for x in fields(runs)}
    kept: dict[str, Any] = {
        name: x[chosen] for name, x in columns.items() if isinstance(x, np.ndarray)
    }
    places = np.cumsum(chosen) - 1
    errors = {int(places[row]): error for row, error in runs.errors.items() if chosen[row]}
    return replace(runs, errors=errors, **kept)
