"""InferenceSession takes onnxruntime's calls."""

import subprocess
import sys
import threading

import numpy as np
import onnxruntime
import pytest

from layertap.errors import BackendError, ConfigurationError, InputError, NetworkError
from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession, NetworkProperties, Runtime
from tests.support.networks import floats, parsed
from tests.support.outside import eventually

TEXT = "g (float[n,4] x, int64[n] i) => (float[n,4] a, int64[n] b) { a = Relu (x)  b = Neg (i) }"
FEEDS = {"x": floats(2, 4), "i": np.arange(2)}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "m.onnx").write_bytes(parsed(TEXT).SerializeToString())
    return str(tmp_path / "m.onnx")


def test_a_program_for_onnxruntime_runs_unchanged(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    ours, theirs = (
        kind(path, options, providers=onnxruntime.get_available_providers())
        for kind in (InferenceSession, onnxruntime.InferenceSession)
    )
    for names in (None, [], ["b"], ["b", "a"]):
        np.testing.assert_equal(ours.run(names, FEEDS), theirs.run(names, FEEDS))
    for ends in ("get_inputs", "get_outputs"):
        mine, other = (
            [(x.name, x.type, list(x.shape)) for x in getattr(s, ends)()] for s in (ours, theirs)
        )
        assert mine == other
    assert ours.runtime.device_spec.backend("CpuAcc").settings.threads == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backends": ["CpuFast"]}, BackendError, "no backend 'CpuFast'; try CpuAcc"),
        ({"backends": []}, ConfigurationError, "empty"),
        ({"threads": 0}, ConfigurationError, "threads"),
        ({"threads": "2"}, ConfigurationError, "threads must be a whole number"),
        ({"threads": 1.5}, ConfigurationError, "threads must be a whole number"),
        ({"profiling": False}, ConfigurationError, "must be a ProfilingOptions, not False"),
        ({"sess_options": ["CpuRef"]}, ConfigurationError, "as backends="),
        ({"name": 3}, ConfigurationError, "name must be a str"),
        ({"backend_options": {"CpuRef": "fast"}}, ConfigurationError, "must be a Mapping"),
        ({"backend_options": {"cpuref": {"fast": 1}}}, ConfigurationError, "no option 'fast'"),
    ],
)
def test_wrong_options_are_named_and_leave_no_thread(path, options, error, message):
    before = set(threading.enumerate())
    with pytest.raises(error, match=message):
        InferenceSession(path, **options)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.profiler.capture(2.5), "whole number"),
        (lambda s: s.runtime.import_inputs(s.network_id, FEEDS, "dma_buf"), "MemorySource"),
        (lambda s: s.runtime.execute(s.network_id, FEEDS), "must be a WorkingMemHandle"),
        (lambda s: s.runtime.register_debug_callback(s.network_id, True), "callable"),
        (lambda s: s.runtime.enqueue_workload(s.network_id, FEEDS, FEEDS["x"]), "in a dict"),
        (lambda s: NetworkProperties(input_source="undefined"), "MemorySource"),
        (lambda s: Runtime(ProfilingOptions()), "must be a CreationOptions"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_refused_and_spoils_nothing(path, mistake, message):
    with InferenceSession(path, backends=["CpuRef"]) as session:
        with pytest.raises((ConfigurationError, InputError, NetworkError), match=message):
            mistake(session)
        assert session.run(["b"], FEEDS)[0].tolist() == [0, -1]


def test_names_in_any_case_and_use_after_close(path):
    with InferenceSession(path, backends=["cpuref", " CPUACC"]) as session:
        with pytest.raises(InputError, match="no output 'c'"):
            session.run(["c"], FEEDS)
        session.run(None, FEEDS)
    assert {row.backend for row in session.profiler.statistics().layers} == {"CpuRef"}
    with pytest.raises(NetworkError):
        session.run(None, FEEDS)


def test_a_dropped_session_closes_itself(path):
    before = set(threading.enumerate())
    InferenceSession(path, backends=["CpuRef"]).run(None, FEEDS)
    eventually(lambda: set(threading.enumerate()) <= before)


def test_onnxruntime_is_not_imported(path):
    program = f"""
import sys
from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession, NetworkProperties, Runtime
InferenceSession({path!r}).run(None, {{"x": [[1.0] * 4], "i": [1]}})
sys.exit("onnxruntime" in sys.modules)"""
    subprocess.run([sys.executable, "-c", program], check=True)
