"""numpy's BLAS keeps to `threads` while CpuRef runs, and is the application's again afterwards."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from layertap.errors import ExecutionError
from layertap.runtime import Graph, InferenceSession
from layertap.runtime.backends.cpu_ref import KERNELS


def blas_threads():
    return min(x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas")


def set_blas_threads(count):
    threadpool_limits(count, "blas")
    with threadpool_limits():  # leaving it lets other threads change the setting
        pass


@pytest.fixture
def run_during(monkeypatch):
    """Runs a network on CpuRef whose one layer calls `action`. BLAS has three threads."""
    actions = {}

    def workload(x):
        actions[int(x[0])]()
        return x

    def run(threads, action):
        graph, actions[threads] = Graph(), action
        graph.add_output(graph.add_layer("Tanh", graph.add_input("x", [1])))
        with InferenceSession(graph, backends=["CpuRef"], threads=threads) as session:
            session.run(None, {"x": np.full(1, threads, "f4")})

    monkeypatch.setitem(KERNELS, "Tanh", lambda layer: workload)
    before = blas_threads()
    set_blas_threads(3)
    yield run
    after = blas_threads()
    set_blas_threads(before)
    assert after == 3


@pytest.mark.parametrize(("threads", "wanted"), [(1, 1), (2, 2), (8, 3)])
def test_the_limit_lowers_the_applications_setting_and_never_raises_it(run_during, threads, wanted):
    seen = []
    run_during(threads, lambda: seen.append(blas_threads()))
    assert seen == [wanted]


def test_a_layer_that_fails_lifts_the_limit(run_during):
    with pytest.raises(ExecutionError):
        run_during(1, lambda: 1 / 0)


def test_overlapping_runs_keep_the_limit_of_the_one_that_ends_last(run_during):
    first_is_in, second_is_in, seen = threading.Event(), threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_during, 1, lambda: (first_is_in.set(), second_is_in.wait(60)))

        def outlast_the_first():
            seen.append(blas_threads())
            second_is_in.set()
            first.result()
            seen.append(blas_threads())

        first_is_in.wait(60)
        run_during(2, outlast_the_first)
    assert seen == [1, 2]
