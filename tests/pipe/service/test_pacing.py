"""The pump's pauses, on a clock that only work and sleep advance."""

import pytest

from layertap.pipe import pacing

ITEM_S = 0.000_1


class Clock:
    def __init__(self):
        self.now_s, self.pauses = 0.0, []

    def monotonic(self):
        return self.now_s

    def sleep(self, seconds):
        self.pauses.append(seconds)
        self.now_s += seconds

    def work(self, count):
        for _ in pacing.paced(range(count)):
            self.now_s += ITEM_S


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(pacing, "time", clock := Clock())
    return clock


def test_long_work_pauses_after_each_slice_and_is_delayed_by_little_more_than_a_second(clock):
    with pacing.pacing(is_urgent=lambda: False):
        clock.work(3000)
    assert len(clock.pauses) == 1000
    assert (clock.pauses[0], clock.pauses[-1]) == (pacing.PAUSE_S, pacing.SHORT_PAUSE_S)
    assert sum(clock.pauses) < 1.1


def test_work_does_not_pause_once_it_is_urgent_nor_outside_the_pump(clock):
    with pacing.pacing(is_urgent=lambda: len(clock.pauses) == 2):
        clock.work(100)
    clock.work(100)
    assert len(clock.pauses) == 2
