"""Writing captures, and reading them in whatever state they are found."""

import gzip
import random
import resource
import struct

import numpy as np
import pytest

from layertap.errors import CaptureError
from layertap.pipe import read_capture
from layertap.pipe.capture import CaptureFile, CaptureFolder, stream_reader
from layertap.pipe.service import Accounting
from layertap.pipe.wire.packets import Kind, packet
from tests.support import batches as make
from tests.support.armnn_streams import recording
from tests.support.pipe import RECORDINGS, Kept, rows, run

SOURCES = ["version-1.ltap", "armnn/simple.runtime.bin", "gatord/forwarded.bin"]


def read(path):
    return Kept(read_capture(path))


def test_a_recording_holds_what_a_sink_gets(start, kept, tmp_path):
    service = start(record=(path := tmp_path / "mon modèle.ltap"), sinks=[kept])
    run(service, make.plan(make.AWKWARD_NAMES), 20)
    service.close()
    got = read(path)
    assert rows(got.all("inferences")) == rows(kept.all("inferences"))
    assert (got.all("plans"), got.all("counters")) == (kept.all("plans"), kept.all("counters"))
    assert [batch.anchor for batch in got.batches] == [batch.anchor for batch in kept.batches]


def test_version_1_opens_for_good():
    got = read(RECORDINGS / "version-1.ltap")
    (plan,), (block,) = got.all("plans"), got.all("inferences")
    assert (plan.network.name, plan.input_shapes) == ("modèle", (("input", (1, 8)),))
    assert [row.layer.name for row in plan.workloads] == ["conv", "relu", "gemm"]
    assert plan.workloads[2].fallbacks[0].reason == "no kernel"
    assert block.layer_ns.tolist() == [[100, 20, 70_000], [-1, -1, -1], [300, 40, 90_000]]
    assert (block.errors, block.trace_id[2, -1], block.wait_ns[0]) == ({1: "ValueError"}, 7, 5)
    assert (got.dropped, got.total("Inferences run")) == ({"ring": 2}, 5)
    assert got.batches[0].anchor == make.ANCHOR


def test_version_2_opens_for_good():
    got = Kept(read_capture(RECORDINGS / "version-2.ltap", symbolic_plans=True))
    (plan,), (block, untimed) = got.all("plans"), got.all("inferences")
    loop, a, _, out = plan.workloads
    assert (plan.symbols, a.parent, str(out.formulas.flops)) == (("n",), loop.guid, "4000*n")
    assert block.layer_ns.tolist() == [[10, 300, 60, 5], [-1] * 4, [20, 400, 0, 70_000]]
    assert (block.layer_calls[0].tolist(), untimed.layer_ns.max()) == ([1, 3, 3, 1], -1)
    assert (block.fact("words").tolist(), untimed.sizes(0)) == ([7, -1, 9], {"n": 5})
    assert (block.errors, block.trace_id[2, -1], block.wait_ns[0]) == ({1: "ValueError"}, 7, 5)
    assert (got.dropped, got.batches[0].process.service) == ({"ring": 2, "write": 11}, "shop")
    assert got.batches[0].anchor == make.ANCHOR


