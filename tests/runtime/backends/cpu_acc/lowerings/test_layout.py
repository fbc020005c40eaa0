"""What costs no copy, what is packed once, and what is let go."""

import gc
import weakref

import numpy as np
import pytest

from layertap.errors import ConfigurationError, LayertapError, UnsupportedOperatorError
from layertap.runtime import Graph, InferenceSession
from layertap.runtime.backends import Transfer
from layertap.runtime.backends.cpu_acc import CpuAcc, backend
from layertap.runtime.backends.cpu_acc.stage import CpuStage
from tests.support.changing_sizes import plan_for_each_shape

FILTERS = np.ones([8, 8, 1, 1], np.float32)


@pytest.fixture
def stages(monkeypatch):
    made = []
    monkeypatch.setattr(backend, "CpuStage", lambda *x: made.append(CpuStage(*x)) or made[-1])
    return made


def kernel_calls(stage):
    return np.count_nonzero(stage.kernels)


def run(graph, shape):
    with InferenceSession(graph, backends=["CpuAcc"]) as session:
        return session.run(None, {"x": np.ones(shape, np.float32)})


def test_channels_last_convolutions_and_their_concat_copy_nothing(stages):
    graph = Graph()
    x = graph.add_layer("Transpose", graph.add_input("x", [1, 5, 5, 8]), perm=[0, 3, 1, 2])
    branches = [graph.add_layer("Conv", x, FILTERS * factor) for factor in (1, 2)]
    joined = graph.add_layer("Concat", *branches, axis=1)
    graph.add_output(graph.add_layer("Transpose", joined, perm=[0, 2, 3, 1]), "y")
    (y,) = run(graph, [1, 5, 5, 8])
    assert (y == [8] * 8 + [16] * 8).all()
    assert (kernel_calls(stages[0]), stages[0].working_bytes) == (2, 64)


def test_an_output_in_another_layout_is_a_row_of_its_own(stages):
    graph = Graph()
    graph.add_output(graph.add_layer("Conv", graph.add_input("x", [1, 8, 5, 5]), FILTERS))
    run(graph, [1, 8, 5, 5])
    assert [isinstance(row, Transfer) for row in stages[0].rows] == [False, True]


def test_a_long_chain_needs_two_buffers(stages):
    graph = Graph()
    x = graph.add_input("x", [1, 1024])
    for _ in range(50):
        x = graph.add_layer("Softmax", x)
    graph.add_output(x)
    run(graph, [1, 1024])
    assert stages[0].working_bytes < 3 * 4096


def test_thousands_of_nested_concats_are_planned():
    graph = Graph()
    x = joined = graph.add_input("x", [1])
    for _ in range(1500):
        joined = graph.add_layer("Concat", graph.add_layer("Neg", x), joined, axis=0)
    graph.add_output(joined)
    assert run(graph, [1])[0].tolist() == [-1] * 1500 + [1]


def test_plans_share_packed_weights_and_a_close_frees_them(stages):
    graph = Graph()
    x = graph.add_input("x", ["n", 64])
    graph.add_output(graph.add_layer("MatMul", x, np.ones([64, 64], np.float32)))
    gc.disable()
    try:
        with plan_for_each_shape(), InferenceSession(graph, backends=["CpuAcc"]) as session:
            for rows in (2, 3):
                session.run(None, {"x": np.ones([rows, 64], np.float32)})
        first, second = (max(x.buffers, key=lambda buffer: buffer.size) for x in stages[-2:])
        assert first is second
        packed = weakref.ref(first.array)
        del first, second, stages[:]
        assert packed() is None
    finally:
        gc.enable()


def test_a_refusal_gives_its_reason():
    graph = Graph()
    x = graph.add_input("x", [1, 8, 5, 5])
    graph.add_output(graph.add_layer("Conv", x, graph.add_input("w", FILTERS.shape)))
    with pytest.raises(UnsupportedOperatorError, match="input 1 is not a constant"):
        InferenceSession(graph, backends=["CpuAcc"])


def test_a_small_model_cannot_make_planning_fill_the_memory():
    graph = Graph()
    x = graph.add_layer("Expand", graph.add_input("x", [1]), [1 << 15, 1 << 15, 1])
    graph.add_output(graph.add_layer("MatMul", x, np.ones([1, 1], np.float32)))
    with pytest.raises(LayertapError, match="rows; the limit is"):
        InferenceSession(graph, backends=["CpuAcc"])


@pytest.mark.parametrize("options", [{"winograd": "no"}, {"instruction_set": "mmx"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        CpuAcc(backend.BackendSettings(options=options))


@pytest.mark.parametrize("still_read", ["no", "by the product", "later", "as a view"])
def test_a_sum_takes_the_memory_of_its_residual_only_if_that_is_dead(stages, still_read):
    graph, rng = Graph(), np.random.default_rng(0)
    x, w = rng.standard_normal((50, 40), "f4"), rng.standard_normal((40, 40), "f4")
    given = graph.add_input("x", x.shape)
    residual = graph.add_layer("Abs", given)
    kept = {"later": residual}.get(still_read, given)
    if still_read == "as a view":
        kept = graph.add_layer("Slice", residual, *np.array([[3], [4], [0]]))
    product = graph.add_layer("MatMul", residual if still_read == "by the product" else given, w)
    graph.add_output(graph.add_layer("Max", graph.add_layer("Add", product, residual), kept))
    found, wanted = (
        InferenceSession(graph, backends=[name], threads=1).run(None, {"x": x})[0]
        for name in ("CpuAcc", "CpuRef")
    )
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert stages[0].working_bytes // x.nbytes == (1 if still_read == "no" else 2)
