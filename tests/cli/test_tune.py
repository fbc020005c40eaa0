"""`layertap tune`."""

import json

import onnx
import pytest
from typer.testing import CliRunner

from layertap.cli.main import build_app
from layertap.errors import ConfigurationError
from layertap.runtime.backends.gpu_acc.tuning.heuristics import Heuristics
from tests.support.opencl import dense_net, gpu_session, need_device


def tune(*arguments):
    return CliRunner().invoke(build_app(), ["tune", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def model(tmp_path):
    need_device()
    onnx.save(dense_net().as_onnx(), tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


def test_it_shows_progress_and_the_gain_and_later_sessions_find_the_results(model, monkeypatch):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: model.parent)
    first = tune(model, "--level", "rapid", "--heuristics", model.with_name("h.json"))
    assert "[24, 40] @ [40, 36]" in first.stderr
    assert "Tuned 1 product" in first.stdout and "times the speed" in first.stdout
    assert Heuristics.load(model.with_name("h.json")).device == need_device().name
    again = json.loads(tune(model, "--level", "rapid", "--json").stdout)
    assert (again["products_tuned"], again["products_in_file"]) == (0, 1)
    assert again["tuned_ns"] > 0 and again["untuned_ns"] > 0
    with gpu_session(model, tuning_file=True) as session:
        assert len(session.runtime.device_spec.backend("GpuAcc").context.tuner.results) == 1


@pytest.mark.parametrize("target", ["dense.onnx", ".", "no/folder.json"])
def test_a_file_that_cannot_be_the_tuning_file_is_refused_before_any_work(model, target):
    with pytest.raises(ConfigurationError, match="--file"):
        tune(model, "--file", model.parent / target)
