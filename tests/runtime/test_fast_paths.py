"""Kinds of model that are easy to leave on a slow path. Each must reach the native kernels."""

import numpy as np
import pytest

from layertap.pipe.model import facts
from layertap.runtime import InferenceSession
from tests.support.networks import assert_close, by_onnxruntime, floats, one_node, parsed
from tests.support.operator_cases import cases

CONVOLVE = "a = Conv <pads = [1, 1]> (x, w)  b = LeakyRelu (a)  {} = Conv <pads = [1, 1]> (b, w)"
WEIGHTS = floats(16, 16, 3) / 7

BRANCHES = f"""g (float[1,16,64] x, int64 rate) => (float[?,?,?] y) {{
    c = Equal (rate, wide)
    y = If (c) <
        then_branch = t () => (float[?,?,?] p) {{ {CONVOLVE.format("p")} }},
        else_branch = e () => (float[?,?,?] q) {{ {CONVOLVE.format("q")} }}
    >
}}"""
CUT_BY_DATA = f"""g (float[1,16,400] audio, int64[1] n) => (float[?,?,?] y) {{
    x = Slice (audio, zero, n, two)  {CONVOLVE.format("y")}
}}"""
GROWING_CACHE = """g (float[1,64] x, float[n,64] past) => (float[?,?] y) {
    k = Concat <axis = 0> (past, x)  t = Transpose (k)  s = MatMul (x, t)
    p = Softmax (s)  y = MatMul (p, k)
}"""

HALVES = [floats(64, 96).astype("e"), floats(96, 96).astype("e")]
OPERATORS = dict(cases("small", "float32"))
MODELS = {
    "float16": one_node("MatMul", HALVES, 1, 21, [1]),
    "a branch": (
        parsed(BRANCHES, w=WEIGHTS, wide=16000),
        {"x": floats(1, 16, 64), "rate": np.array(16000)},
    ),
    "a size from the data": (
        parsed(CUT_BY_DATA, w=WEIGHTS, zero=[0], two=[2]),
        {"audio": floats(1, 16, 400), "n": np.array([300])},
    ),
    **{
        op: OPERATORS[f"{op}:1"].model()
        for op in (
            *("GridSample", "RoiAlign", "ScatterElements", "ScatterND", "TopK"),
            *("LinearClassifier", "TreeEnsembleRegressor", "ms.DynamicQuantizeLSTM"),
            *("ms.BiasGelu", "ms.FusedMatMul", "ms.MatMulNBits"),
        )
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_nothing_is_left_to_cpu_ref(name):
    model, feed = MODELS[name]
    with InferenceSession(model, threads=1) as session:
        assert_close(session.run(None, feed), by_onnxruntime(model, feed), 2e-3)
        backends = {row.backend for row in session.profiler.statistics().layers}
    assert "CpuAcc" in backends
    assert "CpuRef" not in backends


def test_a_growing_cache_needs_few_plans():
    model, past = parsed(GROWING_CACHE), floats(80, 64)
    with InferenceSession(model, threads=1) as session:
        capture = session.profiler.capture(80)
        for length in range(80):
            feed = {"x": floats(1, 64), "past": past[:length]}
            assert_close(session.run(None, feed), by_onnxruntime(model, feed))
        planning_ns = np.concatenate([x.fact(facts.PLANNING) for x in capture.inferences(60)])
    assert len(planning_ns) == 80
    assert np.count_nonzero(planning_ns > 0) <= 6
