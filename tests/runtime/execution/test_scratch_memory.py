"""A model of small tensors takes little memory, whatever its attributes and operands ask for."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

from layertap.errors import ModelError
from layertap.runtime import InferenceSession, load_model, optimize
from layertap.runtime.passes import editor
from tests.support.networks import floats, optimized_layers, parsed

N, FAR = 8000, 1 << 26
"""N * N values, or FAR of them, are over 200 MB."""


@contextmanager
def under(megabytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


def model_of(body, x, opset=21, output="float", **constants):
    return parsed(f"g (float{list(x)} x) => ({output}[] y) {{ {body} }}", opset, **constants)


def run(model, shape):
    with InferenceSession(model, backends=["CpuRef"]) as session:
        return session.run(None, {"x": np.ones(shape, np.float32)})[0]


BYTES = "b = Cast <to = 2> (x) "


@pytest.mark.parametrize(
    ("body", "shape", "k"),
    [
        ("y = QuantizeLinear (x, x)", (N, 1), 0),
        ("y = QuantizeLinear (x, k)", (N, 1), floats(N)),
        (BYTES + "y = DequantizeLinear (b, k)", (N, 1), floats(N)),
        ("y = PRelu (x, k)", (N, 1), floats(N)),
        (BYTES + "y = MatMulInteger (b, b, k, k)", (1, 1), np.ones(N, np.uint8)),
        (BYTES + "y = ConvInteger (b, b, k)", (1, 1, N, 1), np.ones(N, np.uint8)),
        ("t = Transpose (x)  y = ScatterND (x, k, t)", (1, N, 1, 1), [[0]]),
        ("y = RNN <hidden_size = 1> (x, k, k)", (N, 1, 1), floats(1, N, 1)),
    ],
)
def test_an_operand_that_would_broadcast_is_refused(body, shape, k):
    with under(50), pytest.raises(ModelError, match=r"layer 'y'.*has shape .* must have"):
        run(model_of(body, shape, k=k), shape)


WIDE = "pads = [400000, 400000], strides = [400000]"
OVERHANGING = f"kernel_shape = [2], dilations = [{FAR}], strides = [{2 * FAR}], ceil_mode = 1"
CUT = f"strides = [{FAR}], pads = [{FAR}, 0]"


@pytest.mark.parametrize(
    ("body", "shape", "k", "total"),
    [
        ("y = Pad (x, k)", (2,), [FAR, -FAR], 0),
        (f"y = LRN <size = {FAR}, alpha = 0.0> (x)", (1, 2, 1, 1), 0, 2),
        (f"y = Conv <{WIDE}> (x, k)", (1, 99, 1), np.ones((1, 99, 1), np.float32), 99),
        (f"y = AveragePool <kernel_shape=[1], count_include_pad=1, {WIDE}> (x)", (1, 99, 1), 0, 99),
        (f"y = ConvTranspose <{CUT}> (x, k)", (1, 1, 2), np.float32([[[3]]]), 3),
        (f"y = MaxPool <{OVERHANGING}> (x)", (1, 1, 2), 0, 1),
    ],
)
def test_padding_that_the_result_leaves_out_is_not_made(body, shape, k, total):
    model = model_of(body, shape, k=k)
    with under(50):
        assert run(model, shape).sum() == total


def test_an_empty_tensor_counts_with_its_other_axes():
    empty = np.zeros((0, FAR * 4), np.float32)
    with under(50):
        assert [x.op for x in optimized_layers(model_of("y = Trilu (k)", [1], k=empty))] == [
            "Trilu"
        ]
    with pytest.raises(ModelError, match="16 GiB a tensor"):
        load_model(model_of("y = Abs (k)", [1], k=np.zeros((0, FAR, FAR), np.float32)))


def test_a_result_of_unknown_size_is_not_folded():
    constants = {"k": floats(1, 1, 1), "at": [[[0]]], "shape": [1, 1, FAR]}
    model = model_of("y = MaxUnpool <kernel_shape = [1]> (k, at, shape)", [1], **constants)
    assert [x.op for x in optimized_layers(model)] == ["MaxUnpool"]


DOUBLING = " ".join(f"s{i + 1} = Concat <axis = 0> (s{i}, s{i})" for i in range(22))
NORM = """m = ReduceMean (x, last)  d = Sub (x, m)  s = Mul (d, d)  v = ReduceMean (s, last)
    e = Add (v, tiny)  r = Sqrt (e)  y = Div (d, r)"""


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (f"s0 = Shape (x)  {DOUBLING}  y = Cast <to = 1> (s22)", ["n"]),
        (NORM, [1, 4 * FAR]),
        ("y = GroupNormalization <num_groups = 256> (x, k, k)", [1, 4 * FAR, 1]),
    ],
    ids=["shape arithmetic", "layer norm", "group norm"],
)
def test_a_pass_makes_no_constant_as_large_as_an_input(body, shape):
    text = f"g (float[{','.join(map(str, shape))}] x) => (float[] y) {{ {body} }}"
    graph = load_model(parsed(text, 18, last=[-1], tiny=1e-5, k=floats(256)))
    with under(20):
        optimize(graph, ["CpuRef"])


def sharing(step, count, **constants):
    body = " ".join(step.format(x=f"t{i}", y=f"t{i + 1}") for i in range(count))
    return model_of(f"t0 = Abs (x) {body} y = Abs (t{count})", [1, 256], **constants)


def test_layers_that_share_a_weight_get_only_so_many_copies(monkeypatch):
    monkeypatch.setattr(editor, "SPARE_BYTES", 1 << 20)
    step, w = "{y}p = MatMul ({x}, w)  {y} = Mul ({y}p, two)", np.eye(256, dtype=np.float32)
    model = sharing(step, 40, w=w, two=2.0)
    constants = optimize(load_model(model), ["CpuRef"]).graph.constants
    assert 2 < sum(x.size == w.size for x in constants.values()) < 10
    assert (run(model, (1, 256)) == 2.0**40).all()


def test_a_shared_matrix_is_transposed_once():
    layers = optimized_layers(sharing("{y} = Gemm <transB = 1> ({x}, w)", 3, w=floats(256, 256)))
    assert len({x.inputs[1] for x in layers if x.op == "FusedMatMul"}) == 1


def test_a_large_weight_of_one_value_is_folded_without_being_made():
    body = "w = ConstantOfShape <value = float[1] {2}> (k)  y = MatMul (x, w)"
    with under(50):
        layers = optimized_layers(model_of(body, [1, 20_000], k=[20_000, 4096]))
    assert [x.op for x in layers] == ["FusedMatMul"]
