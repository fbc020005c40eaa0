"""`layertap.runtime.ort` beside the real onnxruntime: most tests run the same code on both."""

import json
import queue
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from layertap.errors import ConfigurationError, ExecutionError, InputError
from layertap.pipe import ProfilingOptions
from layertap.runtime import Graph, InferenceSession, ort
from layertap.runtime.backends import Backend, LayerwiseFactory
from layertap.runtime.session_parts.providers import with_device, with_options
from tests.support.pipe import Kept

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
CPU = "CPUExecutionProvider"


def model_bytes():
    nodes = [
        helper.make_node("Mul", ["x", "w"], ["y"], "scale"),
        helper.make_node("Relu", ["y"], ["z"]),
    ]
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3]) for name in "xyz"]
    weight = numpy_helper.from_array(np.float32([2, 2, 2]), "w")
    graph = helper.make_graph(
        nodes, "pair", ends[:1], ends[1:], [weight], doc_string="of the graph"
    )
    opsets = [helper.make_opsetid("", 18)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="tests")
    helper.set_model_props(model, {"character": "a\nb"})
    return model.SerializeToString()


@pytest.fixture(params=[ort, onnxruntime], ids=["ours", "theirs"])
def module(request):
    return request.param


@pytest.fixture
def session(module):
    return module.InferenceSession(path_or_bytes=model_bytes(), providers=[CPU])


def test_it_describes_the_model(session):
    ends = [*session.get_inputs(), *session.get_outputs()]
    assert [(x.name, x.type, x.shape) for x in ends] == [
        (n, "tensor(float)", ["n", 3]) for n in "xyz"
    ]
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.version) == ("tests", "pair", 2**63 - 1)
    assert (meta.graph_description, meta.custom_metadata_map) == (
        "of the graph",
        {"character": "a\nb"},
    )
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    assert session.get_overridable_initializers() == []


def test_options_have_onnxruntimes_defaults_and_enums_its_values():
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, name)(), getattr(onnxruntime, name)()
        for attribute in [
            x for x in dir(theirs) if x[0] != "_" and not callable(getattr(theirs, x))
        ]:
            value = getattr(theirs, attribute)
            assert getattr(ours, attribute) == getattr(value, "value", value), attribute
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        ours, theirs = (getattr(each, name).__members__ for each in (ort, onnxruntime))
        assert {key: int(x) for key, x in theirs.items()}.items() <= ours.items()


def test_the_usual_preamble(module, tmp_path):
    module.disable_telemetry_events()
    options = module.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = module.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("n", 2)
    options.add_initializer(
        "w", weight := module.OrtValue.ortvalue_from_numpy(np.float32([1, 2, 3]))
    )
    providers = [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]
    session = module.InferenceSession(model_bytes(), sess_options=options, providers=providers)
    assert session.get_inputs()[0].shape == [2, 3]
    assert (
        session.run(["y"], {"x": X}, module.RunOptions())[0].tolist()
        == (X * weight.numpy()).tolist()
    )
    assert module.get_available_providers()[-1] == CPU
    assert module.get_device() in ("CPU", "GPU")


def test_the_optimised_model_can_be_loaded_again(module, tmp_path):
    options = module.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    module.InferenceSession(model_bytes(), options)
    assert len(module.InferenceSession(tmp_path / "saved.onnx").run(None, {"x": X})) == 2


def test_errors_have_onnxruntimes_names(module, session, tmp_path):
    state = module.capi.onnxruntime_pybind11_state
    with pytest.raises(state.InvalidArgument):
        session.run(None, {"x": X.T.copy()})
    with pytest.raises(ValueError, match="x"):
        session.run(None, {})
    with pytest.raises(state.NoSuchFile):
        module.InferenceSession(tmp_path / "none.onnx")
    with pytest.raises(state.InvalidProtobuf):
        module.InferenceSession(b"<html>")


def test_values(module, session):
    value = module.OrtValue.ortvalue_from_numpy(given := X.copy())
    assert (value.shape(), value.data_type(), value.device_name()) == (
        [2, 3],
        "tensor(float)",
        "cpu",
    )
    assert (value.data_ptr(), value.element_type()) == (given.ctypes.data, TensorProto.FLOAT)
    value.update_inplace(-X)
    (result,) = session.run_with_ort_values(["z"], {"x": value})
    assert result.numpy().tolist() == np.maximum(-2 * X, 0).tolist()
    assert session.run(["y"], {"x": value})[0].tolist() == (-2 * X).tolist()


def test_io_binding(module, session):
    binding, given, out = session.io_binding(), X.copy(), np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, given.shape, given.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, np.float32, out.shape, out.ctypes.data)
    session.run_with_iobinding(binding)
    assert [x.tolist() for x in binding.copy_outputs_to_cpu()] == [
        np.maximum(2 * X, 0).tolist(),
        out.tolist(),
    ]
    given += 1
    binding.clear_binding_outputs()
    binding.bind_ortvalue_output(
        "y", value := module.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    )
    session.run_with_iobinding(binding)
    assert (out.tolist(), value.numpy().tolist()) == ((2 * X).tolist(), (2 * given).tolist())


