"""A call like the one before it runs in native code. Only its speed may differ."""

import gc
import signal
import sys
import threading
import time

import numpy as np
import pytest
from opentelemetry import trace

from layertap.errors import ExecutionError, InputError, NetworkError
from layertap.pipe import ProfilingOptions
from layertap.pipe.model import now_ns
from layertap.runtime import Graph, InferenceSession
from layertap.runtime.backends.cpu_acc import stage
from layertap.runtime.backends.cpu_ref import KERNELS
from layertap.runtime.execution.executor import Executor
from layertap.runtime.ort import RunOptions
from tests.support.pipe import Kept


def network():
    """Inputs and outputs in another order than the stage's, and an input that nothing reads."""
    graph = Graph("pair")
    graph.add_input("unread", [1], np.int32)
    index, x = graph.add_input("index", [2], np.int64), graph.add_input("x", ["n", 3], np.float32)
    negated = graph.add_layer("Neg", x, name="negate")
    graph.add_output(graph.add_layer("Gather", negated, index, name="pick"))
    graph.add_output(negated)
    return graph


def feed(rows=4):
    x = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3)
    return {"x": x, "index": np.array([1, 0]), "unread": np.zeros(1, np.int32)}


def check(results, given):
    x = np.asarray(given["x"])
    assert [a.tolist() for a in results] == [(-x[[1, 0]]).tolist(), (-x).tolist()]


@pytest.fixture
def walks(monkeypatch):
    """Grows by one for each call that goes through Python."""
    seen, walk = [], Executor.walk
    monkeypatch.setattr(Executor, "walk", lambda *given: seen.append(1) or walk(*given))
    return seen


@pytest.fixture
def kept():
    return Kept()


@pytest.fixture
def session(kept):
    with InferenceSession(network(), threads=1, profiling=ProfilingOptions(sinks=[kept])) as made:
        yield made


@pytest.mark.parametrize("cycles", {False, stage.has_steady_cycle_counter()})
def test_repeats_skip_python_and_are_recorded_on_the_callers_clock(
    cycles, walks, kept, monkeypatch
):
    monkeypatch.setattr(stage, "has_steady_cycle_counter", lambda: cycles)
    given, marks = feed(), []
    with InferenceSession(
        network(), threads=1, profiling=ProfilingOptions(sinks=[kept])
    ) as session:
        for _ in range(2000):
            before, results = now_ns(), session.run(None, given)
            marks.append((before, now_ns()))
            check(results, given)
    assert len(walks) < 20  # the first, and any that followed an import on another thread
    assert kept.column("sequence") == list(range(2000))
    assert kept.total("Inferences run") == 2000
    assert set(kept.column("thread_id")) == {threading.get_native_id()}
    before, after = np.array(marks).T
    start, end = (np.array(kept.column(name)) for name in ("start_ns", "end_ns"))
    assert (before - 3000 <= start).all()
    assert (end <= after + 3000).all()
    rows, starts = (np.array(kept.column(name)) for name in ("layer_ns", "layer_start_ns"))
    assert (rows >= 0).all()
    assert (start <= starts[:, 0]).all()
    assert (starts[:, -1] + rows[:, -1] <= end).all()
    assert 1 < np.count_nonzero(np.array(kept.column("cpu_ns")) >= 0) < 1000


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        lambda x: np.repeat(x, 2, axis=1)[:, ::2],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        lambda x: x.tolist(),
        lambda x: x[:2] + 5,
        np.ma.masked_array,
    ],
)
def test_any_other_array_takes_the_ordinary_way(session, change):
    given = feed()
    for each in (given, given, given | {"x": change(given["x"])}, given):
        check(session.run(None, each), each)


@pytest.mark.parametrize(
    "bad",
    [
        feed() | {"extra": np.zeros(1)},
        {"y" if name == "x" else name: value for name, value in feed().items()},
        feed() | {"x": np.zeros((4, 3, 1), np.float32)},
        feed() | {"x": np.zeros((4, 4), np.float32)},
        feed() | {"unread": np.zeros(2, np.int32)},
        list(feed().values()),
        None,
    ],
)
def test_a_bad_feed_is_refused_after_a_good_one(session, bad):
    session.run(None, feed())
    with pytest.raises(InputError):
        session.run(None, bad)


def test_a_failure_is_raised_and_counted_once(session, kept):
    session.run(None, feed())
    with pytest.raises(ExecutionError, match="pick"):
        session.run(None, feed() | {"index": np.array([1, 99])})
    check(session.run(None, feed()), feed())
    session.close()
    assert (kept.count, kept.total("Inferences run")) == (3, 3)
    assert [dict(runs.errors) for runs in kept.all("inferences") if runs.errors] != []
    assert kept.batches[-1].in_flight in ({}, None)
    with pytest.raises(NetworkError, match="closed"):
        session.run(None, feed())


def test_no_reference_is_gained_or_lost(session):
    given, failing = feed(), feed() | {"index": np.array([1, 99])}
    session.run(None, given)
    gc.collect()
    watched = [given, *given.values(), *failing.values(), np.dtype(np.float32)]
    before = list(map(sys.getrefcount, watched))
    for _ in range(1000):
        results = session.run(None, given)
        assert session._first_handle._repeat(failing) is None
        assert session._first_handle._repeat(given | {"x": None}) is None
    assert [sys.getrefcount(results), sys.getrefcount(results[0])] == [2, 2]
    del results
    gc.collect()
    assert list(map(sys.getrefcount, watched)) == pytest.approx(before, abs=50)


