"""Loading, unloading and closing, with the backends' hooks around them."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from layertap.errors import BackendError, InputError, ModelError, NetworkError
from layertap.pipe import IInitialiseProfilingService, IReportStructure, ProfilingOptions
from layertap.runtime import CreationOptions, Runtime, optimize
from tests.support.backends import Gate, Spy, negation
from tests.support.networks import floats, small_network
from tests.support.outside import eventually

X = {"x": floats(4)}


@pytest.fixture
def spy(runtime):
    runtime.device_spec.add_supported_backends([Spy])
    return runtime.device_spec.backend("spy")


class Kept:
    def __init__(self):
        self.batches = []
        self.write = self.batches.append

    def close(self):
        pass

    def all(self, field):
        return [item for batch in self.batches for item in getattr(batch, field)]


def test_hooks_come_in_order_and_ids_are_never_reused(runtime, load, spy):
    first = load(negation(), [Spy])
    np.testing.assert_array_equal(runtime.enqueue_workload(first, X)["y"], -X["x"])
    runtime.unload_network(first)
    assert [call for call, _ in spy.calls] == [
        "before_load_network", "create_workload", "after_load_network", "after_enqueue_workload",
        "before_unload_network", "close", "after_unload_network",
    ]  # fmt: skip
    assert load(negation(), [Spy]) != first
    for use in (runtime.unload_network, lambda gone: runtime.enqueue_workload(gone, X)):
        with pytest.raises(NetworkError, match=f"no loaded network with id {first}"):
            use(first)


@pytest.mark.parametrize("step", ["before_load_network", "create_workload", "after_load_network"])
def test_a_failed_load_leaves_nothing_behind(runtime, load, spy, step):
    runtime.profiling_service.add_sink(sink := Kept())
    spy.refusing = {step}
    with pytest.raises(BackendError, match=r"Spy .*not now"):
        load(negation(), [Spy])
    failed = spy.calls[0][1]
    assert spy.calls[-1] == ("after_unload_network", failed)
    assert (("close", failed) in spy.calls) == (step != "before_load_network")
    assert runtime.get_profiler(failed) is None
    runtime.close()
    assert sink.all("networks") == []


def test_a_refused_unload_keeps_the_network_running(runtime, load, spy):
    network = load(negation(), [Spy])
    spy.refusing = {"before_unload_network"}
    with pytest.raises(BackendError, match="Spy refused"):
        runtime.unload_network(network)
    assert runtime.enqueue_workload(network, X)["y"].shape == (4,)


@pytest.mark.parametrize("step", ["before_unload_network", "close", "after_unload_network"])
def test_close_unloads_everything_though_an_unload_fails(runtime, load, spy, step, caplog):
    networks = [load(negation(), [Spy]) for _ in range(3)]
    spy.refusing = {step}
    runtime.close()
    assert [network for call, network in spy.calls if call == "close"] == networks
    assert "not now" in caplog.text
    with pytest.raises(NetworkError, match="closed"):
        load()


def test_an_unload_waits_for_the_running_inference(runtime, load, spy):
    network, spy.during = load(negation(), [Spy]), (gate := Gate())
    with ThreadPoolExecutor() as pool:
        running = pool.submit(runtime.enqueue_workload, network, X)
        assert gate.reached.wait(60)
        unloading = pool.submit(runtime.unload_network, network)
        eventually(lambda: runtime.get_profiler(network) is None)
        assert not unloading.done()
        gate.opened.set()
        np.testing.assert_array_equal(running.result()["y"], -X["x"])
        unloading.result()
    calls = [call for call, _ in spy.calls]
    assert calls.index("after_enqueue_workload") < calls.index("close")


def test_close_waits_for_an_unload_that_is_under_way(runtime, load, spy):
    network, spy.during = load(negation(), [Spy]), (gate := Gate())
    with ThreadPoolExecutor(3) as pool:
        pool.submit(runtime.enqueue_workload, network, X)
        assert gate.reached.wait(60)
        pool.submit(runtime.unload_network, network)
        eventually(lambda: runtime.get_profiler(network) is None)
        closing = pool.submit(lambda: (runtime.close(), spy.calls[-1])[1])
        eventually(lambda: runtime._closed)
        gate.opened.set()
        assert closing.result() == ("after_unload_network", network)


def test_a_hook_cannot_wait_for_its_own_inference(runtime, load, spy):
    network = load(negation(), [Spy])
    for misuse in (runtime.close, lambda: runtime.unload_network(network)):
        spy.note = lambda *_, misuse=misuse: misuse()
        with pytest.raises(NetworkError, match="a hook or debug callback"):
            runtime.enqueue_workload(network, X)
    del spy.note
    assert runtime.enqueue_workload(network, X)["y"].shape == (4,)


def test_an_unload_frees_the_weights_even_if_a_handle_is_kept(runtime, load):
    graph = small_network()
    weights, network = weakref.ref(graph.constants["conv.1"]), load(graph)
    handle = runtime.create_working_mem_handle(network)
    runtime.execute(handle, {"x": floats(1, 3, 8, 8)})
    del graph
    runtime.unload_network(network)
    gc.collect()
    assert weights() is None
    with pytest.raises(NetworkError):
        runtime.execute(handle, {})


def test_tensor_info_by_name_and_by_binding_id(runtime, load):
    network = load()
    info = runtime.get_input_tensor_info(network, 0)
    assert info == runtime.get_input_tensor_info(network, "x")
    assert (info.name, info.shape, info.dtype) == ("x", ("batch", 3, 8, 8), np.float32)
    assert runtime.get_output_tensor_info(network, "y").shape == (None, 5)
    with pytest.raises(InputError, match="no output 1; the outputs are: 'y'"):
        runtime.get_output_tensor_info(network, 1)


def test_a_graph_must_be_optimized_first(runtime):
    with pytest.raises(ModelError, match="optimize"):
        runtime.load_network(small_network())


def test_the_service_gets_structure_and_arm_nn_s_counters():
    sink = Kept()
    with Runtime(CreationOptions(profiling=ProfilingOptions(sinks=[sink]))) as runtime:
        assert isinstance(runtime, IReportStructure)
        assert isinstance(runtime, IInitialiseProfilingService)
        before = len(runtime.device_spec.backends)
        optimized = optimize(small_network(), [Spy, "CpuRef"], runtime.device_spec)
        first, second = runtime.load_network(optimized), runtime.load_network(optimized)
        for network in (first, second, second):
            runtime.enqueue_workload(network, {"x": floats(1, 3, 8, 8)})
        runtime.get_profiler(second).disable()
        runtime.enqueue_workload(second, {"x": floats(1, 3, 8, 8)})
    totals = {}
    for sample in sink.all("counters"):
        totals[sample.counter.name] = totals.get(sample.counter.name, 0) + sample.value
    assert totals | {
        "Network loads": 2, "Network unloads": 2, "Inferences run": 4,
        "Backends registered": before + 1, "Backends unregistered": 1,
    } == totals  # fmt: skip
    conv, pool, *_ = sink.all("networks")[0].layers
    assert (conv.sources, pool.fed_by) == (("conv", "relu"), (conv.guid,))
    assert len(sink.all("unloaded")) == 2