def test_an_address_on_a_gpu_is_refused():
    binding = ort.InferenceSession(model_bytes()).io_binding()
    with pytest.raises(InputError, match="OpenCL"):
        binding.bind_input("x", "cuda", 0, np.float32, [2, 3], 4096)


def test_run_async(module):
    options, calls = module.SessionOptions(), queue.SimpleQueue()
    options.intra_op_num_threads = 2
    session = module.InferenceSession(model_bytes(), options)

    def callback(results, user_data, error):
        calls.put(([x.tolist() for x in results], user_data, bool(error)))

    feeds = {"x": X}, {"x": X.T.copy()}
    session.run_async(["y"], feeds[0], callback, "good")
    assert calls.get(timeout=30) == ([(2 * X).tolist()], "good", False)
    session.run_async(["y"], feeds[1], callback, "bad")
    assert calls.get(timeout=30) == ([], "bad", True)


def test_profiling_to_a_file(module, tmp_path):
    options = module.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = module.InferenceSession(model_bytes(), options)
    for _ in range(3):
        session.run(None, {"x": X})
    path = Path(session.end_profiling())
    session.run(None, {"x": X})
    events = json.loads(path.read_text())
    assert (path.parent, sum(x["name"] == "model_run" for x in events)) == (tmp_path, 3)
    assert [x["args"]["op_name"] for x in events if x["name"] == "scale_kernel_time"] == ["Mul"] * 3


def test_terminate_refuses_runs_until_it_is_cleared(module, session):
    options = module.RunOptions()
    session.run(None, {"x": X}, options)
    options.terminate = True
    with pytest.raises(module.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        session.run(None, {"x": X}, options)
    session.run(None, {"x": X})
    options.terminate = False
    assert len(session.run(None, {"x": X}, options)) == 2


@pytest.mark.parametrize("then", ["CpuAcc", "CpuRef"])
def test_terminate_stops_a_run_at_its_next_layer(then):
    options, inside = ort.RunOptions(), threading.Event()

    class Factory(LayerwiseFactory):
        def create_workload(self, layer, tensors):
            def wait(x):
                inside.set()
                while not options.terminate:
                    time.sleep(0.001)
                time.sleep(0.05)
                return x

            return wait

    class Waiting(Backend):
        name = "Waiting"

        def decline(self, layer, tensors):
            return None if layer.op == "Neg" else "it only waits"

        def create_workload_factory(self, network_id):
            return Factory()

    graph = Graph()
    graph.add_output(graph.add_layer("Exp", graph.add_layer("Neg", graph.add_input("x", [2, 3]))))
    stopper = threading.Thread(
        target=lambda: inside.wait(30) and setattr(options, "terminate", True)
    )
    with InferenceSession(graph, backends=[Waiting, then]) as session:
        stopper.start()
        with pytest.raises(ExecutionError, match="terminate"):
            session.run(None, {"x": X}, options)
        stopper.join()
        assert np.allclose(session.run(None, {"x": X})[0], np.exp(X))


def test_set_providers_keeps_the_telemetry():
    kept = Kept()
    with InferenceSession(
        model_bytes(), backends=["CpuRef"], profiling=ProfilingOptions(sinks=[kept])
    ) as session:
        session.run(None, {"x": X})
        session.set_providers(["CUDAExecutionProvider", CPU], [{"device_id": 99}, {}])
        assert session.get_providers() == [CPU]  # there is no such GPU
        session.run(None, {"x": X})
    assert [runs.plan.workloads[0].backend for runs in kept.all("inferences")] == [
        "CpuRef",
        "CpuAcc",
    ]


def test_device_id_picks_the_gpu():
    second = with_options([("CUDAExecutionProvider", {"device_id": 1})], None)
    assert with_device(second, {}) == {"GpuAcc": {"device": "gpu:1"}}
    assert with_device(second, {"gpuacc": {"device": "H100"}}) == {"gpuacc": {"device": "H100"}}
    with pytest.raises(ConfigurationError, match="device_id"):
        with_device(with_options(["CUDAExecutionProvider"], [{"device_id": -1}]), {})


SWAPPED = """
import sys
from layertap.runtime.ort.swap import stand_in
ours = stand_in()
import numpy, onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
session = onnxruntime.InferenceSession(sys.argv[1], backends=["OnnxRuntime"])
session.run(None, {"x": numpy.ones((1, 3), "f")})
import onnxruntime as again
assert again is onnxruntime is ours
print(session.profiler.statistics().layers[0].backend)
"""


def test_the_backend_reaches_the_real_one_while_we_stand_in(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(model_bytes())
    command = [sys.executable, "-c", SWAPPED, path]
    assert subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout == b"OnnxRuntime\n"
