"""Handles, threads, and loads going on meanwhile."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from layertap.errors import NetworkError
from layertap.runtime import InferenceSession, Runtime
from tests.support.backends import Gate, Spy, negation
from tests.support.networks import floats, small_network
from tests.support.outside import eventually

X = {"x": floats(4)}


def test_handles_run_at_once_and_share_what_was_prepared(runtime, load):
    network, spy = load(negation(), [Spy]), runtime.device_spec.backend("Spy")
    barrier = threading.Barrier(3)
    spy.during = lambda: barrier.wait(60)
    handles = [runtime.create_working_mem_handle(network) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda handle: runtime.execute(handle, X), handles))) == 3
    assert spy.calls.count(("create_workload", network)) == 1


def test_two_threads_on_one_handle_take_turns_and_the_wait_is_recorded(runtime, load):
    network, gate = load(negation(), [Spy]), Gate()
    runtime.device_spec.backend("Spy").during = gate
    handle = runtime.create_working_mem_handle(network)
    capture = runtime.get_profiler(network).capture(2)
    with ThreadPoolExecutor() as pool:
        pool.submit(runtime.execute, handle, X)
        assert gate.reached.wait(60)
        pool.submit(runtime.execute, handle, X)
        eventually(handle._queue.locked)
        gate.opened.set()
    runs = capture.inferences(60)
    start, end, wait = (
        np.concatenate([getattr(x, name) for x in runs])
        for name in ("start_ns", "end_ns", "wait_ns")
    )
    assert start[1] - wait[1] < end[0] <= start[1]
    assert wait[0] == 0


def test_handles_need_an_async_network_of_the_same_runtime(runtime, load):
    with pytest.raises(NetworkError, match="async_enabled"):
        runtime.create_working_mem_handle(load(async_enabled=False))
    with InferenceSession(small_network()) as other, Runtime() as empty:
        handle = other.runtime.create_working_mem_handle(other.network_id)
        for stranger in (runtime, empty):
            with pytest.raises(NetworkError):
                stranger.execute(handle, {})


def test_two_networks_on_four_threads_with_loads_going_on(runtime, load):
    networks = [load(small_network("a")), load(negation(), [Spy])]
    feeds = [
        [{"x": floats(1 + i, 3, 8, 8)} for i in range(3)],
        [{"x": floats(4, seed=i)} for i in range(3)],
    ]
    serial = [
        [runtime.enqueue_workload(n, x)["y"] for x in xs]
        for n, xs in zip(networks, feeds, strict=True)
    ]
    profilers = [runtime.get_profiler(network) for network in networks]
    for profiler in profilers:
        profiler.reset()

    def work(which):
        handle = runtime.create_working_mem_handle(networks[which])
        for i in range(1000):
            result = runtime.execute(handle, feeds[which][i % 3])["y"]
            assert np.array_equal(result, serial[which][i % 3])

    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(work, thread % 2) for thread in range(4)]
        while True:
            passing = load(small_network("a", seed=1))
            runtime.enqueue_workload(passing, feeds[0][0])
            runtime.unload_network(passing)
            if all(worker.done() for worker in workers):
                break
        for worker in workers:
            worker.result()
    a, b = (profiler.statistics() for profiler in profilers)
    assert (a.name, a.inferences, b.name, b.inferences) == ("a", 2000, "negation", 2000)
    assert [(row.name, row.count) for row in b.layers if row.sources] == [("neg", 2000)]
    assert {row.count for row in a.layers if row.sources} == {2000}


@pytest.mark.parametrize("threads", [1, None])
def test_a_session_may_be_called_from_many_threads(threads):
    feeds = [{"x": floats(1 + i % 3, 3, 8, 8, seed=i)} for i in range(200)]
    with InferenceSession(small_network(), threads=threads) as session:
        serial = [session.run(None, x) for x in feeds]
        with ThreadPoolExecutor(4) as pool:
            np.testing.assert_equal(list(pool.map(lambda x: session.run(None, x), feeds)), serial)