def test_switches_take_effect_on_the_next_call(session, kept):
    def run(count):
        for _ in range(count):
            session.run(None, feed())

    run(3)
    session.profiler.disable()
    run(4)
    capture = session.profiler.capture(2)
    run(5)
    assert sum(map(len, capture.inferences(timeout_s=10))) == 2
    session.profiler.enable()
    seen = []
    session.runtime.register_debug_callback(session.network_id, lambda *given: seen.append(given))
    run(1)
    session.runtime.register_debug_callback(session.network_id, None)
    run(2)
    account = next(iter(session.runtime.profiling_service.accounting().values()))
    assert (account.run, account.not_subscribed, len(seen)) == (15, 7, 2)


def test_the_callers_span_is_noted(session, kept):
    context = trace.SpanContext(0xABC << 100, 0xDEF, False, trace.TraceFlags(1))
    session.run(None, feed())
    with trace.use_span(trace.NonRecordingSpan(context)):
        session.run(None, feed())
    session.run(None, feed())
    session.close()
    assert [int.from_bytes(each) for each in kept.column("trace_id")] == [0, 0xABC << 100, 0]
    assert [int.from_bytes(each) for each in kept.column("parent_span_id")] == [0, 0xDEF, 0]


def test_threads_and_flushes_lose_and_repeat_nothing(session, kept):
    def work(rows):
        given = feed(rows)
        for _ in range(3000):
            (_, negated) = session.run(None, given)
            wrong.extend([] if np.array_equal(negated, -given["x"]) else [rows])

    wrong, threads = [], [threading.Thread(target=work, args=[n]) for n in (4, 4, 4, 5)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        session.runtime.profiling_service.flush()
        time.sleep(0.001)
    session.close()
    assert wrong == []
    assert sorted(kept.column("sequence")) == list(range(12_000))
    assert {thread.native_id: 3000 for thread in threads} == dict(
        zip(*np.unique(kept.column("thread_id"), return_counts=True), strict=True)
    )


def test_a_full_ring_counts_what_it_loses(kept):
    stuck, options = threading.Event(), ProfilingOptions(sinks=[kept], ring_bytes=8192)
    with InferenceSession(network(), threads=1, profiling=options) as session:
        session.runtime.profiling_service.register_counter("Test", "Stuck", "", read=stuck.wait)
        for _ in range(3000):
            session.run(None, feed())
        stuck.set()
    assert kept.dropped["ring"] > 0
    assert kept.count + kept.dropped.total() == 3000


def classifier():
    """Scores as dicts, and a label in text that an input chooses."""
    graph = Graph("classifier")
    x, pick = graph.add_input("x", ["n", 2]), graph.add_input("pick", ["n"], np.int64)
    scores, pick = (graph.add_layer("Neg", name) for name in (x, pick))
    graph.add_output(graph.add_layer("ai.onnx.ml.ZipMap", scores, classlabels_strings=["a", "b"]))
    graph.add_output(graph.add_layer("Gather", np.array(["no", "yes"], object), pick))
    graph.add_output(scores)
    return graph


def classify(session, rows, pick=-1, run_options=None):
    given = {"x": np.tile(np.float32([1, rows]), (rows, 1)), "pick": np.full(rows, pick)}
    maps, labels, scores = session.run(None, given, run_options)
    assert maps == [{"a": -1, "b": -rows}] * rows
    assert (labels.dtype, labels.tolist()) == (object, ["yes"] * rows)
    assert scores.tolist() == [[-1, -rows]] * rows


def test_a_classifiers_python_objects_are_made_and_timed_in_a_repeated_call(walks, kept):
    options = {"threads": 1, "profiling": ProfilingOptions(sinks=[kept])}
    with InferenceSession(classifier(), **options) as session:
        for count in range(300):
            classify(session, 2 + count % 3)
        assert len(walks) < 20
        classify(session, 4, run_options=RunOptions())  # the ordinary way, at the latest size
    start, end = (np.array(kept.column(name)) for name in ("start_ns", "end_ns"))
    rows, starts = (np.array(kept.column(name)) for name in ("layer_ns", "layer_start_ns"))
    assert len(rows) == 301
    assert (rows[:, -4:] > 0).all()
    assert (starts[:, 1:] >= starts[:, :-1] + rows[:, :-1]).all()
    assert (start <= starts[:, 0]).all()
    assert (starts[:, -1] + rows[:, -1] <= end).all()


def test_an_error_or_ctrl_c_among_those_leaves_the_session_usable(monkeypatch):
    def zip_map(layer):
        run = original(layer)
        return lambda x: signal.raise_signal(signal.SIGINT) if len(x) == 5 else run(x)

    original = KERNELS["ai.onnx.ml.ZipMap"]
    monkeypatch.setitem(KERNELS, "ai.onnx.ml.ZipMap", zip_map)
    with InferenceSession(classifier(), threads=1) as session:
        for rows, pick, kind in [(3, -7, ExecutionError), (5, -1, KeyboardInterrupt)] * 2:
            classify(session, 4)
            classify(session, 3)
            with pytest.raises(kind):
                classify(session, rows, pick)
        classify(session, 3)
