"""Whole models: their results, and the rows that a user sees."""

import json

import numpy as np
import pytest

from layertap.runtime import InferenceSession, load_model, optimize
from tests.support.outside import beside_checkout, layertap
from tests.support.tflite_cases import ALL, INT8, network
from tests.support.tflite_models import LiteRT


def assert_agrees(data, backend, count):
    litert, rng = LiteRT(data), np.random.default_rng(0)
    with InferenceSession(data, backends=[backend]) as session:
        for _ in range(count):
            feeds = litert.random_inputs(rng)
            (found,), (wanted,) = session.run(None, feeds), litert.run(feeds)
            slack = 1e-4 * abs(wanted).max() if wanted.dtype.kind == "f" else 1
            assert abs(found.astype(float) - wanted).max() <= slack


@pytest.mark.parametrize("name", ["kws_int8", "resnet8_f32", "resnet8_int8", "vww_f32"])
@pytest.mark.parametrize(("backend", "count"), [("CpuAcc", 200), ("CpuRef", 5)])
def test_mlperf_tiny_agrees_with_litert(name, backend, count):
    assert_agrees(beside_checkout(f"models/{name}.tflite").read_bytes(), backend, count)


@pytest.mark.parametrize("dtype", ALL, ids=str)
@pytest.mark.parametrize("backend", ["CpuAcc", "CpuRef", "OnnxRuntime"])
def test_a_small_network_agrees_with_litert(dtype, backend):
    assert_agrees(bytes(network(dtype)), backend, 1 if backend == "OnnxRuntime" else 20)


def test_a_quantised_network_stays_in_integers_up_to_its_softmax():
    ops = [layer.op for layer in optimize(load_model(bytes(network(INT8)))).graph.layers]
    assert ops[0] == "Transpose"
    assert all(op.startswith("Quantised") for op in ops[1:-3])
    assert ops[-3:] == ["DequantizeLinear", "Softmax", "QuantizeLinear"]


def test_the_command_shows_one_row_for_each_operator(tmp_path):
    path = tmp_path / "un modèle.onnx"  # the content decides, not the name
    path.write_bytes(bytes(network(INT8)))
    done = layertap("run", path, "--iterations", 3, "--json")
    (shown,) = json.loads(done.stdout)["networks"]
    assert [(row["name"], row["op"], row["backend"]) for row in shown["layers"]] == [
        ("stem/Relu", "CONV_2D", "CpuAcc"),
        ("depthwise", "DEPTHWISE_CONV_2D", "CpuAcc"),
        ("swish", "HARD_SWISH", "CpuAcc"),
        ("sum", "ADD", "CpuAcc"),
        ("mean", "MEAN", "CpuAcc"),
        ("dense", "FULLY_CONNECTED", "CpuAcc"),
        ("scores", "SOFTMAX", "CpuAcc"),
    ]
    assert shown["layers"][0]["flops"] == 2 * 6 * 6 * 24 * 27
