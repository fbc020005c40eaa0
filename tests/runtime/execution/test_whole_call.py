"""The time that is in no layer is in the inference, under its name.

Each test slows one part by a sleep far longer than anything else that it does.
"""

import threading
import time

import numpy as np
import pytest

from layertap.pipe import ProfilingOptions
from layertap.pipe.model import NOT_MEASURED
from layertap.runtime import Graph, InferenceSession
from layertap.runtime.backends import BackendContext
from layertap.runtime.backends.cpu_acc import CpuAcc, runner
from layertap.runtime.planning import cache
from tests.support.changing_sizes import plan_for_each_shape
from tests.support.pipe import Kept

PAUSE_NS = 150_000_000
X = np.ones((2, 3), np.float32)


def pause():
    time.sleep(PAUSE_NS / 1e9)


def slowed(function):
    return lambda *given, **options: (function(*given, **options), pause())[0]


def network(with_fallback=False):
    graph = Graph("net")
    x = graph.add_layer("Neg", graph.add_input("x", ["n", 3]), name="first")
    if with_fallback:
        x = graph.add_layer("Hardmax", x, name="on numpy")
    graph.add_output(graph.add_layer("Exp", x, name="last"))
    return graph


def slow_parts(session, x=X):
    """The parts of one call, layers included, that took at least the pause."""
    session.profiler.reset()
    session.run(None, {"x": x})
    found = session.profiler.statistics()
    parts = {**found.overhead_ns, **{row.name: row.total_ns for row in found.layers}}
    assert sum(parts.values()) == found.total_ns
    return {name: ns // PAUSE_NS for name, ns in parts.items() if ns >= PAUSE_NS}


@pytest.fixture
def session():
    with InferenceSession(network(), threads=1) as made:
        made.run(None, {"x": X})
        yield made


def test_converting_is_inputs(session):
    class Lazy:
        def __array__(self, dtype=None, copy=None):
            pause()
            return X

    assert list(slow_parts(session, Lazy())) == ["inputs"]


def test_a_new_plan_is_planning(monkeypatch):
    with plan_for_each_shape(), InferenceSession(network(), threads=1) as session:
        session.run(None, {"x": np.ones((7, 3), np.float32)})  # so that no kernel is compiled below
        monkeypatch.setattr(cache.PlanCache, "get", slowed(cache.PlanCache.get))
        assert list(slow_parts(session, np.ones((5, 3), np.float32))) == ["planning"]
        assert session.profiler.statistics().overhead_ns["planning"] >= PAUSE_NS
        session.profiler.reset()
        session.run(None, {"x": np.ones((5, 3), np.float32)})
        assert session.profiler.statistics().overhead_ns["planning"] == 0


def test_the_wait_after_each_native_stage_is_resume_and_in_no_row(monkeypatch):
    with InferenceSession(network(with_fallback=True), threads=1) as session:
        session.run(None, {"x": X})
        monkeypatch.setattr(runner.CpuRunner, "run", slowed(runner.CpuRunner.run))
        ((name, pauses),) = slow_parts(session).items()
    assert (name, pauses >= 2) == ("resume", True)


def test_a_busy_thread_delays_a_repeated_call_in_resume():
    graph = Graph("net")
    graph.add_output(graph.add_layer("Exp", graph.add_input("x", [1 << 20])))
    feed, stop = {"x": np.zeros(1 << 20, np.float32)}, []

    def spin():
        while not stop:
            pass

    with InferenceSession(graph, threads=1) as session:
        session.run(None, feed)
        thread = threading.Thread(target=spin)
        thread.start()
        for _ in range(30):
            session.run(None, feed)
        stop.append(True)
        thread.join()
        assert session.profiler.statistics().overhead_ns["resume"] > 10_000_000


def test_a_backends_hook_is_other(monkeypatch):
    class Slow(BackendContext):
        def after_enqueue_workload(self, network_id):
            pause()

    monkeypatch.setattr(CpuAcc, "create_context", lambda self: Slow())
    with InferenceSession(network(), threads=1) as session:
        session.run(None, {"x": X})
        assert list(slow_parts(session)) == ["other"]


def test_the_wait_for_a_turn_stays_apart():
    kept = Kept()
    with InferenceSession(network(), profiling=ProfilingOptions(sinks=[kept])) as session:
        session.run(None, {"x": X})
        with session._first_handle._turn:
            caller = threading.Thread(target=session.run, args=(None, {"x": X}))
            caller.start()
            while not session._first_handle._queue.locked():
                time.sleep(0.001)
            pause()
        caller.join()
    assert kept.column("wait_ns")[1] >= PAUSE_NS > kept.column("duration_ns")[1]
    assert NOT_MEASURED not in kept.column("wait_ns")
