"""Files as people name them, mix them up and run over them, given to the real commands."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from layertap.errors import CaptureError
from layertap.pipe import read_capture
from tests.support.networks import floats, parsed
from tests.support.outside import eventually, layertap
from tests.support.tflite_cases import INT8, network

MODELS = {
    "onnx": lambda: parsed("g (float[4] x) => (float[4] y) { y = Abs (x) }").SerializeToString(),
    "tflite": lambda: bytes(network(INT8)),
}
REFERENCE = ("--backends", "CpuRef")


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "données d'été").mkdir()
    (path := folder / "mon modèle.onnx").write_bytes(MODELS["onnx"]())
    return path


def test_every_path_may_have_spaces_and_accents(model):
    given, taken, capture, page, trace, totals = (
        model.with_name(f"le café.{suffix}")
        for suffix in ("npy", "npz", "ltap", "html", "pftrace", "prom")
    )
    np.save(given, floats(4))
    for command in (
        ("run", model, *REFERENCE, "--input", given, "--output", taken, "--record", capture),
        ("export", capture, "--perfetto", trace, "--prometheus", totals),
        ("report", capture, "--html", page, "--json"),
    ):
        done = layertap(*command)
        assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(taken)["y"], abs(floats(4)))
    assert json.loads(done.stdout)["networks"][0]["inferences"] == 100
    assert all("mon modèle".encode() in x.read_bytes() for x in (trace, totals))
    assert "Chart.js" in page.read_text()


@pytest.mark.parametrize(("kind", "cause"), [("onnx", "ONNX model"), ("tflite", "TFLite model")])
def test_a_real_model_given_as_a_capture_is_named(tmp_path, kind, cause):
    (path := tmp_path / "mon modèle").write_bytes(MODELS[kind]())
    with pytest.raises(CaptureError, match=f"mon modèle: .*{cause}"):
        list(read_capture(path))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_is_ended_before_its_first_inference_leaves_the_old_capture(model, stop):
    (capture := model.with_name("capture")).write_bytes(b"yesterday's")
    os.mkfifo(pipe := model.parent.with_name("x.npy"))
    options = *REFERENCE, "--record", capture, "--input", pipe
    command = [sys.executable, "-m", "layertap", "run", model, *options]

    def reached():
        with suppress(OSError):  # until the run has loaded its model, and opens its input
            return os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb")

    with subprocess.Popen(command) as run, eventually(reached):
        run.send_signal(stop)
        assert run.wait(60) == -stop
    assert capture.read_bytes() == b"yesterday's"
    assert set(model.parent.iterdir()) == {model, capture}
