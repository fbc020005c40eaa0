"""`layertap run` and `layertap devices`, as processes."""

import json
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from layertap.pipe import ProfilingOptions, ProfilingService, read_capture
from tests.support.decoders import decoder
from tests.support.networks import floats, parsed
from tests.support.outside import eventually, layertap

TEXT = (
    "g (float[n,t] x, float[n,t] mask) => (float[n,t] file) { a = Mul (x, mask)  file = Tanh (a) }"
)
REFERENCE = ("--backends", "cpuref")


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "mon modèle.onnx").write_bytes(parsed(TEXT).SerializeToString())
    return path


def test_exactly_so_many_runs_as_json_and_the_same_from_the_capture(model, tmp_path):
    capture = tmp_path / "capture"
    done = layertap("run", model, "--iterations", 7, "--json", "--record", capture)
    summary = json.loads(done.stdout)
    (network,) = summary["networks"]
    assert (summary["dropped_inferences"], network["name"], network["inferences"]) == (
        0,
        "mon modèle",
        7,
    )
    layer = next(layer for layer in network["layers"] if layer["name"] == "a")
    assert layer | {"op": "Mul", "backend": "CpuAcc", "count": 7} == layer
    assert 0 < layer["p50_ns"] <= layer["p99_ns"]
    (reported,) = json.loads(layertap("report", capture, "--json").stdout)["networks"]
    for ours, theirs in zip(network["layers"], reported["layers"], strict=True):
        assert theirs | ours == theirs


def test_inputs_from_files_and_outputs_to_one(model, tmp_path):
    x, out = floats(2, 3), tmp_path / "out.npy"
    np.save(tmp_path / "a=b.npy", np.asfortranarray(x.astype(">f8")))
    np.savez_compressed(tmp_path / "mask.npz", mask=x, labels=[1, 0])
    files = ("--input", f"x={tmp_path}/a=b.npy", "--input", tmp_path / "mask.npz")
    done = layertap("run", model, *REFERENCE, *files, "--seconds", 0, "--output", out)
    assert "Tanh" in done.stdout
    np.testing.assert_allclose(np.load(out), np.tanh(x * x), rtol=1e-6)


def test_several_outputs_are_refused_a_npy_file_and_an_unknown_array_is_named(model, tmp_path):
    np.savez(tmp_path / "in.npz", x=floats(2, 3), maks=floats(2, 3))
    done = layertap("run", model, *REFERENCE, "--input", tmp_path / "in.npz")
    assert done.returncode == 0 and "no input is named 'maks'" in done.stderr
    model.write_bytes(parsed(TEXT.replace("file)", "file, float[n,t] a)")).SerializeToString())
    done = layertap("run", model, *REFERENCE, "--output", tmp_path / "out.npy")
    assert done.returncode == 1 and "2 outputs need a .npz file" in done.stderr


@pytest.mark.parametrize(
    ("shape", "length"), [("input_ids=1x1", 2), ("input_ids=1x5", 6), ("attention_mask=1x9", 9)]
)
def test_a_decoder_s_random_mask_covers_its_cache_and_its_tokens(tmp_path, shape, length):
    (path := tmp_path / "decoder.onnx").write_bytes(decoder().SerializeToString())
    done = layertap("run", path, *REFERENCE, "--shape", shape, "--output", tmp_path / "out.npz")
    assert done.returncode == 0, done.stderr
    with np.load(tmp_path / "out.npz") as outputs:
        assert outputs["present_key"].shape[2] == length


