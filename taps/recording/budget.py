"""Decides which calls have their layers timed, so that it costs a set share of their time."""

import math
import random
import statistics
from collections import deque
from collections.abc import Iterable

FIRST_GAP, GAP_GROWTH = 2.0, 1.3
"""A burst of samples begins at this gap, which grows with each until it is the budget's."""
BURST_SAMPLES, RESERVE_SAMPLES = 12, 48
"""A burst after a shift in latency has so many samples at most, and is paid from a reserve."""
KEPT_SAMPLES, CLEAR_RATIO = 40, 1.5
"""The part of the reserve that is kept for slowdowns, and the slowdown that may use all of it.

A smaller slowdown may use less, so that noise cannot use it up."""
SAVED_SHARE = 0.2
"""So much of the budget refills the reserve."""
WHOLE_CALL_NS, LEAST_SAMPLING = 60_000, 0.4
"""The cost of timing a whole call with cold caches, and the least share left for samples.

That cost is taken from the budget, down to that share."""

SHIFT_WINDOW = 12
SHIFT_RATIO = 1.1
"""Latency has shifted if three quarters of a window of calls are this much slower, or faster."""

_SHORT_CALL_NS = 1_000_000
"""Shorter calls than this are not all watched: about one is, every 16 ms."""
MAX_STRIDE = 255
_REVIEW_EVERY_NS, _MAX_REVIEWED = 50_000_000, 8
"""Watched calls are reviewed several at a time, as most of the cost is in fetching the code."""
_SIZE_STEP = 0.06
"""Inputs are in one class if the logarithms of their sizes round to one multiple of this."""
_BORROWED_CALLS = 4
"""A baseline that was derived from another counts as so many calls, so that it soon adapts."""
_RETRY_GAP = 16
_MAX_GAP = 1 << 28


