"""`layertap diff` on two model files."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from layertap.analysis.statistics.paired import MIN_PAIRS, Slowdown
from layertap.cli.main import build_app
from tests.support.networks import floats, parsed


def chain(folder, length):
    nodes = "\n".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(length))
    text = f"g (float[n, 128] x0) => (float[n, 128] x{length}) {{ {nodes} }}"
    onnx.save(parsed(text, w=floats(128, 128) / 12), path := folder / f"chain{length}.onnx")
    return path


def diff(*arguments):
    return CliRunner().invoke(build_app(), ["diff", *map(str, arguments)])


def test_a_slower_model_fails_the_gate_and_a_faster_one_passes(tmp_path):
    short, long = chain(tmp_path, 2), chain(tmp_path, 12)
    options = "--fail-above", "5%", "--shape", "256x128", "--threads", 1
    slower, faster = diff(short, long, *options, "--json"), diff(long, short, *options)
    assert (slower.exit_code, faster.exit_code) == (3, 0)
    answer = json.loads(slower.stdout)
    (network,) = answer["networks"]
    assert network["sure_slowdown"] == network["paired"]["low"] > 1
    assert (network["shapes"], len(network["added"])) == (["x0 256x128"] * 2, 10)
    assert "model_changed" in [finding["cause"] for finding in answer["findings"]]
    assert "Run side by side, B takes -" in faster.stdout


def test_a_model_is_compared_only_with_a_model(tmp_path):
    assert "only with a model" in diff(chain(tmp_path, 1), tmp_path / "run.ltap").output
    assert "for model files" in diff("a.ltap", "b.ltap", "--shape", "1x2").output


@pytest.mark.parametrize("pairs", [MIN_PAIRS, 200])
def test_the_interval_holds_the_truth_under_stalls_and_drift(pairs):
    random = np.random.default_rng(0)
    shape = 1000, 2, pairs
    drift = random.lognormal(0, 0.5, (1000, 1, pairs))
    times = drift * random.lognormal(0, 0.02, shape) * np.where(random.random(shape) < 0.1, 5, 1)
    found = [Slowdown.of(1.1 * b / a) for a, b in times]
    assert sum(not x.low <= 0.1 <= x.high for x in found) <= 5
    assert pairs == MIN_PAIRS or all(x.low > 0.05 for x in found)
