"""Models with states, subgraphs and custom operators, over several inferences, beside LiteRT."""

from pathlib import Path

import numpy as np
import pytest

from layertap.errors import ModelError, UnsupportedOperatorError
from layertap.runtime import InferenceSession, load_model
from tests.support.guard_pages import guard_pages
from tests.support.tflite_models import LiteRT, Model
from tests.support.tflite_sequences import CASES, composite, requantise, rnn

CONVERTED = {path.stem: path for path in Path(__file__).with_name("converted").glob("*.tflite")}

TOLERANCES = {"lstm_hybrid": 0.02, "lstm_int8": 0.02}
"""LiteRT quantises their inner values, and we do not."""


def data_of(name):
    return CONVERTED[name].read_bytes() if name in CONVERTED else bytes(CASES[name]())


def without_stale_rows(name, results):
    """LiteRT's fast suppression leaves the rows past its count as they were."""
    if not name.startswith("post_process") or "regular" in name:
        return results
    rows = int(results[3].item()) * results[0].shape[1] // 12
    return [*(x[:, :rows] for x in results[:3]), results[3]]


@pytest.mark.parametrize("backends", [["CpuRef"], ["CpuAcc", "CpuRef"]], ids="+".join)
@pytest.mark.parametrize("name", [*CONVERTED, *CASES])
def test_each_of_several_inferences_agrees_with_litert(name, backends):
    data, rng = data_of(name), np.random.default_rng(0)
    litert = LiteRT(data)
    with guard_pages(at_end=True), InferenceSession(data, backends=backends, threads=1) as session:
        for _ in range(6):
            feeds = litert.random_inputs(rng)
            both = session.run(None, feeds), litert.run(feeds)
            assert [(x.dtype, x.shape) for x in both[0]] == [(x.dtype, x.shape) for x in both[1]]
            for found, wanted in zip(*(without_stale_rows(name, x) for x in both), strict=True):
                slack = TOLERANCES.get(name, 1e-4) if wanted.dtype.kind == "f" else 0
                np.testing.assert_allclose(found, wanted, slack, slack)


@pytest.mark.parametrize("name", ["lstm", "variables"])
def test_variables_belong_to_a_session_and_can_be_reset(name):
    data = data_of(name)
    feeds = LiteRT(data).random_inputs(np.random.default_rng(0))
    with InferenceSession(data, threads=1) as session, InferenceSession(data, threads=1) as other:
        first, second = (session.run(None, feeds)[-1] for _ in range(2))
        session.reset_all_variables()
        assert not np.allclose(first, second)
        for each in (session, other):
            np.testing.assert_array_equal(each.run(None, feeds)[-1], first)


@pytest.mark.parametrize("name", ["lstm", "lstm_hybrid", "lstm_int8"])
def test_a_keras_lstm_runs_on_the_native_kernel(name):
    feeds = LiteRT(data := data_of(name)).random_inputs(np.random.default_rng(0))
    with InferenceSession(data, threads=1) as session:
        session.run(None, feeds)
        rows = session.profiler.statistics().layers
    assert {x.backend for x in rows if x.op == "UNIDIRECTIONAL_SEQUENCE_LSTM"} == {"CpuAcc"}


def test_quantise_from_16_to_32_bits_keeps_the_steps_of_its_output():
    with InferenceSession(bytes(requantise(np.int16, np.int32, 0.25))) as session:
        (y,) = session.run(None, {"t0": np.resize(np.int16([3, -5]), 50)})
        assert (y.dtype, y[:2].tolist()) == (np.int32, [12, -20])
        assert session.get_outputs()[0].quantization.scale == 0.25


def test_subgraphs_that_call_themselves_or_multiply_are_refused():
    circular, fertile = composite(), Model()
    circular.graph.operators[0].builtinOptions2.decompositionSubgraphIndex = 0
    caller = fertile
    for _ in range(21):
        callee = Model(beside=fertile)
        for _ in range(2):
            options = {"decompositionSubgraphIndex": callee.index}
            caller.add("STABLEHLO_COMPOSITE", [], [], "StableHLOComposite", **options)
        caller = callee
    for model, cause in [(circular, "nest deeper"), (fertile, "more layers than the limit")]:
        with pytest.raises(ModelError, match=cause):
            load_model(bytes(model))


def test_a_valid_file_is_not_blamed_for_what_we_lack():
    with pytest.raises(UnsupportedOperatorError, match=r"RNN\): not supported: fused activation 5"):
        load_model(bytes(rnn("RNN", 5)))
