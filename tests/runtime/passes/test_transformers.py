"""Layer norm, GELU and attention are found in each spelling that exporters use."""

import math

import numpy as np
import pytest

from layertap.runtime import InferenceSession
from tests.support.networks import (
    assert_close,
    by_onnxruntime,
    floats,
    optimized_layers,
    parsed,
    rows_when_checked,
)
from tests.support.opencl import settings

NUMBERS = {
    "half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "zero": 0.0, "tiny": 1e-5,
    "root2": math.sqrt(2), "inverse": 1 / math.sqrt(2), "cubic": 0.044715, "quick": 1.702,
    "gain": math.sqrt(2 / math.pi), "lowest": float(np.finfo(np.float32).min),
}  # fmt: skip
X = {"x": 2 * floats(2, 5, 8)}


def model_of(body, opset=13, **more):
    text = f"g (float[b,t,8] x) => (float[b,t,8] y) {{ {body} }}"
    return parsed(text, opset, **NUMBERS, **more)


ERF = "d = Div (x, root2)  e = Erf (d)  p = Add (e, one)"
TANH = "c2 = Mul (c, cubic)  s = Add (x, c2)  g = Mul (gain, s)  t = Tanh (g)  p = Add (one, t)"


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("gelu", f"{ERF}  m = Mul (x, p)  y = Mul (m, half)"),
        ("gelu", f"{ERF}  m = Mul (x, half)  y = Mul (m, p)"),
        (
            "gelu",
            "d = Mul (x, inverse) e = Erf (d) p = Add (one, e) m = Mul (half, p) y = Mul (x, m)",
        ),
        ("gelu_tanh", f"c = Pow (x, three)  {TANH}  m = Mul (x, half)  y = Mul (m, p)"),
        ("gelu_tanh", f"q = Mul (x, x)  c = Mul (x, q)  {TANH}  m = Mul (x, p)  y = Mul (half, m)"),
        ("silu", "s = Sigmoid (x)  y = Mul (s, x)"),
        ("silu", "m = Mul (x, quick)  s = Sigmoid (m)  y = Mul (x, s)"),
        ("hard_swish", "s = HardSigmoid <alpha = 0.25> (x)  y = Mul (x, s)"),
        (
            "hard_swish",
            "a = Add (x, three) c = Clip (a, zero, six) m = Mul (x, c) y = Div (m, six)",
        ),
    ],
)
def test_activations(kind, body):
    model = model_of(body)
    (layer,) = optimized_layers(model)
    assert layer.attributes["activation"].kind == kind
    rows_when_checked(model, X, ["CpuAcc", "CpuRef"])


def test_a_near_miss_is_left_alone():
    layers = optimized_layers(model_of(f"{ERF}  m = Mul (x, p)  y = Mul (m, inverse)"))
    assert "FusedActivation" not in [layer.op for layer in layers]


def layer_norm(axis, square="Pow (d, two)", divide="n = Div (d, r)"):
    return f"""m = ReduceMean <axes = [{axis}]> (x)  d = Sub (x, m)  s = {square}
        v = ReduceMean <axes = [{axis}]> (s)  e = Add (v, tiny)  r = Sqrt (e)  {divide}"""


@pytest.mark.parametrize(
    "body",
    [
        layer_norm(-1) + " w = Mul (n, scale)  y = Add (w, bias)",
        layer_norm(2, "Mul (d, d)") + " y = Mul (scale, n)",
        layer_norm(-1, divide="i = Reciprocal (r)  y = Mul (d, i)"),
    ],
)
def test_layer_norm(body):
    model = model_of(body, 11, scale=floats(8), bias=floats(8, seed=1))
    assert [row.op for row in rows_when_checked(model, X)] == ["LayerNormalization"]


def test_layer_norm_over_channels():
    body = layer_norm(1) + " w = Mul (n, scale)  y = Add (w, scale)"
    ops = [row.op for row in rows_when_checked(model_of(body, 11, scale=floats(5, 1)), X)]
    assert ops == ["LayerNormalization"]


def test_an_epsilon_that_adds_an_axis_is_not_a_layer_norm_s():
    model = model_of(
        layer_norm(-1, divide="y = Div (d, r)").replace("tiny", "k"), 11, k=floats(1, 1, 1, 1) ** 2
    )
    assert len(rows_when_checked(model, X)) > 1


