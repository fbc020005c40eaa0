"""A network's profiler, and the debug callback."""

import numpy as np
import pytest

from layertap.errors import ConfigurationError, NetworkError
from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession
from tests.support.networks import floats, small_network
from tests.support.outside import missing

X = {"x": floats(2, 3, 8, 8)}


@pytest.fixture
def network(load):
    return load()


@pytest.fixture
def run(runtime, network):
    return lambda count: [runtime.enqueue_workload(network, X) for _ in range(count)]


def test_on_and_off_while_running(runtime, network, run):
    profiler = runtime.get_profiler(network)
    assert runtime.get_profiler(network + 1) is None
    assert profiler.statistics() is None
    run(3), profiler.disable(), run(10), profiler.enable(), run(2)
    runtime.unload_network(network)
    summary = profiler.statistics()
    assert summary.inferences == 5
    rows = [row for row in summary.layers if row.sources]
    assert [row.name for row in rows] == ["conv", "pool", "flatten", "dense", "softmax"]
    assert all(row.count == 5 and row.p50_ns <= row.p99_ns for row in rows)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_capture_takes_exactly_the_next_runs(runtime, network, run, enabled):
    profiler = runtime.get_profiler(network)
    enabled or profiler.disable()
    run(2)
    short, long = profiler.capture(3), profiler.capture(5)
    run(2)
    with pytest.raises(NetworkError, match="only 2 of 3"):
        short.statistics(timeout_s=0)
    run(9)
    assert (short.statistics().inferences, long.statistics().inferences) == (3, 5)
    first = 2 if enabled else 0
    assert np.concatenate([x.sequence for x in short.inferences()]).tolist()[0] == first
    assert profiler.statistics().inferences == (13 if enabled else 5)


def test_an_unload_ends_a_capture(runtime, network, run):
    profiler = runtime.get_profiler(network)
    early, _, late = profiler.capture(10), run(4), profiler.capture(10)
    runtime.unload_network(network)
    assert (early.statistics(60).inferences, late.statistics(60)) == (4, None)
    assert profiler.statistics().inferences == 4
    with pytest.raises(NetworkError, match="unloaded"):
        profiler.capture(1)


def test_a_network_can_start_with_its_profiler_off(runtime, load):
    runtime.enqueue_workload(network := load(profiling_enabled=False), X)
    assert runtime.get_profiler(network).statistics() is None


def test_a_runtime_without_profiling_says_so():
    with InferenceSession(small_network(), profiling=ProfilingOptions(enabled=False)) as session:
        session.run(None, X)
        assert session.profiler.statistics() is None
        with pytest.raises(ConfigurationError, match="enabled=False"):
            session.profiler.enable()


def seen_by_callback(runtime, network):
    names, seen = {x.guid: x.name for x in runtime.get_structure(network).layers}, {}
    runtime.register_debug_callback(
        network, lambda guid, slot, x: seen.update({(names[guid], slot): x})
    )
    result = runtime.enqueue_workload(network, X)["y"]
    np.testing.assert_array_equal(list(seen.values())[-1], result)
    return seen


@pytest.mark.parametrize("backend", ["CpuAcc", "GpuAcc", "OnnxRuntime"])
def test_the_callback_sees_each_layer_in_the_model_s_layout(runtime, load, backend):
    if reason := runtime.device_spec.unavailable(backend):
        missing(reason)
    reference = seen_by_callback(runtime, load(small_network(), ["CpuRef"]))
    seen = seen_by_callback(runtime, load(small_network(), [backend]))
    assert reference["conv", 0].shape == (2, 8, 8, 8)
    if backend == "OnnxRuntime":  # one PreCompiled layer
        reference = {("conv", 0): reference["softmax", 0]}
    assert list(seen) == list(reference)
    for key, tensor in seen.items():
        np.testing.assert_allclose(tensor, reference[key], atol=1e-4)
        assert not tensor.flags.writeable


def test_the_callback_can_be_removed_and_cannot_deadlock(runtime, network, run):
    for misuse in (lambda *_: run(1), lambda *_: runtime.unload_network(network)):
        runtime.register_debug_callback(network, misuse)
        with pytest.raises(NetworkError, match="debug callback"):
            run(1)
    runtime.register_debug_callback(network, None)
    assert run(1)[0]["y"].shape == (2, 5)
