"""Decides which calls have their layers timed, so that it costs a set share of their time."""

import random
import statistics
from collections import deque
from collections.abc import Hashable, Iterable

DENSE_GAP = 4
"""While sampling is dense, one call in so many is sampled."""
FIRST_SAMPLES = 8
SHIFT_SAMPLES = 16
"""The dense samples at the start, and after a shift in latency."""
RESERVE_SAMPLES = 2 * SHIFT_SAMPLES
SAVED_SHARE = 0.2
"""So much of the budget refills the reserve from which the samples after a shift are paid."""

SHIFT_WINDOW = 12
SHIFT_RATIO = 1.1
"""Latency has shifted if three quarters of a window of calls are this much slower, or faster."""

_CPU_TIME_EVERY_NS = 1_000_000
"""Thread time costs two system calls, so of shorter calls only some have it."""
_MAX_BASELINES = 4096
_RETRY_GAP = 16
_MAX_GAP = 1 << 28


class Budget:
    """The sampling schedule of one group of like calls.

    The calling thread counts `countdown` down, and samples once it is 0 or less. The pump works
    out the gap between samples from what they cost. Races between them only move a sample.
    """

    __slots__ = (
        "_call_ns", "_costs_ns", "_dense", "_gap", "_random", "_reserve", "_share", "_shifts",
        "countdown", "cpu_mask",
    )  # fmt: skip

    def __init__(self, share: float) -> None:
        self.countdown = 0
        self.cpu_mask = 0
        """A call's processor time is read if its countdown has none of these bits."""
        self._share = share
        self._gap = 1.0 if share >= 1 else float(_MAX_GAP)
        self._dense, self._reserve = FIRST_SAMPLES - 1, float(RESERVE_SAMPLES)
        self._costs_ns: deque[int] = deque(maxlen=7)
        self._call_ns = 0.0
        self._shifts = ShiftDetector()
        self._random = random.Random()  # not the module's: the program's sequence must not change

    def spend(self) -> None:
        """Schedule the next sample, as one begins."""
        if self._dense > 0 and self._gap > DENSE_GAP:
            self._dense -= 1
            self.countdown = DENSE_GAP
        else:  # at random, so as not to fall into step with a periodic load
            self.countdown = round(self._gap * self._random.uniform(0.51, 1.49))

    def skip(self) -> None:
        """Do without a sample that could not be taken."""
        self.countdown = max(self.countdown, _RETRY_GAP)

    def charge(self, cost_ns: int) -> None:
        """Take note of what a sample cost, on all threads."""
        self._costs_ns.append(cost_ns)

    def update(self, calls: int, mean_ns: float, latest: Iterable[tuple[Hashable, int]]) -> None:
        """Take the unsampled calls of one turn of the pump: some `latest`, each with its shapes."""
        weight = calls / (calls + 32) if self._call_ns else 1
        self._call_ns += weight * (mean_ns - self._call_ns)
        self.cpu_mask = (1 << int(_CPU_TIME_EVERY_NS / max(self._call_ns, 1)).bit_length()) - 1
        if not self._costs_ns or not 0 < self._share < 1:
            return
        gap = statistics.median_low(self._costs_ns) / (self._share * max(self._call_ns, 1))
        self._reserve = min(self._reserve + SAVED_SHARE * calls / max(gap, 1), RESERVE_SAMPLES)
        self._gap = min(max(gap / (1 - SAVED_SHARE), 2), _MAX_GAP)
        self.countdown = min(self.countdown, round(1.5 * self._gap))
        if self._shifts.has_shifted(latest) and not self._dense and self._reserve >= DENSE_GAP:
            self._dense = min(SHIFT_SAMPLES, int(self._reserve))
            self._reserve -= self._dense
            self.countdown = 0


class ShiftDetector:
    """Tells when calls have become slower or faster than earlier ones of the same shapes."""

    def __init__(self) -> None:
        self._baselines: dict[Hashable, tuple[float, int]] = {}
        self._ratios: deque[float] = deque(maxlen=SHIFT_WINDOW)

    def has_shifted(self, calls: Iterable[tuple[Hashable, int]]) -> bool:
        """Take more calls. After a shift, the new latency is the baseline."""
        if len(self._baselines) > _MAX_BASELINES:
            self._baselines.clear()
        for shapes, duration_ns in calls:
            usual_ns, seen = self._baselines.get(shapes, (duration_ns, 0))
            if seen < 2:  # the first call of a shape is often slow
                usual_ns = min(usual_ns, duration_ns)
            else:
                self._ratios.append(duration_ns / max(usual_ns, 1))
                step = 1 + max(0.1 / seen, 0.002)  # steps of one size settle on the median
                usual_ns = usual_ns * step if duration_ns > usual_ns else usual_ns / step
            self._baselines[shapes] = usual_ns, seen + 1
        if len(self._ratios) < SHIFT_WINDOW:
            return False
        ratios, quarter = sorted(self._ratios), SHIFT_WINDOW // 4
        if ratios[quarter] < SHIFT_RATIO and ratios[-1 - quarter] > 1 / SHIFT_RATIO:
            return False
        self._baselines.clear()
        self._ratios.clear()
        return True