def test_random_inputs_are_seeded_and_share_named_sizes(model, tmp_path):
    for name in "ab":
        layertap("run", model, *REFERENCE, "--shape", "x=2x5", "--output", tmp_path / name)
    first, second = (np.load(tmp_path / name)["file"] for name in "ab")
    assert len(np.unique(first)) == 10
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--input", "z=x.npy"], "no input 'z'; the inputs are: 'x', 'mask'"),
        (["--input", "x=absent.npy"], "absent.npy: cannot be read: No such file"),
        (["--input", "x=mon modèle.onnx"], "neither a .npy nor a .npz"),
        (["--input", "x=ints.npy"], "input 'x' is int64; the model wants float32"),
        (["--input", "x=notes.zip"], "notes.zip: cannot be read: it is an archive of other"),
        (["--input", "x=damaged.npz"], "damaged.npz: cannot be read"),
        (["--input", "x=~no one/x.npy"], "x.npy: cannot be read"),
        (["--input", "x=ints.npy", "--shape", "x=2x2"], "'x' is given as [1, 1] too"),
        (["--input", "x=ints.npy", "--record", "./ints.npy"], "would overwrite an input"),
        (["--output", "both", "--record", "both"], "would overwrite --output"),
        (["--output", "capture"], "capture is a capture"),
        (["--output", "/dev/full"], "No space left"),
        (["--record", "/dev/full"], "100 inferences were not written"),
        (["--shape", "x=2x3x4"], "input 'x' has shape [2, 3, 4]"),
        (["--shape", "x=big"], "not a shape"),
        (["--shape", "x=999999x999999"], "the limit is 16 GiB"),
        (["--output", "no/such/folder.npz"], "existing folder"),
        (["--record", "mon modèle.onnx"], "would overwrite the model"),
        (["--backends", "Cpu\x1b[2J"], r"no backend 'Cpu\x1b[2J'"),
    ],
)
def test_a_mistake_gets_one_line(model, tmp_path, arguments, message, monkeypatch, capsys):
    from layertap.cli.main import main

    np.save(tmp_path / "ints.npy", np.ones((1, 1), np.int64))
    with zipfile.ZipFile(tmp_path / "notes.zip", "w") as archive:
        archive.writestr("x", "text")
    np.savez_compressed(damaged := tmp_path / "damaged.npz", x=floats(50, 4))
    damaged.write_bytes(damaged.read_bytes()[:55] + b"\xff" * 30 + damaged.read_bytes()[85:])
    ProfilingService(ProfilingOptions(record=tmp_path / "capture")).start().close()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["layertap", "run", str(model), *REFERENCE, *arguments])
    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    with pytest.raises(SystemExit) as stopped:
        main()
    assert message in stopped.value.code
    assert stopped.value.code.isprintable()


def test_a_capture_is_replaced_only_by_a_run_that_succeeds(model, tmp_path):
    (capture := tmp_path / "capture").write_bytes(b"yesterday's")
    capture.chmod(0o600)
    run = "run", model, *REFERENCE, "--iterations", 2, "--record", capture
    assert layertap(*run, "--shape", "x=2x3", "--shape", "mask=5x7").returncode == 1
    assert capture.read_bytes() == b"yesterday's"
    assert layertap(*run).returncode == 0
    assert sum(batch.inference_count for batch in read_capture(capture)) == 2
    assert capture.stat().st_mode & 0o777 == 0o600
    assert set(tmp_path.iterdir()) == {model, capture}


def test_exit_statuses(model):
    failed = layertap("run", "absent.onnx")
    assert (failed.returncode, failed.stderr.count("\n"), failed.stdout) == (1, 1, "")
    assert layertap("run", model, "--iterations", 0).returncode == 2
    assert layertap("run", model, "--seconds", "nan").returncode == 2


def test_a_full_disk_behind_standard_output(model):
    command = [sys.executable, "-m", "layertap", "run", model, *REFERENCE, "--json"]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "No space left" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_runs_and_keeps_what_was_measured(model, tmp_path, number):
    capture = tmp_path / "capture"
    arguments = ["run", model, *REFERENCE, "--seconds", "600", "--json", "--record", capture]
    with subprocess.Popen(
        [sys.executable, "-m", "layertap", *arguments], stdout=subprocess.PIPE
    ) as child:
        eventually(lambda: capture.exists() and capture.stat().st_size > 20_000)
        child.send_signal(number)
        summary = json.loads(child.communicate(timeout=60)[0])
    assert child.returncode == 128 + number
    recorded = json.loads(layertap("report", capture, "--json").stdout)
    assert recorded["networks"][0]["inferences"] == summary["networks"][0]["inferences"]


def test_devices_says_why_a_backend_is_unavailable(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    listed = {x["name"]: x for x in json.loads(layertap("devices", "--json").stdout)["backends"]}
    assert listed["CpuAcc"]["available"] and listed["CpuRef"]["available"]
    assert not listed["GpuAcc"]["available"]
    assert "OpenCL" in listed["GpuAcc"]["detail"]


def test_help_imports_nothing_heavy():
    program = """
import sys
from layertap.cli.main import build_app
build_app()(["--help"], standalone_mode=False)
heavy = {"llvmlite", "numba", "numpy", "onnx", "opentelemetry", "pyopencl"}
sys.exit(", ".join(heavy & set(sys.modules)) or 0)"""
    subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.DEVNULL)
