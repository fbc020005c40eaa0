"""Runs two model files in turns, for `diff`, until it is clear which is slower and by how much."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ...analysis.history.samples import Samples
from ...analysis.history.sink import History
from ...analysis.statistics.paired import MIN_PAIRS, Slowdown
from ...pipe import ProfilingOptions
from ...runtime import InferenceSession
from .model_inputs import feeds_for

PRECISION = 0.01
"""With no limit to judge by, the turns end when the interval reaches this far from the median."""
_BURST_S = 0.002
_WARM_UP_RUNS = 3
_SCHEDSTAT = Path("/proc/thread-self/schedstat")


@dataclass(frozen=True)
class ModelPair:
    """Two model files, and the options of `run` that both are run with."""

    files: tuple[Path, Path]
    backends: Sequence[str]
    threads: int | None
    inputs: Sequence[str]
    shapes: Sequence[str]

    def compare(
        self, limit: float | None, seconds: float
    ) -> tuple[list[dict[str, Samples]], Slowdown]:
        """Return each side's samples, and the slowdown once it is clearly above or below `limit`.

        Where a model's memory happens to lie can change its time by several percent. So unless the
        first result is far below the limit, both are loaded anew until two results agree.
        """
        histories = History(), History()
        found = [self._load_and_run(histories, (0, 1), limit, seconds)]
        if limit is not None and found[0].median > limit / 2:
            found.append(self._load_and_run(histories, (1, 0), limit, seconds))
            if (found[0].low > limit) != (found[1].low > limit):
                found.append(self._load_and_run(histories, (0, 1), limit, seconds))
        slowdown = sorted(found, key=lambda result: result.low)[(len(found) - 1) // 2]
        sides = [{n.name: n.samples for n in side.snapshot().networks} for side in histories]
        return sides, slowdown

    def _load_and_run(
        self,
        histories: Sequence[History],
        order: Sequence[int],
        limit: float | None,
        seconds: float,
    ) -> Slowdown:
        with ExitStack() as stack:
            runs = {side: self._load(self.files[side], histories[side], stack) for side in order}
            ratios: list[float] = []
            wanted, deadline, shuffler = MIN_PAIRS, time.monotonic() + seconds, random.Random(0)
            while True:
                taken = {side: _turn(runs[side]) for side in shuffler.sample(order, 2)}
                ratios.append(taken[1] / taken[0])
                late = len(ratios) >= MIN_PAIRS and time.monotonic() > deadline
                if late or len(ratios) >= wanted:
                    slowdown, wanted = Slowdown.of(ratios), wanted * 3 // 2
                    if late or _is_decided(slowdown, limit):
                        return slowdown

    def _load(self, file: Path, history: History, stack: ExitStack) -> Callable[[], object]:
        profiling = ProfilingOptions(address=(), sinks=[history])
        session = stack.enter_context(
            InferenceSession(
                file, backends=self.backends, threads=self.threads, profiling=profiling
            )
        )
        run = partial(session.run, None, feeds_for(session.get_inputs(), self.inputs, self.shapes))
        for _ in range(_WARM_UP_RUNS):
            run()
        return run


def _turn(run: Callable[[], object]) -> float:
    """Return a run's seconds in the faster of two bursts: the first finds the caches cold."""
    return min(_burst(run), _burst(run))


def _burst(run: Callable[[], object]) -> float:
    """Return the mean seconds of a few runs, less any wait for a processor."""
    start_s, queued_s, count = time.perf_counter(), _queued_s(), 0
    while not count or time.perf_counter() - start_s < _BURST_S:
        run()
        count += 1
    queued_s = _queued_s() - queued_s
    return (time.perf_counter() - start_s - queued_s) / count


def _queued_s() -> float:
    """Return how long this thread has been in the run queue; 0 if the kernel does not say."""
    with suppress(OSError), _SCHEDSTAT.open("rb", 0) as file:
        return int(file.read(128).split()[1]) / 1e9
    return 0


def _is_decided(slowdown: Slowdown, limit: float | None) -> bool:
    if limit is None:
        return slowdown.high - slowdown.low < 2 * PRECISION * (1 + slowdown.median)
    return not slowdown.low <= limit <= slowdown.high
