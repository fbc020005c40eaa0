"""Corners of operators in which implementations go wrong. The values follow from the spec."""

import numpy as np
import pytest

from layertap.errors import ExecutionError
from layertap.runtime import InferenceSession
from tests.support.networks import (
    assert_close,
    by_onnxruntime,
    floats,
    one_node,
    parsed,
    rows_when_checked,
)

f32, i64 = np.float32, np.int64

MARGINS = {
    "nodes_treeids": [0] * 3,
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0] * 3,
    "nodes_values": [0.0] * 3,
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "class_treeids": [0, 0],
    "class_nodeids": [1, 2],
    "class_ids": [0, 0],
    "class_weights": [-0.75, 0.25],
    "classlabels_int64s": [0, 1],
}
FAR_TAP = -0.75 * (1.3**3 - 5 * 1.3**2 + 8 * 1.3 - 4)
HALF_ONES = np.ones((4096, 2), np.float16)

CASES = {
    "a scaler centres doubles before it narrows them": (
        ("ai.onnx.ml.Scaler", [np.array([[1.7e9 + 50]])], {"offset": [1.7e9], "scale": [0.125]}),
        [f32([[6.25]])],
    ),
    "a scaler gives float32 for integers": (
        ("ai.onnx.ml.Scaler", [i64([[2, 5]])], {"offset": [1.0], "scale": [0.125]}),
        [f32([[0.125, 0.5]])],
    ),
    "two classes with signed leaves part at 0": (
        ("ai.onnx.ml.TreeEnsembleClassifier", [f32([[-1], [1]])], MARGINS),
        [i64([0, 1]), f32([[0.75, -0.75], [-0.25, 0.25]])],
    ),
    **{
        f"{op} in float16 goes past 2048": (
            (op, [HALF_ONES, i64([0])], {}),
            [np.full((1, 2), total, np.float16)],
        )
        for op, total in [
            *((f"Reduce{kind}", 4096) for kind in ("Sum", "L1", "SumSquare")),
            ("ReduceLogSum", np.log(4096)),
            ("ReduceMean", 1),
        ]
    },
    "a bicubic sample clamps each tap, not the point": (
        (
            "GridSample",
            [f32([[[[0, 1, 4, 9]]]]), f32([[[[1.2, 0]]]])],
            {"mode": "cubic", "padding_mode": "border", "align_corners": 1},
        ),
        [f32([[[[9 + FAR_TAP * (4 - 9)]]]])],
    ),
    "a depth may be a list of one": (
        ("OneHot", [i64([0, 2]), i64([3]), f32([0, 1])], {}),
        [f32([[1, 0, 0], [0, 0, 1]])],
    ),
    "a scalar has a log-sum-exp": (("ReduceLogSumExp", [np.array(2, f32)], {}), [np.array(2, f32)]),
    "integers have a log-sum": (("ReduceLogSum", [np.int32([3, 4, 9])], {}), [np.int32([2])]),
    "integers have negative powers": (
        ("Pow", [i64([1, 2, -1]), i64([-1, -1, -3])], {}),
        [i64([1, 0, -1])],
    ),
    "unsorted unique values keep their order": (
        ("Unique", [i64([3, 1, 3, 2])], {"sorted": 0}),
        [i64([3, 1, 2])],
    ),
    "an L1 norm is of magnitudes": (
        ("LpNormalization", [f32([[-1, 3]])], {"p": 1}),
        [f32([[-0.25, 0.75]])],
    ),
    "a log-softmax does not underflow": (("LogSoftmax", [f32([[0, 200]])], {}), [f32([[-200, 0]])]),
    "indices may cover part of a long row": (
        ("GatherElements", [np.arange(512)[None] % 2, np.arange(128)[None]], {"axis": 1}),
        [np.arange(128)[None] % 2],
    ),
    "the limits of a suppression may be scalars": (
        (
            "NonMaxSuppression",
            [
                f32([[[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]]]),
                f32([[[1, 3, 2]]]),
                i64(5),
                f32(0.5),
            ],
            {},
        ),
        [i64([[0, 0, 1], [0, 0, 2]])],
    ),
}
WAYS = {"default": (None, 1), "CpuRef": (["CpuRef"], 9), "folded": (["CpuRef"], 0)}
"""The backends, and the first input that is a constant."""


def run(model, feed, backends=None):
    with InferenceSession(model, backends=backends, threads=1) as session:
        return session.run(None, feed)


def run_node(way, op, inputs, attributes, outputs=1):
    backends, first = WAYS[way]
    inputs = [None if x is None else np.asarray(x) for x in inputs]
    return run(
        *one_node(op, inputs, outputs, 21, range(first, len(inputs)), **attributes), backends
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CASES)
def test_a_corner(name, way):
    node, wanted = CASES[name]
    assert_close(run_node(way, *node, len(wanted)), wanted, 1e-5)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rounding", ["round_prefer_ceil", "round_prefer_floor"])
@pytest.mark.parametrize(("old", "new"), [(20, 6), (14, 49), (26, 3), (6, 9)])
def test_nearest_resize_breaks_an_exact_tie_as_asked(old, new, rounding, way):
    x = np.arange(old, dtype=f32).reshape(1, 1, 1, old)
    inputs = x, None, None, i64([1, 1, 1, new])
    (y,) = run_node(way, "Resize", inputs, {"nearest_mode": rounding})
    picks = ((2 * np.arange(new) + 1) * old - (rounding == "round_prefer_floor")) // (2 * new)
    assert y.ravel().tolist() == picks.tolist()


@pytest.mark.parametrize("way", WAYS)
def test_nearest_resize_by_a_scale_picks_onnxruntimes_pixels(way):
    inputs = floats(1, 1, 1, 21), None, f32([1, 1, 1, 2.3])
    wanted = by_onnxruntime(*one_node("Resize", inputs))
    assert_close(run_node(way, "Resize", inputs, {}), wanted, 0)


def test_the_best_of_no_detections_are_none():
    text = """g (float[2] scores) => (float[?] best, int64[?] places) {
        passed = Greater (scores, threshold)
        kept = Compress <axis = 0> (scores, passed)
        count = Shape (kept)
        k = Min (count, most)
        best, places = TopK (kept, k)
    }"""
    model = parsed(text, threshold=f32(0.5), most=[100])
    assert_close(run(model, {"scores": f32([0.1, 0.2])}), [f32([]), i64([])])
    assert_close(run(model, {"scores": f32([0.1, 0.7])}), [f32([0.7]), i64([0])])


def test_an_error_in_onnx_reference_gives_its_cause():
    model, feed = one_node("SoftmaxCrossEntropyLoss", [floats(1, 3), i64([9])])
    with pytest.raises(ExecutionError, match=r"CrossEntropyLoss.*9 is out of bounds"):
        run(model, feed)


@pytest.mark.parametrize("equation", ["bij,bjk->bik", "...ij,...jk"])
def test_a_size_of_one_broadcasts_in_an_einsum(equation):
    text = f"""g (float[?,2,3] a, float[?,3,4] b) => (float[?,2,4] y) {{
        e = Einsum <equation = "{equation}"> (a, b)  y = Neg (e) }}"""
    feed = {"a": floats(1, 2, 3), "b": floats(5, 3, 4)}
    assert rows_when_checked(parsed(text), feed, ["CpuAcc", "CpuRef"])
