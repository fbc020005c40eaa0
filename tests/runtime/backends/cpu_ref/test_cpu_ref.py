"""CpuRef against onnxruntime, where the conformance cases are thin."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from layertap.errors import ExecutionError, LayertapError
from layertap.runtime import InferenceSession
from tests.support.networks import floats, parsed, rows_when_checked


@settings(max_examples=120)
@given(st.data(), st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]))
def test_windows_of_any_rank(data, op):
    rank, group = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))

    def sizes(low, high, count=rank):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    kernel, x = sizes(1, 3), floats(2, 2 * group, *sizes(5, 8))
    pads = [min(pad, size - 1) for pad, size in zip(sizes(0, 2, 2 * rank), kernel * 2, strict=True)]
    attributes = (
        f"kernel_shape={kernel}, strides={sizes(1, 3)}, dilations={sizes(1, 2)}, pads={pads}"
    )
    if op.endswith("Pool"):
        flag = "count_include_pad" if op == "AveragePool" else "storage_order"
        node = f"<{attributes}, ceil_mode={sizes(0, 1)[0]}, {flag}={sizes(0, 1)[0]}> (x)"
    else:
        node = f"<{attributes}, group={group}> (x, w, b)"
    shape = (3 * group, 2) if op == "Conv" else (2 * group, 3)
    text = f"g (float{list(x.shape)} x) => (float[{','.join('?' * x.ndim)}] y) {{y = {op} {node}}}"
    assume(op != "ConvTranspose" or rank < 3)
    model = parsed(text, 22, w=floats(*shape, *kernel), b=floats(3 * group))
    assert rows_when_checked(model, {"x": x})


@pytest.mark.parametrize("backend", ["CpuRef", "CpuAcc"])
@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_ceil_mode_holds_with_valid_padding(op, backend):
    window = 'kernel_shape = [2, 2], strides = [2, 2], auto_pad = "VALID", ceil_mode = 1'
    model = parsed(f"g (float[1,2,h,7] x) => (float[?,?,?,?] y) {{ y = {op} <{window}> (x) }}")
    assert rows_when_checked(model, {"x": floats(1, 2, 5, 7)}, [backend])


def test_a_bad_index_names_its_layer_and_the_next_run_works():
    model = parsed("g (int64[2] i) => (float[2] y) { y = Gather (table, i) }", table=floats(3))
    with InferenceSession(model, backends=["CpuRef"]) as session:
        with pytest.raises(ExecutionError, match=r"layer 'y' \(Gather\).*index 7"):
            session.run(None, {"i": np.array([0, 7])})
        np.testing.assert_array_equal(session.run(None, {"i": [0, -1]})[0], floats(3)[[0, 2]])
        assert session.profiler.statistics().failures == 1


def one_input(body, x, opset=17, output="float[] y", domains="", **constants):
    text = f"g (float{list(x.shape)} x) => ({output}) {{ {body} }}"
    return parsed(text, opset, domains, **constants), {"x": x}


@pytest.mark.parametrize(
    ("op", "gates", "options"),
    [
        ("RNN", 1, 'activations = ["Relu", "Tanh"]'),
        ("GRU", 3, "linear_before_reset = 1"),
        ("GRU", 3, "clip = 0.3"),
        ("LSTM", 4, "clip = 0.3"),
        ("LSTM", 4, 'activations = ["HardSigmoid", "Relu", "Relu", "Sigmoid", "Tanh", "Tanh"]'),
    ],
)
def test_recurrent_layers_keep_to_lengths_clips_and_activations(op, gates, options):
    body = f'y, h = {op} <hidden_size = 2, direction = "bidirectional", {options}> (x, w, r, b, n)'
    weights = {
        "w": floats(2, 2 * gates, 3),
        "r": floats(2, 2 * gates, 2),
        "b": floats(2, 4 * gates),
    }
    case = one_input(
        body, floats(4, 2, 3), 17, "float[] y, float[] h", n=np.int32([4, 2]), **weights
    )
    assert rows_when_checked(*case, ["CpuAcc", "CpuRef"])


@pytest.mark.parametrize(
    "node",
    ['Pad <mode = "empty"> (x, k)', 'MaxPool <kernel_shape = [1], auto_pad = "empty"> (x)'],
)
def test_a_mode_that_onnx_does_not_have(node):
    model, feeds = one_input(f"y = {node}", floats(1, 1, 2), k=[1] * 6)
    with (
        pytest.raises(LayertapError, match=r"there is no .* 'empty'"),
        InferenceSession(model) as session,
    ):
        session.run(None, feeds)


@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_s_indices(order):
    body = (
        f"z, y = MaxPool <kernel_shape = [2, 3], pads = [1, 0, 0, 1], storage_order = {order}> (x)"
    )
    assert rows_when_checked(*one_input(body, floats(2, 2, 4, 5), output="int64[] y"))


def test_a_classifier_of_scikit_learn_s_gives_maps():
    body = """p = Softmax (x)  y = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "dog"]> (p)"""
    x, output = np.zeros((1, 2), np.float32), "seq(map(string, float[])) y"
    model, feeds = one_input(body, x, 17, output, ', "ai.onnx.ml": 1')
    with InferenceSession(model) as session:
        assert session.run(None, feeds) == [[{"cat": 0.5, "dog": 0.5}]]
        assert session.get_outputs()[0].type == "seq(map(string,tensor(float)))"
