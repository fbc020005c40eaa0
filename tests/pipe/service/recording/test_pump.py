"""When the pump drains the ring, and what happens when a drain fails."""

import pytest

from layertap.pipe.service.recording import pump
from layertap.pipe.service.recording.catalogue import Catalogue
from tests.support import batches as make
from tests.support.outside import eventually
from tests.support.pipe import Kept, run


class ReadAfterAFlush(Kept):
    exports = False


@pytest.fixture
def long_idle_interval(monkeypatch):
    monkeypatch.setattr(pump, "INTERVAL_S", 0.001)
    monkeypatch.setattr(pump, "IDLE_INTERVAL_S", 3600)


def test_the_pump_drains_often_only_once_a_sink_exports(long_idle_interval, start, kept):
    lazy = ReadAfterAFlush()
    service = start(sinks=[lazy])
    plan = make.plan()
    run(service, plan, 3)
    with pytest.raises(AssertionError):
        eventually(lambda: lazy.column("sequence"), 0.1)
    service.add_sink(kept)
    run(service, plan, 2)
    eventually(lambda: kept.column("sequence") == [3, 4])
    eventually(lambda: len(lazy.column("sequence")) == 5)


def test_a_filling_ring_wakes_an_idle_pump(long_idle_interval, start):
    lazy = ReadAfterAFlush()
    run(start(sinks=[lazy], ring_bytes=1 << 16), make.plan(), 200)
    eventually(lambda: lazy.column("sequence"))


def test_a_failed_drain_does_not_swallow_a_flush(start, kept, monkeypatch, caplog):
    service = start(sinks=[kept])
    with monkeypatch.context() as broken:
        broken.setattr(Catalogue, "update", lambda self: 1 / 0)
        assert service.flush(30)
    assert "failed a turn" in caplog.text