class Budget:
    """The sampling schedule of one group of like calls.

    The calling thread counts `countdown` down, and samples once it is 0 or less. The gap between
    samples follows from the usual call's time and the usual sample's cost. Races between threads
    only move a sample.
    """

    __slots__ = (
        "_burst_gap",
        "_burst_left",
        "_cost_ns",
        "_costs_ns",
        "_durations_ns",
        "_gap",
        "_random",
        "_reserve",
        "_review_at",
        "_share",
        "_shifts",
        "_watched",
        "countdown",
        "stride",
    )  # fmt: skip

    def __init__(self, share: float) -> None:
        self.countdown = 0
        self._watched: list[tuple[int, int, int]] = []
        """The `size_class`, duration and processor time of calls that were not sampled."""
        self._review_at = 1
        self.stride = 0
        """How many calls in a row may go unwatched."""
        self._share = share
        self._gap = 1.0 if share >= 1 else float(_MAX_GAP)
        self._reserve = float(RESERVE_SAMPLES)
        self._burst_gap = FIRST_GAP
        self._burst_left = _MAX_GAP
        """The first burst is not paid for, and ends only when it reaches the budget's gap."""
        self._costs_ns: deque[int] = deque(maxlen=7)
        self._cost_ns = 0
        self._durations_ns: deque[int] = deque(maxlen=SHIFT_WINDOW)
        self._shifts = ShiftDetector()
        self._random = random.Random()  # not the module's: the program's sequence must not change

    def spend(self) -> None:
        """Schedule the next sample, as one begins."""
        if self._burst_left > 0 and self._burst_gap < self._gap:
            gap, self._burst_gap = self._burst_gap, self._burst_gap * GAP_GROWTH
            self._burst_left -= 1
        else:
            gap, self._burst_left = self._gap, 0
            self._reserve = min(self._reserve + SAVED_SHARE, RESERVE_SAMPLES)
        # At random, so as not to fall into step with a periodic load.
        least = 1 if self._share >= 1 else 2
        self.countdown = max(round(gap * self._random.uniform(0.51, 1.49)), least)

    def skip(self) -> None:
        """Do without a sample that could not be taken."""
        self.countdown = max(self.countdown, _RETRY_GAP * (self.stride + 1))

    def take_quick_calls(self, limit: int) -> int:
        """Count some calls in advance, up to `limit`, which then need not be watched."""
        count = max(min(self.stride, limit, self.countdown), 0)
        self.countdown -= count
        return count

    def watch(self, size: int, duration_ns: int, cpu_ns: int) -> None:
        """Take note of a call that was not sampled, and did not fail."""
        self._watched.append((size, duration_ns, cpu_ns))
        if len(self._watched) >= self._review_at:
            self._review()

    def charge(self, cost_ns: int) -> None:
        """Take note of what a sample cost, on all threads."""
        self._costs_ns.append(cost_ns)
        self._cost_ns = statistics.median_low(self._costs_ns)

    def _review(self) -> None:
        """Look for a shift among the latest watched calls, and set the gap by their time."""
        watched, self._watched = self._watched, []
        for size, duration_ns, cpu_ns in watched:
            if ratio := self._shifts.ratio_after(size, duration_ns):
                self._begin_burst(ratio)
            # Time without a processor earns no samples, unless another does the call's work.
            self._durations_ns.append(cpu_ns if 16 * cpu_ns > duration_ns else duration_ns)
        if durations_ns := sorted(self._durations_ns):
            self._set_gap(max(durations_ns[(len(durations_ns) - 1) // 2], 1))
        if self._shifts.may_be_much_slower():  # the next calls settle it, so none goes unwatched
            self.stride, self._review_at = 0, 1

    def _begin_burst(self, ratio: float) -> None:
        kept = KEPT_SAMPLES * (1 - min(math.log(max(ratio, 1), CLEAR_RATIO), 1))
        if (count := min(int(self._reserve - kept), BURST_SAMPLES)) >= BURST_SAMPLES // 2:
            self._reserve -= count
            self._burst_gap, self._burst_left, self.countdown = FIRST_GAP, count - 1, 0

    def _set_gap(self, call_ns: int) -> None:
        self.stride = min(_SHORT_CALL_NS // call_ns * 16, MAX_STRIDE)
        self._review_at = min(_REVIEW_EVERY_NS // (call_ns * (self.stride + 1)) + 1, _MAX_REVIEWED)
        if self._cost_ns and 0 < self._share < 1:
            earned_ns = self._share * call_ns
            earned_ns = max(earned_ns - WHOLE_CALL_NS, LEAST_SAMPLING * earned_ns)
            gap = self._cost_ns / (earned_ns * (1 - SAVED_SHARE))
            self._gap = min(max(gap, FIRST_GAP), _MAX_GAP - 1)
            if self.countdown > 2 * self._gap:
                self.countdown = round(self._gap)


class ShiftDetector:
    """Tells when calls have become slower or faster than earlier ones of about their size."""

    def __init__(self) -> None:
        self._baselines: dict[int, tuple[float, int]] = {}
        self._ratios: deque[float] = deque(maxlen=SHIFT_WINDOW)

    def ratio_after(self, size: int, duration_ns: int) -> float | None:
        """Take a call. If latency has shifted, return the new over the old, and expect the new."""
        usual_ns, seen = self._baselines.get(size) or self._inherited(size) or (duration_ns, 0)
        if seen < 2:  # the first call of a shape is often slow
            self._baselines[size] = min(usual_ns, duration_ns), seen + 1
            return None
        self._ratios.append(ratio := duration_ns / max(usual_ns, 1))
        step = 1 + max(0.1 / seen, 0.002)  # steps of one size settle on the median
        self._baselines[size] = usual_ns * step if ratio > 1 else usual_ns / step, seen + 1
        if (
            1 / SHIFT_RATIO < ratio < SHIFT_RATIO
            or len(ratios := sorted(self._ratios)) < SHIFT_WINDOW
        ):
            return None
        low, high = ratios[SHIFT_WINDOW // 4], ratios[-1 - SHIFT_WINDOW // 4]
        if low < SHIFT_RATIO and high > 1 / SHIFT_RATIO:
            return None
        # Learning every size again would leave the detector blind for dozens of calls.
        shift = ratios[SHIFT_WINDOW // 2]
        self._baselines = {
            size: (usual_ns * shift, min(seen, _BORROWED_CALLS))
            for size, (usual_ns, seen) in list(self._baselines.items())
        }
        self._ratios.clear()
        return shift

    def may_be_much_slower(self) -> bool:
        """Whether the last two calls were clearly slower, though no shift is certain yet."""
        return len(ratios := self._ratios.copy()) > 1 and min(ratios[-1], ratios[-2]) > CLEAR_RATIO

    def _inherited(self, size: int) -> tuple[float, int] | None:
        """Start a new class from a near one, as a growing cache never has the same size twice."""
        for steps in 1, -1, 2, -2:
            usual_ns, seen = self._baselines.get(size - steps, (0, 0))
            if seen >= 2:
                return usual_ns * math.exp(steps * _SIZE_STEP / 2), min(seen, _BORROWED_CALLS)
        return None


def size_class(shapes: Iterable[Iterable[int]]) -> int:
    """Return a number that is the same for inputs of about the same size."""
    elements = sum(math.prod(max(size, 1) for size in shape) for shape in shapes)
    return round(math.log(max(elements, 1)) / _SIZE_STEP)
