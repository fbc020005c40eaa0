"""Chooses the GEMM configuration of each product in a plan, tuning it first if asked to."""

import itertools
import logging
import threading
from collections.abc import Callable

from .....errors import BackendError
from ....graph.sizes import NumberNeeded, example, is_symbolic, require
from ....stopwatch import count_lookup, timed
from ..devices import in_forked_child
from ..options import Options, TuningLevel
from ..product import Product
from ..tiles import Config, Problem
from .candidates import by_rule, candidates
from .evaluator import CandidateEvaluator, OpenDevice
from .file_format import error_text
from .heuristics import Heuristics
from .tuning_file import TuningFile, TuningIdentity, TuningResult, TuningResults

log = logging.getLogger(__name__)

_FINALISTS = {TuningLevel.RAPID: (2, 3), TuningLevel.NORMAL: (4, 5), TuningLevel.EXHAUSTIVE: (8, 9)}
"""How many of the fastest are timed again, and how often."""

Progress = Callable[[Problem, int, int], None]
"""A callback that receives a product, the number of candidates tried, and their total."""


class Tuner:
    """Chooses configurations: a tuning result first, then the heuristics, then the rule."""

    def __init__(self, opened: OpenDevice, options: Options) -> None:
        self._opened = opened
        self._device, self._level = opened.device, options.tuning_level
        identity = TuningIdentity.of(self._device)
        path = identity.default_path if options.tuning_file is True else options.tuning_file
        self.file = TuningFile(path, identity) if path else None
        self.results: TuningResults = self.file.load() if self.file else {}
        self._heuristics = (
            Heuristics.shipped(self._device)
            if options.heuristics_file is True
            else options.heuristics_file and Heuristics.load(options.heuristics_file)
        )
        self.progress: Progress | None = None
        self.save_failure: str | None = None
        self._unsaved: TuningResults = {}
        self._lock = threading.Lock()

    def create_evaluator(self, product: Product) -> CandidateEvaluator:
        return CandidateEvaluator(self._opened, product)

    def choose(self, product: Product) -> Config:
        """Return a product's configuration, tuning it first if the tuning level requires.

        Only one thread tunes at a time, so that timings do not disturb each other.
        """
        problem = product.problem
        if is_symbolic(problem):
            problem = self._stand_in(problem)
        if self.file:
            known = self.results.get(problem)
            count_lookup(
                "tuning_file", problem, hit=bool(known and known.level.covers(self._level))
            )
        if self._level is not TuningLevel.NONE:
            with timed("tuning"), self._lock:
                known = self.results.get(problem)
                if known is None or not known.level.covers(self._level):
                    self.results[problem] = self._unsaved[problem] = self._tune(product, problem)
        result = self.results.get(problem)
        if result and result.best.suits(problem, self._device):
            return result.best.with_capped_splits(problem)
        return self.guess(problem)

    def _stand_in(self, problem: Problem) -> Problem:
        """Return the example of a symbolic product, with guards for as far as its choice holds.

        That is within a factor of 2 of each size, but for the sizes that have been tuned.
        """
        if self._level is not TuningLevel.NONE:
            raise NumberNeeded("each size is tuned")
        now = Problem(*map(example, problem))
        free = [is_symbolic([size]) for size in problem]
        for size, number in itertools.compress(zip(problem, now, strict=True), free):
            require(number <= 2 * size <= 4 * number)
        for tuned in self.results:
            if all(is_free or a == b for is_free, a, b in zip(free, tuned, now, strict=True)):
                require((problem == tuned) == (now == tuned))
        return now

    def guess(self, problem: Problem) -> Config:
        """Return the configuration for an untuned product, from the heuristics or the rule."""
        learned = self._heuristics.choose(problem) if self._heuristics else None
        if learned and learned.suits(problem, self._device):
            return learned
        return by_rule(problem, self._device)

    def save(self) -> None:
        """Write new results, if any. A file that cannot be written fails no load or inference."""
        if not self._unsaved or in_forked_child():
            return
        with self._lock:
            new, self._unsaved = self._unsaved, {}
        try:
            if self.file and new:
                self.file.save(new)
        except OSError as error:
            path = self.file and self.file.path
            self.save_failure = f"tuning results were not saved to {path}: {error_text(error)}"
            log.warning("%s", self.save_failure)

    def _tune(self, product: Product, problem: Problem) -> TuningResult:
        """Check every candidate and time it once, then time the fastest few more carefully."""
        evaluator, times_ns = self.create_evaluator(product), {}
        defaults = self.guess(problem), by_rule(problem, self._device)
        configs = dict.fromkeys([*defaults, *candidates(problem, self._device, self._level)])
        for tried, config in enumerate(configs, 1):
            if evaluator.is_correct(config):
                times_ns[config] = evaluator.time_ns(config, 1)
            if self.progress:
                self.progress(problem, tried, len(configs))
        if not times_ns:
            raise BackendError(
                f"no kernel gave the right product on {self._device.name}: {problem}"
            )
        # One timing only ranks. The winner must have been timed well, or luck would choose it.
        count, repeats = _FINALISTS[self._level]
        finalists: set[Config] = set()
        while waiting := set(sorted(times_ns, key=times_ns.__getitem__)[:count]) - finalists:
            times_ns |= {config: evaluator.time_ns(config, repeats) for config in waiting}
            finalists |= waiting
        return TuningResult(self._level, times_ns)
