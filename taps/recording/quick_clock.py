"""Converts the stamps of quick calls to the clock of all other stamps.

Quick calls read `time.monotonic_ns`, as two readings of `now_ns` cost 1 µs more with cold caches.
The two clocks differ only by the rate that NTP sets.
"""

from time import monotonic_ns

import numpy as np

from ...pipe.model import Column, now_ns


class QuickClock:
    """How far apart the two clocks were at the pump's last two turns."""

    def __init__(self) -> None:
        self._earlier = self._latest = _compare_clocks()

    def renew(self) -> None:
        self._earlier, self._latest = self._latest, _compare_clocks()

    def offsets_ns(self, times_ns: Column) -> Column:
        """Return how far `now_ns` was ahead at these times of `monotonic_ns`."""
        (first_ns, offset_ns), (last_ns, last_offset_ns) = self._earlier, self._latest
        drifts_ns = np.interp(times_ns, (first_ns, last_ns), (0, last_offset_ns - offset_ns))
        return drifts_ns.astype(np.int64) + offset_ns


def _compare_clocks() -> tuple[int, int]:
    """A time of `monotonic_ns`, and how far `now_ns` was ahead, by the tightest of three tries."""
    tries = [(now_ns(), monotonic_ns(), now_ns()) for _ in range(3)]
    before_ns, time_ns, after_ns = min(tries, key=lambda times: times[2] - times[0])
    return time_ns, (before_ns + after_ns) // 2 - time_ns
