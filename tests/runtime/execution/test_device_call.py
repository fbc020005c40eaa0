"""A call that takes the short way on a device is checked, run and recorded like any other."""

import threading
from unittest import mock

import numpy as np
import pytest
from opentelemetry import trace

from layertap.errors import ExecutionError, InputError
from layertap.pipe import ProfilingOptions
from layertap.pipe.model import facts
from layertap.runtime.execution.working_memory import WorkingMemHandle
from tests.support.networks import floats, parsed
from tests.support.opencl import gpu_session

MODEL = """picks (float[n,8] x, int64[1] i) => (float[?,?] picked, float[?,?] negated) {
    negated = Neg (x)  picked = Gather <axis = 1> (x, i)
}"""


class Kept:
    symbolic_plans = True

    def __init__(self):
        self.blocks = []

    def write(self, batch):
        self.blocks += batch.inferences

    def close(self):
        pass


@pytest.fixture(scope="module")
def opened():
    """A session that is past the dense sampling of its start, and what it records."""
    kept = Kept()
    with gpu_session(parsed(MODEL), ProfilingOptions(sinks=[kept]), sample_every=4096) as session:
        for _ in range(300):
            session.run(None, feed_of(4))
        yield session, kept


@pytest.fixture
def session(opened):
    opened[0].run(None, feed_of(4))
    opened[0].runtime.profiling_service.flush()
    opened[1].blocks.clear()
    return opened[0]


def feed_of(rows, index=2):
    return {"x": floats(rows, 8), "i": np.array([index])}


def only_the_short_way():
    return mock.patch.object(WorkingMemHandle, "_infer", side_effect=AssertionError)


def test_new_sizes_and_a_failure_are_run_and_recorded(session, opened):
    with only_the_short_way():
        for rows in (4, 5, 3):
            picked, negated = session.run(None, feed := feed_of(rows))
            assert np.array_equal(picked, feed["x"][:, 2:3]) and np.array_equal(negated, -feed["x"])
        with pytest.raises(ExecutionError, match="index is outside"):
            session.run(None, feed_of(6, index=8))
    session.runtime.profiling_service.flush()
    blocks = opened[1].blocks
    assert [x.sizes(i) for x in blocks for i in range(len(x))] == [{"n": n} for n in (4, 5, 3, 6)]
    assert (np.diff(np.concatenate([x.sequence for x in blocks])) == 1).all()
    assert [list(x.errors.values()) for x in blocks if x.errors] == [["ExecutionError"]]
    for runs in blocks:
        assert (runs.layer_ns < 0).all() and not runs.facts[facts.SAMPLED].any()
        assert (runs.facts[facts.INPUTS] > 0).all()
        assert (runs.facts[facts.INPUTS] < runs.duration_ns).all()


def test_the_callers_thread_and_span_are_recorded(session, opened):
    span = trace.NonRecordingSpan(trace.SpanContext(0x1234, 0x56, False, trace.TraceFlags(1)))
    with only_the_short_way(), trace.use_span(span):
        session.run(None, feed_of(4))
    session.runtime.profiling_service.flush()
    (runs,) = opened[1].blocks
    assert runs.thread_id.tolist() == [threading.get_native_id()]
    ids = (int.from_bytes(x.tobytes()) for x in (runs.trace_id, runs.parent_span_id))
    assert (*ids, runs.trace_flags[0]) == (0x1234, 0x56, 1)


def test_device_arrays_are_written_and_the_other_outputs_made(session):
    gpu, feed = session.runtime.device_spec.backend("GpuAcc"), feed_of(5)
    inputs, into = feed | {"x": gpu.to_device(feed["x"])}, {"negated": gpu.empty((5, 8))}
    with only_the_short_way():
        results = session.runtime.enqueue_workload(session.network_id, inputs, into)
    assert results["negated"] is into["negated"]
    assert np.array_equal(gpu.to_host(into["negated"]), -feed["x"])
    assert np.array_equal(results["picked"], feed["x"][:, 2:3])


def test_what_needs_converting_is_converted(session):
    x = floats(8, 4).T
    for given in (x, x.astype(np.float64, order="C"), x.tolist()):
        assert np.array_equal(session.run(None, feed_of(4) | {"x": given})[1], -x)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "message"),
    [
        ("negated", (3, 8), np.float32, "has shape"),
        ("negated", (4, 8), np.float16, "is float16"),
        ("other", (4, 8), np.float32, "no output 'other'"),
        ("x", (4, 7), np.float32, "has shape"),
        ("x", (4, 8), np.int32, "is int32"),
    ],
)
def test_a_wrong_array_is_refused(session, name, shape, dtype, message):
    given = {name: session.runtime.device_spec.backend("GpuAcc").empty(shape, dtype)}
    arrays = (feed_of(4) | given, None) if name == "x" else (feed_of(4), given)
    with pytest.raises(InputError, match=message):
        session.runtime.enqueue_workload(session.network_id, *arrays)


def test_a_capture_times_the_next_call(session):
    capture = session.profiler.capture(1)
    session.run(None, feed_of(4))
    assert (capture.inferences(60)[0].layer_ns >= 0).all()
