"""The conversion of quick calls' stamps, on clocks whose readings are given."""

import numpy as np

from layertap.taps.recording import quick_clock


def test_stamps_follow_the_drift_between_two_turns(monkeypatch):
    readings = iter([(0, 0), (10**9, 7_000_000), (2 * 10**9, 7_000_400)])
    monkeypatch.setattr(quick_clock, "_compare_clocks", readings.__next__)
    clock = quick_clock.QuickClock()
    clock.renew(), clock.renew()
    times_ns = np.array([9, 10, 15, 20, 21]) * 10**8
    assert (clock.offsets_ns(times_ns) - 7_000_000).tolist() == [0, 0, 200, 400, 400]