HEADS = """
    shape = Shape (x)  front = Slice (shape, i0, i2)  split = Concat <axis = 0> (front, heads)
    q0 = MatMul (x, wq)  q1 = Add (q0, bias)  k1 = MatMul (x, wk)  v1 = MatMul (x, wv)
    q2 = Reshape (q1, split)  k2 = Reshape (k1, split)  v2 = Reshape (v1, split)
    q = Transpose <perm = [0,2,1,3]> (q2)  k = Transpose <perm = [0,2,3,1]> (k2)
    v = Transpose <perm = [0,2,1,3]> (v2)
    {scores}
    c = MatMul (p, v)  t = Transpose <perm = [0,2,1,3]> (c)  y = Reshape (t, shape)"""
COMPUTED_SCALE = """qs = Shape (q)  size = Slice (qs, i3, i4)  f = Cast <to = 1> (size)
    r = Sqrt (f)  i = Div (one, r)  each = Sqrt (i)  a = Mul (q, each)  b = Mul (k, each)"""


@pytest.mark.parametrize(
    "scores",
    [
        "s = MatMul (q, k)  p = Softmax (s)",
        "s = MatMul (q, k)  d = Div (s, two)  m = Add (d, mask)  p = Softmax <axis = 3> (m)",
        "s = MatMul (q, k)  w = Where (causal, s, lowest)  m = Add (mask, w)  p = Softmax (m)",
        f"""{COMPUTED_SCALE}  s = MatMul (a, b)  m = Add (s, blind)  u = Softmax (m)
            bad = IsNaN (u)  p = Where (bad, zero, u)""",
    ],
)
@pytest.mark.parametrize("backends", [["CpuRef"], ["CpuAcc", "CpuRef"]])
def test_attention_and_its_shared_projections(scores, backends):
    model = model_of(
        HEADS.format(scores=scores),
        **{f"w{name}": floats(8, 8, seed=seed) / 3 for seed, name in enumerate("qkv")},
        **{f"i{index}": [index] for index in range(5)},
        heads=[2, -1],
        bias=floats(8),
        mask=floats(1, 1, 1, 5),
        causal=np.tri(5, dtype=bool),
        blind=np.where(np.tri(5, k=-1), 0, -np.inf).astype(np.float32),
    )
    rows = rows_when_checked(model, X, backends)
    assert [row.op for row in rows if row.op not in ("Reshape", "Transpose")] == [
        "MatMul",
        "Attention",
    ]
    assert rows[0].sources == ("q0", "q1", "k1", "v1")


@pytest.mark.parametrize("options", ["", "is_causal = 1,", "scale = 0.3,"])
def test_the_attention_operator_becomes_the_same_fused_layer(options):
    body = f"y = Attention <{options} q_num_heads = 2, kv_num_heads = 2> (x, x, x)"
    rows = rows_when_checked(model_of(body, 23), X, ["CpuAcc", "CpuRef"])
    assert {row.backend for row in rows} == {"CpuAcc"}
    assert [row.name for row in rows if row.op == "Attention"] == ["y"]


@pytest.mark.parametrize("backend", ["CpuRef", "CpuAcc", "GpuAcc"])
@pytest.mark.parametrize("depth", [4, 200])
def test_a_where_hides_a_score_that_is_not_finite(backend, depth):
    text = f"""g (float[1,3,{depth}] q, float[1,{depth},4] k, float[1,4,2] v) => (float[] y) {{
        s = MatMul (q, k)  w = Where (seen, s, lowest)  p = Softmax (w)  y = MatMul (p, v) }}"""
    model = parsed(text, seen=[True, False, True, False], **NUMBERS)
    feeds = {"q": floats(1, 3, depth), "k": floats(1, depth, 4), "v": floats(1, 4, 2)}
    feeds["k"][0, 0, 1::2] = np.nan, np.inf
    options = settings() if backend == "GpuAcc" else None
    with InferenceSession(model, backends=[backend], backend_options=options) as session:
        assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))
        assert [x.op for x in session.profiler.statistics().layers if x.sources] == ["Attention"]


@pytest.mark.parametrize(
    "rest",
    [
        "p = Softmax (s)  y = MatMul (p, s)",
        "p = Softmax (s)  y = MatMul (p, p)",
        "t = Mul (s, half)  u = Add (t, s)  p = Softmax (u)  y = MatMul (p, q)",
    ],
)
def test_attention_that_reads_its_own_scores_again_is_left_alone(rest):
    text = f"g (float[1,4,4] q, float[1,4,4] k) => (float[] y) {{ s = MatMul (q, k)  {rest} }}"
    feeds = {"q": floats(1, 4, 4), "k": floats(1, 4, 4, seed=1)}
    assert rows_when_checked(parsed(text, **NUMBERS), feeds, ["CpuAcc"])