@pytest.mark.parametrize("source", [*SOURCES, "version-2.ltap"])
def test_any_capture_may_be_gzipped(tmp_path, source):
    (path := tmp_path / "no suffix").write_bytes(gzip.compress((RECORDINGS / source).read_bytes()))
    assert rows(read(path).all("inferences")) == rows(read(RECORDINGS / source).all("inferences"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("source", SOURCES)
def test_a_file_cut_anywhere_gives_its_whole_inferences(tmp_path, caplog, source, pack):
    data, path = pack((RECORDINGS / source).read_bytes()), tmp_path / "cut"
    whole, counts = read(RECORDINGS / source).column("layer_ns"), []
    for size in [*range(600, len(data) - 100, 173), *range(len(data) - 100, len(data), 9)]:
        path.write_bytes(data[:size])
        got = read(path).column("layer_ns")
        assert got == whole[: len(got)]
        counts.append(len(got))
    assert counts == sorted(counts)
    assert counts[-1] >= len(whole) - 1
    assert f"{path} was cut short" in caplog.text


def test_a_cut_inside_a_batch_loses_only_the_last_inference(tmp_path):
    file = CaptureFile(path := tmp_path / "run.ltap")
    file.write(make.batch(make.inferences(make.plan(), 5, 200)))
    data = path.read_bytes()
    file.close()
    path.write_bytes(data[:-1])
    assert (read(path).count, read(path).dropped) == (199, {"damaged": 1})


@pytest.mark.parametrize("source", SOURCES)
def test_damage_gives_a_capture_error_or_nothing(tmp_path, source):
    chance, path, errors = random.Random(0), tmp_path / "damaged", []
    for pack in [bytes, gzip.compress] * 60:
        data = bytearray(pack((RECORDINGS / source).read_bytes()))
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        try:
            read(path)
        except CaptureError as error:
            errors.append(str(error))
    assert errors
    assert all(error.startswith(f"{path}: ") for error in errors)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><title>404</title>", "web page"),
        (b"\x08\x08\x12\x07pytorch", "ONNX model"),
        ((RECORDINGS / "gatord/to-client.bin").read_bytes(), "incoming half"),
        (b"LAYERTAP" + struct.pack("<I", 3), "version 3"),
        (None, "No such file"),
    ],
)
def test_what_is_not_a_capture_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "it").write_bytes(content)
    with pytest.raises(CaptureError, match=f"/it: .*{cause}"):
        read(tmp_path / "it")


def test_a_gzip_bomb_is_refused(tmp_path):
    padding = packet(Kind.METADATA, bytes(60_000)) * 1000
    (tmp_path / "bomb").write_bytes(gzip.compress(recording("simple") + padding))
    with pytest.raises(CaptureError, match="expands over"):
        read(tmp_path / "bomb")


def test_processes_that_never_ended_do_not_crowd_out_one_that_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(stream_reader, "MAX_STREAMS", 2)
    file, runs = CaptureFile(path := tmp_path / "run.ltap"), make.inferences(make.plan(), 5)
    for pid in (1, 2, 1, 3, 1, 4, 1):
        file.write(make.batch(runs, process=make.process(pid)))
    file.close()
    assert read(path).count == 7


def test_a_folder_stays_under_its_cap_and_each_file_opens_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("not ours to delete")
    plan, times = make.plan(), np.random.default_rng(0).integers(0, 10**6, (300, 3))
    for life in range(2):
        folder = CaptureFolder(tmp_path, 100_000)
        for turn in range(40 * life, 40 * life + 40):
            folder.write(make.batch(make.inferences(plan, times, first=300 * turn), announce=False))
            assert sum(path.stat().st_size for path in tmp_path.glob("*.ltap")) <= 100_000
        folder.close()
    history, files = read(tmp_path), [read(path) for path in sorted(tmp_path.glob("*.ltap"))]
    assert history.column("sequence") == list(range(24_000 - history.count, 24_000))
    assert len(files) > 3
    assert all(file.all("plans") == [plan] and file.count for file in files)
    assert sum(file.count for file in files) == history.count
    assert [batch.last for batch in history.batches].count(True) == 1
    assert (tmp_path / "notes.txt").exists()


def test_a_full_disk_costs_counted_inferences_and_leaves_the_file_whole(start, tmp_path, caplog):
    service, plan = start(record=(path := tmp_path / "run.ltap")), make.plan()
    run(service, plan, 10)
    service.flush()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, usual[1]))
    try:
        run(service, make.plan(network="unlucky"), 20)
        service.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    run(service, plan, 30)
    service.close()
    assert (read(path).count, read(path).dropped) == (40, {"write": 20})
    assert service.accounting() == {"record": Accounting(60, 40, 20)}
    assert "cannot write" in caplog.text
    assert "cut short" not in caplog.text


def test_a_path_that_cannot_be_written_is_an_error_at_the_start(start, tmp_path):
    with pytest.raises(CaptureError, match=r"absent/run.*No such file"):
        start(record=tmp_path / "absent/run")
