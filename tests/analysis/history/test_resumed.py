import threading
import time

from layertap.analysis.explain import explain
from layertap.analysis.history import resumed
from layertap.pipe.capture.reader import read_merged
from tests.support import batches
from tests.support.incidents import MIDDLING, NAMES, in_turn, noisy, recorded


def parts_of_an_incident():
    plan, times_ns = batches.plan(NAMES), noisy(0, 600)
    times_ns[400:, MIDDLING] *= 2
    return list(in_turn(*((plan, times_ns[n : n + 200]) for n in (0, 200, 400))))


def held_back(monkeypatch):
    """Makes the replay wait for the event that this returns."""
    go = threading.Event()
    monkeypatch.setattr(resumed, "read_merged", lambda *a, **k: go.wait() and read_merged(*a, **k))
    return go


def network_of(history):
    while history.is_replaying:
        time.sleep(0.01)
    (network,) = history.snapshot().networks
    return network


def test_the_past_comes_before_what_arrives_meanwhile(tmp_path, monkeypatch, caplog):
    first, second, live = parts_of_an_incident()
    recorded(tmp_path / "capture-9.ltap", [first])
    (tmp_path / "capture-10.ltap").write_bytes(b"not a capture at all")
    recorded(tmp_path / "capture-11.ltap", [second])
    go, history = held_back(monkeypatch), resumed.ResumedHistory(tmp_path)
    history.write(live)
    go.set()
    (finding,) = explain(network_of(history))
    assert (finding.layer, finding.onset_inference) == (NAMES[MIDDLING], 400)
    assert "capture-10.ltap" in caplog.text


def test_only_the_newest_files_are_replayed(tmp_path, monkeypatch):
    files = [
        recorded(tmp_path / f"capture-{n}.ltap", [x]) for n, x in enumerate(parts_of_an_incident())
    ]
    monkeypatch.setattr(resumed, "MAX_REPLAYED_BYTES", sum(x.stat().st_size for x in files[1:]))
    assert network_of(resumed.ResumedHistory(tmp_path)).samples.column("position")[0] == 200


def test_a_flood_ends_the_replay_and_nothing_live_is_lost(tmp_path, monkeypatch, caplog):
    past, *live = parts_of_an_incident()
    recorded(tmp_path / "capture-1.ltap", [past])
    monkeypatch.setattr(resumed, "MAX_HELD_CELLS", 100)
    go, history = held_back(monkeypatch), resumed.ResumedHistory(tmp_path)
    for batch in live:
        history.write(batch)
    go.set()
    assert network_of(history).statistics.inferences == 400
    assert "has a gap" in caplog.text
