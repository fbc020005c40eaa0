"""Damage to a capture costs only the damaged stretch, and every loss is counted."""

import gzip
import random
import resource
from contextlib import contextmanager

import numpy as np
import pytest

from layertap.errors import CaptureError
from layertap.pipe import read_capture
from layertap.pipe.capture import CaptureFile, CaptureFolder, stream_reader
from layertap.pipe.capture.format import BATCH, OPENING, SIGNATURE, VERSION, pack_frame
from layertap.pipe.collector.fan_out import FanOut
from tests.support import batches as make
from tests.support.pipe import RECORDINGS, Kept, run

PLANS = [make.plan(network=name) for name in "ab"]


def read(path):
    return Kept(read_capture(path))


def record(sink, batches, each):
    """Writes two processes by turns. Returns each inference's times, by its sequence number."""
    times = np.random.default_rng(0).integers(0, 10**9, (batches * each, 3))
    for turn, first in enumerate(range(0, len(times), each)):
        runs = make.inferences(PLANS[turn % 2], times[first : first + each], first=first)
        sink.write(make.batch(runs, announce=turn < 2, process=make.process(turn % 2)))
    sink.close()
    return times


def lost_from(got, times):
    """How many inferences are missing. The others must be right, and the missing counted."""
    assert got.column("layer_ns") == times[got.column("sequence")].tolist()
    assert got.dropped["damaged"] == len(times) - len(set(got.column("sequence")))
    assert {plan.guid for plan in got.all("plans")} == {plan.guid for plan in PLANS}
    return len(times) - got.count


def test_a_flipped_bit_anywhere_is_reported_and_costs_at_most_one_batch(tmp_path, caplog):
    times = record(CaptureFile(path := tmp_path / "run.ltap"), 6, 4)
    data, losses = path.read_bytes(), set()
    for at in [*range(48), *range(48, len(data), 11)]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        caplog.clear()
        losses.add(lost := lost_from(read(path), times))
        assert f"at least {lost} inferences are lost" in caplog.text
    assert losses == {0, 4}


@pytest.mark.parametrize(
    "change",
    [lambda old: bytes(len(old)), lambda old: b"", lambda old: old + old, lambda old: old[::-1]],
    ids=["zeroed", "missing", "doubled", "garbled"],
)
def test_a_bad_stretch_costs_only_its_own_inferences(tmp_path, change):
    times = record(CaptureFile(path := tmp_path / "run.ltap"), 200, 100)
    data = path.read_bytes()
    for start, size in [(0, 4096), (0, 60_000), (123_457, 4096), (len(data) - 9000, 4096)]:
        stop = start + size
        path.write_bytes(data[:start] + change(data[start:stop]) + data[stop:])
        assert lost_from(read(path), times) <= len(times) * size / len(data) * 1.1 + 200


def test_frames_wait_for_a_declaration_in_bounded_memory(tmp_path, monkeypatch):
    times = record(CaptureFile(path := tmp_path / "run.ltap"), 200, 100)
    path.write_bytes(bytes(60_000) + path.read_bytes()[60_000:])
    unbounded = lost_from(read(path), times)
    monkeypatch.setattr(stream_reader, "MAX_WAITING_BYTES", 20_000)
    assert unbounded < lost_from(read(path), times) < len(times)


def test_joined_files_read_as_one(tmp_path, caplog):
    for name in "ab":
        record(CaptureFile(tmp_path / name), 4, 5)
    (tmp_path / "both").write_bytes((tmp_path / "a").read_bytes() + (tmp_path / "b").read_bytes())
    assert (read(tmp_path / "both").count, caplog.text) == (40, "")


def test_damaged_gzip_data_costs_the_rest_of_the_file_and_changes_nothing(tmp_path, caplog):
    times = record(CaptureFile(path := tmp_path / "run.ltap"), 200, 100)
    packed, chance = gzip.compress(path.read_bytes()), random.Random(0)
    for at in (chance.randrange(len(packed) // 2, len(packed)) for _ in range(5)):
        path.write_bytes(packed[:at] + b"\xff" * 64 + packed[at + 64 :])
        caplog.clear()
        got = read(path)
        assert got.count > len(times) / 3
        assert got.column("layer_ns") == times[got.column("sequence")].tolist()
        assert str(path) in caplog.text


def test_a_file_that_cannot_be_read_leaves_the_rest_of_its_folder(tmp_path, caplog):
    old = bytearray((RECORDINGS / "version-1.ltap").read_bytes())
    old[old.index(b"anchor")] ^= 1
    (tmp_path / "a.ltap").write_bytes(old)
    (tmp_path / "b.ltap").write_bytes(b"\xff" * 100)
    with pytest.raises(CaptureError, match=r"a\.ltap: it is damaged"):
        read(tmp_path)
    record(CaptureFile(tmp_path / "c.ltap"), 2, 5)
    assert read(tmp_path).count == 10
    assert "a.ltap: it is damaged" in caplog.text
    assert "b.ltap: it is not a capture" in caplog.text


def test_frames_made_to_overlap_are_refused(tmp_path):
    header = pack_frame(1, BATCH, 0, bytes(8 << 20))[:32]
    (tmp_path / "it").write_bytes(OPENING.pack(SIGNATURE, VERSION) + header * 300_000)
    with pytest.raises(CaptureError, match="overlap"):
        read(tmp_path / "it")


@contextmanager
def disk_full_at(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_disk_that_stays_full_to_the_end_is_told_in_the_file(start, tmp_path):
    service, plan = start(record=(path := tmp_path / "run.ltap")), make.plan()
    run(service, plan, 10)
    service.flush()
    with disk_full_at(path.stat().st_size + 50):
        for _ in range(3):
            run(service, plan, 100)
            service.flush()
        service.close()
    assert (read(path).count, read(path).dropped) == (10, {"write": 300})


@pytest.mark.parametrize("recovers", [False, True])
def test_a_collector_s_folder_counts_each_loss_to_a_full_disk_once(tmp_path, recovers):
    fan_out, plan = FanOut([CaptureFolder(tmp_path, 1 << 20)]), make.plan()

    def send(pid, count, **fields):
        runs = make.inferences(plan, np.arange(3 * count).reshape(-1, 3))
        fan_out.deliver(pid, make.batch(runs, process=make.process(pid), **fields))

    send(1, 10)
    with disk_full_at(next(tmp_path.iterdir()).stat().st_size + 50):
        send(1, 2000, dropped={"ring": 7})
        send(2, 30, last=True)
        send(1, 40)
        if not recovers:
            fan_out.close()
    if recovers:
        send(1, 5)
        fan_out.close()
    assert (read(tmp_path).count, read(tmp_path).dropped) == (10 + 5 * recovers, {"write": 2077})
