"""Whole networks: alone on the device, shared with the processor, and with device arrays."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from benchmarks.models import MODELS
from layertap.errors import InputError
from layertap.runtime.backends.gpu_acc import GpuAcc
from tests.support.networks import assert_close, by_onnxruntime, floats
from tests.support.opencl import Net, dense_net, gpu_session, load


def test_mobilenet_runs_on_the_device_alone(gpu):
    model, feed = MODELS["mobilenetv2"](), {"input": floats(1, 3, 224, 224)}
    with gpu_session(model) as session:
        assert_close(session.run(None, feed), by_onnxruntime(onnx.load_from_string(model), feed))
        launches = session.runtime.device_spec.backend("GpuAcc").context.totals.launches
    # 52 convolutions, the pool, the classifier and the input's layout; split-K may add a few.
    assert 55 <= launches <= 65


def test_fast_math_stays_within_its_tolerance():
    net = dense_net(100, 300, 70)
    with gpu_session(net, fast_math=True) as session:
        assert_close(session.run(None, net.feed), net.expected(), 1e-2)


def test_a_network_split_between_the_device_and_the_processor(gpu):
    net = Net()
    x = net.add_layer("Conv", net.random(2, 3, 9, 9), net.weights(6, 3, 3, 3), name="first")
    y = net.add_layer("Softplus", x, name="foreign")
    y = net.add_layer("Conv", y, net.weights(6, 6, 1, 1), name="second")
    net.giving(net.add_layer("Add", y, x), x)
    with gpu_session(net, backends=["GpuAcc", "CpuAcc"]) as session:
        assert_close(session.run(None, net.feed), net.expected())
        rows = {row.name: row for row in session.profiler.statistics().layers}
    order = [rows[name].backend for name in ("first", "foreign", "second")]
    assert order == ["GpuAcc", "CpuAcc", "GpuAcc"]
    assert "Softplus" in rows["foreign"].fallbacks[0].reason


def test_device_arrays_in_and_out_move_nothing_over_the_bus(gpu):
    net, backend = dense_net(), gpu.backend
    network, name = load(gpu.runtime, net), net.outputs[0].name
    # The second of two, so that the array starts inside its buffer.
    x = backend.to_device(np.asfortranarray([net.feed["x0"] * 0, net.feed["x0"]], ">f4"))[1]
    out, totals = backend.empty((2, 36, 24))[1], backend.context.totals
    before = totals.bytes_to_device, totals.bytes_from_device
    assert gpu.runtime.enqueue_workload(network, {"x0": x}, {name: out})[name] is out
    assert (totals.bytes_to_device, totals.bytes_from_device) == before
    assert_close([backend.to_host(out)], net.expected())


def test_a_device_array_reaches_a_layer_on_the_processor(gpu):
    net = Net()
    net.giving(net.add_layer("Softplus", net.random(5)))
    network = load(gpu.runtime, net, ["GpuAcc", "CpuRef"])
    results = gpu.runtime.enqueue_workload(network, {"x0": gpu.backend.to_device(net.feed["x0"])})
    assert_close(results.values(), net.expected())


def test_a_device_array_that_cannot_be_used_is_refused(gpu):
    network = load(gpu.runtime, dense_net())
    with pytest.raises(InputError, match="'x0' is in another OpenCL context"):
        gpu.runtime.enqueue_workload(network, {"x0": GpuAcc().empty((24, 40))})
    with pytest.raises(InputError, match="'x0' must lie in C order"):
        gpu.runtime.enqueue_workload(network, {"x0": gpu.backend.empty((40, 24)).T})


def test_handles_run_at_once_each_in_its_own_memory(gpu):
    net = dense_net()
    network, (expected,) = load(gpu.runtime, net), net.expected()

    def work(factor):
        handle = gpu.runtime.create_working_mem_handle(network)
        for _ in range(50):
            results = gpu.runtime.execute(handle, {"x0": net.feed["x0"] * factor})
            assert_close(results.values(), [expected * factor])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [1.0, -2.0, 3.0, -4.0]))


def test_plans_share_weights_and_a_long_chain_reuses_its_memory(gpu):
    net = Net()
    x = net.add_layer("MatMul", net.add_input("x", ["rows", 512]), net.weights(512, 512))
    for _ in range(100):
        x = net.add_layer("Neg", x)
    network, memory = load(gpu.runtime, net.giving(x)), gpu.backend.context.memory
    before = memory.used_bytes
    gpu.runtime.enqueue_workload(network, {"x": floats(16, 512)})
    assert 0 < memory.used_bytes - before < 12 * 16 * 512 * 4
