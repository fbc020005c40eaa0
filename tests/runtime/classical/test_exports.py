"""Real exports of scikit-learn, XGBoost and LightGBM, against onnxruntime. See export.py."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from layertap.runtime import InferenceSession
from tests.support.networks import by_onnxruntime, floats

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem for path in FOLDER.glob("*.onnx"))
WORDS = np.array(["ant", "bee", "cat", "Ant", "dog"], object)


def feed_for(name, inputs, rows):
    rng = np.random.default_rng(rows)
    if name == "dictionary":
        return {"X": {"cat": 2.0, "ant": 0.5, "dog": 1.0}}
    if name == "text":
        return {
            "X": np.array([[" ".join(rng.choice(WORDS, 5)) + "."] for _ in range(rows)], object)
        }
    feed = {}
    for info in inputs:
        x = floats(rows, info.shape[1])
        if name == "lightgbm_categories":
            x[:, 3] = rng.integers(0, 5, rows)
        if name.startswith(("xgboost", "lightgbm", "logistic_two")):
            x[rng.random(x.shape) < 0.1] = np.nan
        is_text, scale = info.dtype == object, 3 if info.dtype.kind == "i" else 1
        feed[info.name] = rng.choice(WORDS, x.shape) if is_text else (x * scale).astype(info.dtype)
    return feed


def assert_same(got, wanted):
    if isinstance(wanted, list):
        assert [list(row) for row in got] == [list(row) for row in wanted]
        got, wanted = (np.array([[*row.values()] for row in x]) for x in (got, wanted))
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, 1e-4, 1e-5)
    else:
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("backends", [None, ["CpuRef"]], ids=["default", "CpuRef"])
@pytest.mark.parametrize("name", NAMES)
def test_an_export_gives_onnxruntime_s_results(name, backends):
    model = onnx.load(FOLDER / f"{name}.onnx")
    with InferenceSession(model, backends=backends, threads=2) as session:
        for rows in (1, 150):
            feed = feed_for(name, session.get_inputs(), rows)
            for pair in zip(session.run(None, feed), by_onnxruntime(model, feed), strict=True):
                assert_same(*pair)


@pytest.mark.parametrize("name", ["forest_targets", "xgboost_two", "boosting_raw", "ridge"])
def test_trees_and_linear_models_are_wholly_native(name):
    with InferenceSession(FOLDER / f"{name}.onnx", threads=1) as session:
        session.run(None, feed_for(name, session.get_inputs(), 3))
        assert {row.backend for row in session.profiler.statistics().layers} == {"CpuAcc"}
