"""The layers after a size that the data decide stay on CpuAcc, in few plans and in one profile."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest

from layertap.errors import ExecutionError
from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession, load_model, ort
from layertap.runtime.backends.cpu_acc import CpuAcc
from layertap.runtime.backends.onnx_runtime import OnnxRuntime
from layertap.runtime.graph.sizes import NumberNeeded
from layertap.runtime.planning import planner
from tests.support.changing_sizes import plans_made
from tests.support.guard_pages import guard_pages
from tests.support.networks import assert_close, by_onnxruntime, floats, parsed
from tests.support.pipe import Kept


def selection():
    text = """g (float[n,8] x, float limit) => (float[?,4] y, float[n,8] early, int64[2] shape) {
        early = Neg (x)  first = Gather <axis = 1> (x, zero)  keep = Greater (first, limit)
        at = NonZero (keep)  rows = Squeeze (at, axes)  picked = Gather (early, rows)
        y = MatMul (picked, w)  shape = Shape (y) }"""

    def feed(rng):
        limit = np.array(rng.choice([-9, -1, 0, 1, 9]), np.float32)
        return {"x": rng.standard_normal((rng.integers(1, 60), 8), "f"), "limit": limit}

    return parsed(text, zero=0, axes=[0], w=floats(8, 4)), feed


def durations():
    """As in a speech synthesiser. The last Reshape needs a size from before the cut."""
    text = """g (float[1,4,n] x, int64[n] ticks) => (float[?,?,?] y) {
        total = ReduceSum <keepdims = 0> (ticks)  frames = Range (zero, total, one)
        f = Cast <to = 1> (frames)  sines = Sin (f)  column = Unsqueeze (x, last)
        spread = Mul (column, sines)  count = Shape <start = 2> (x)
        wanted = Concat <axis = 0> (count, rest)  swapped = Transpose <perm = [2,1,0,3]> (spread)
        flat = Reshape (swapped, wanted)  y = Conv <pads = [1, 1]> (flat, w) }"""

    def feed(rng):
        count = rng.integers(1, 12)
        return {"x": rng.standard_normal((1, 4, count), "f"), "ticks": rng.integers(1, 9, count)}

    return parsed(text, zero=0, one=1, last=[3], rest=[4, -1], w=floats(2, 4, 3)), feed


def window():
    text = """g (float[50,3] x, int64[1] start, int64[1] end) => (float[?,3] y) {
        part = Slice (x, start, end)  y = Tanh (part) }"""

    def feed(rng):
        start, end = rng.choice([*range(-55, 55), -(2**63), 2**63 - 1], (2, 1))
        return {"x": floats(50, 3), "start": start, "end": end}

    return parsed(text), feed


def twice():
    text = """g (float[n] x) => (float[?] y) {
        a = Greater (x, zero)  b = Compress (x, a)  c = Log (b)
        d = Less (c, zero)  e = Compress (c, d)  y = Exp (e) }"""
    return parsed(text, zero=np.float32(0)), lambda rng: {
        "x": rng.standard_normal(rng.integers(0, 40), "f")
    }


NETWORKS = [selection, durations, window, twice]


def run_and_compare(session, model, feed, count):
    rng = np.random.default_rng(0)
    for given in [feed(rng) for _ in range(count)]:
        assert_close(session.run(None, given), by_onnxruntime(model, given))


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("guarded", [None, False, True])
def test_results_are_right_and_only_a_selection_is_on_numpy(network, guarded):
    model, feed = network()
    memory = nullcontext() if guarded is None else guard_pages(at_end=guarded)
    with memory, plans_made() as plans, InferenceSession(model, threads=1) as session:
        plans.clear()
        run_and_compare(session, model, feed, 100)
        found = session.profiler.statistics()
    assert len(plans) <= 24
    assert found.inferences == 100
    on_numpy = {x.op for x in found.layers if x.backend == "CpuRef"}
    assert on_numpy <= {"NonZero", "Compress", "MemCopy"}


def test_the_sequels_are_planned_at_load():
    model, _ = durations()
    with InferenceSession(model, threads=1) as session, plans_made() as plans:
        session.run(None, {"x": floats(1, 4, 30), "ticks": np.full(30, 5)})
    assert not plans


def test_a_sequel_may_need_a_backend_that_takes_no_symbols():
    text = """g (float[99] x, int64[1] end) => (float[?] y) {
        part = Slice (x, zero, end)  y = Tanh (part) }"""
    model, x = parsed(text, zero=[0]), floats(99)
    with (
        patch.object(CpuAcc, "decline", lambda *_: "for the test"),
        patch.object(OnnxRuntime, "_takes_symbols", False),
        plans_made() as plans,
        InferenceSession(model, backends=["CpuAcc", "OnnxRuntime"]) as session,
    ):
        for end in range(2, 30):
            assert_close(session.run(None, {"x": x, "end": np.array([end])}), [np.tanh(x[:end])])
    assert len(plans) <= 1 + planner.MAX_FIXED_SEQUELS


def test_an_inference_has_the_rows_and_costs_of_all_its_legs():
    (model, _), kept = selection(), Kept()
    x = np.arange(80, dtype=np.float32).reshape(10, 8)
    with InferenceSession(model, threads=1, profiling=ProfilingOptions(sinks=[kept])) as session:
        for limit in (10, 30, 100, 50):
            session.run(None, {"x": x, "limit": np.array(limit, np.float32)})
        found = session.profiler.statistics()
    assert sum(found.overhead_ns.values()) + sum(x.total_ns for x in found.layers) == found.total_ns
    assert found.overhead_ns["planning"] > 0
    shapes = {}
    for block in kept.all("inferences"):
        ops = [row.layer.op for row in block.plan.workloads]
        assert ops.index("Neg") < ops.index("NonZero") < ops.index("MatMul")
        product = block.plan.workloads[ops.index("MatMul")]
        shapes |= dict.fromkeys(block.sequence.tolist(), (product.output_shapes, product.flops))
        assert (block.layer_ns >= 0).all() and (np.diff(block.layer_start_ns) >= 0).all()
    assert [shapes[i] for i in range(4)] == [(((n, 4),), 64 * n) for n in (8, 6, 0, 3)]


def test_sizes_that_make_no_sense_fail_their_layer_and_harm_no_later_call():
    text = "g (float[n] x, int64[2] s) => (float[?,?] y) { r = Reshape (x, s)  y = Relu (r) }"
    kept, x = Kept(), floats(12)
    with InferenceSession(parsed(text), profiling=ProfilingOptions(sinks=[kept])) as session:
        with pytest.raises(ExecutionError, match="Reshape"):
            session.run(None, {"x": x, "s": np.array([5, 5])})
        assert session.run(None, {"x": x, "s": np.array([3, 4])})[0].shape == (3, 4)
    failed, good = sorted(kept.all("inferences"), key=lambda block: block.sequence[0])
    assert list(failed.errors.values()) == ["ExecutionError"]
    assert {row.backend for row in good.plan.workloads} == {"CpuAcc"}


def test_a_sequel_that_needs_numbers_is_not_planned_for_every_shape(monkeypatch):
    def refuse(*_):
        raise NumberNeeded("for the test")

    monkeypatch.setattr(planner.Planner, "_over_symbols", refuse)
    text = """g (float[99] x, int64[1] end) => (float[?] y) {
        part = Slice (x, zero, end)  y = Tanh (part) }"""
    x = floats(99)
    with plans_made() as plans, InferenceSession(parsed(text, zero=[0])) as session:
        for end in range(2, 99):
            assert_close(session.run(None, {"x": x, "end": np.array([end])}), [np.tanh(x[:end])])
    assert len(plans) == 1 + planner.MAX_FIXED_SEQUELS


def test_past_the_limit_on_cuts_the_rest_runs_all_the_same(monkeypatch):
    monkeypatch.setattr(planner, "MAX_SEQUELS", 1)
    model, feed = twice()
    with InferenceSession(model, threads=1) as session:
        run_and_compare(session, model, feed, 10)
        backends = {x.op: x.backend for x in session.profiler.statistics().layers}
    assert (backends["Log"], backends["Exp"]) == ("CpuAcc", "CpuRef")


def test_the_callers_arrays_and_the_debug_callback_work_across_a_cut(runtime, load):
    model, _ = selection()
    feed = {"x": floats(6, 8), "limit": np.array(-99, np.float32)}
    network, seen, into = load(load_model(model)), [], np.empty((6, 4), np.float32)
    for callback in (None, lambda *given: seen.append(given[2].shape)):
        runtime.register_debug_callback(network, callback)
        into[:] = 0
        runtime.enqueue_workload(network, feed, {"y": into})
        assert_close([into], by_onnxruntime(model, feed)[:1])
    assert (6, 4) in seen


def test_a_run_with_a_sequel_can_be_stopped():
    model, feed = twice()
    session, options = ort.InferenceSession(model.SerializeToString()), ort.RunOptions()
    given = feed(np.random.default_rng(0))
    assert_close(session.run(None, given, options), by_onnxruntime(model, given))
    options.terminate = True
    with pytest.raises(ExecutionError, match="stopped"):
        session.run(None, given, options)
