"""The times that rows get, by either clock, and when a batch goes through in slices."""

import time

import numpy as np
import pytest

from layertap.pipe.model import now_ns
from layertap.runtime import Graph, InferenceSession
from layertap.runtime.backends.cpu_acc import batch_slicing, runner, stage
from layertap.runtime.execution.bound_sizes import BoundSizes
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case


def network(seed):
    """With a residual, a Concat, a squeeze of the channels, and a tensor that is wanted midway."""
    case = Case(seed)
    case.special = False
    x = case.tensor([case.pick(2, 7, 35), 16, 12, 12])
    early = case.node("Relu", case.node("Conv", x, case.weights(16, 16, 3, 3), pads=[1] * 4))
    y = case.node(
        "Add", case.node("Conv", early, case.weights(16, 1, 3, 3), pads=[1] * 4, group=16), x
    )
    y = case.node("Mul", y, case.node("Sigmoid", case.node("GlobalAveragePool", y)))
    y = case.node("Add", y, case.weights(*case.pick([16, 1, 1], [1, 1, 12, 1])))
    y = case.node("MaxPool", case.node("Concat", y, early, axis=1), kernel_shape=[2, 2])
    case.outputs = [case.node("Softmax", y, axis=0), early]
    return case


@pytest.fixture
def runs(monkeypatch):
    """For each run: its stage, and its stamps between the times before and after."""
    seen, run = [], runner.CpuRunner.run

    def watched(self, *arguments):
        before, results = now_ns(), run(self, *arguments)
        seen.append((self._stage, [before, *self._stamps, now_ns()]))
        return results

    monkeypatch.setattr(runner.CpuRunner, "run", watched)
    monkeypatch.setattr(runner.CpuRunner, "native_entry", lambda self: None)
    return seen


@pytest.mark.parametrize("seed", range(6))
def test_a_batch_in_slices_gives_the_same_result_and_one_time_a_row(seed, runs, monkeypatch):
    monkeypatch.setattr(batch_slicing, "CACHED_BYTES", 30_000)
    case = network(seed)
    for sliced in (True, False):
        options = {"CpuAcc": {"slice_batches": sliced}}
        with (
            guard_pages(at_end=True),
            InferenceSession(case.model(), backend_options=options) as session,
        ):
            case.check(session.run(None, case.feed))
    (in_slices, times), (whole, _) = runs
    assert len(in_slices.kernels) > len(whole.kernels)
    assert times == sorted(times)


@pytest.mark.parametrize("cycles", {False, stage.has_steady_cycle_counter()})
def test_the_time_goes_to_the_row_that_took_it(cycles, runs, monkeypatch):
    monkeypatch.setattr(stage, "has_steady_cycle_counter", lambda: cycles)
    case = Case(0)
    x = case.node("Neg", case.given(case.values([1, 1])))
    x = case.node("Exp", case.node("Expand", x, case.constant([1000, 1000])))
    case.outputs = [
        case.node("Neg", case.node("Slice", x, case.constant([0, 0]), case.constant([1, 1])))
    ]
    with InferenceSession(case.model(), threads=1) as session:
        for _ in range(9):
            session.run(None, case.feed)
    gaps = np.diff([times for _, times in runs])
    assert gaps.min() >= 0
    assert np.median(gaps[:, 2] / gaps.sum(axis=1)) > 0.5


@pytest.mark.parametrize("owner, step", [(runner.CpuRunner, "run"), (BoundSizes, "bind")])
def test_setting_up_a_run_is_charged_to_no_layer_nor_to_the_inputs(owner, step, monkeypatch):
    original = getattr(owner, step)

    def delayed(*arguments):
        time.sleep(0.05)
        return original(*arguments)

    graph = Graph()
    graph.add_output(graph.add_layer("Softmax", graph.add_input("x", ["length"])))
    monkeypatch.setattr(runner.CpuRunner, "native_entry", lambda self: None)
    with InferenceSession(graph, threads=1) as session:
        monkeypatch.setattr(owner, step, delayed)
        for length in range(2, 12):
            session.run(None, {"x": np.ones(length, np.float32)})
        found = session.profiler.statistics()
    assert found.layers[0].total_ns + found.overhead_ns["inputs"] < found.overhead_ns["other"] / 2
