"""The worker threads: under several callers, across forks and signals, and at rest."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from layertap.pipe import cgroups
from layertap.pipe.cgroups import usable_cores
from layertap.runtime import CreationOptions, Graph, InferenceSession, Runtime, optimize


def network():
    graph, rng = Graph(), np.random.default_rng(0)
    x = graph.add_input("x", [96, 96])
    for _ in range(6):
        x = graph.add_layer(
            "Tanh", graph.add_layer("MatMul", x, rng.standard_normal([96, 96], "f4"))
        )
    graph.add_output(x, "y")
    return graph


FEED = {"x": np.random.default_rng(1).standard_normal([96, 96], "f4")}


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("layertap-cpu")}


def test_callers_that_share_a_pool_get_the_serial_result_bit_for_bit():
    with InferenceSession(network(), threads=1) as session:
        (serial,) = session.run(None, FEED)
    with Runtime(CreationOptions(threads=3)) as runtime, ThreadPoolExecutor(4) as callers:

        def call_often(_):
            loaded = runtime.load_network(optimize(network(), ["CpuAcc"], runtime.device_spec))
            results = (runtime.enqueue_workload(loaded, FEED)["y"] for _ in range(150))
            return all(np.array_equal(y, serial) for y in results)

        assert all(callers.map(call_often, range(4)))


def test_workers_sleep_when_idle_wake_for_work_and_end_on_close():
    before = workers()
    with InferenceSession(network(), threads=2) as session:
        session.run(None, FEED)
        (worker,) = workers() - before
        clock = time.pthread_getcpuclockid(worker.ident)

        def worker_runs_during(action):
            start = time.clock_gettime_ns(clock)
            action()
            return time.clock_gettime_ns(clock) > start

        assert not all(worker_runs_during(lambda: time.sleep(0.1)) for _ in range(50))
        assert any(worker_runs_during(lambda: session.run(None, FEED)) for _ in range(5000))
    assert not worker.is_alive()


def in_a_process(body):
    prelude = f"""
import os, runpy, signal, threading, warnings
warnings.simplefilter("ignore", DeprecationWarning)
globals().update(runpy.run_path({__file__!r}))
session = InferenceSession(network(), threads=2)
(expected,) = session.run(None, FEED)
def is_right(): return np.array_equal(session.run(None, FEED)[0], expected)
"""
    done = subprocess.run(
        [sys.executable, "-c", prelude + body], capture_output=True, timeout=120, check=False
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_child_forked_in_mid_inference_has_workers_of_its_own():
    in_a_process("""
done = threading.Event()
def keep_running():
    while not done.is_set(): assert is_right()
(caller := threading.Thread(target=keep_running, daemon=True)).start()
for _ in range(10):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(0 if all(is_right() for _ in range(20)) and len(workers()) == 1 else 1)
    assert os.waitpid(child, 0)[1] == 0
done.set(), caller.join()
""")


def test_ctrl_c_leaves_the_session_fit_to_run_and_the_process_free_to_exit():
    in_a_process("""
signal.signal(signal.SIGALRM, signal.default_int_handler)
for i in range(40):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002 + i / 7000)
        while True: session.run(None, FEED)
    except KeyboardInterrupt:
        assert is_right()
""")


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_size_follows_affinity_and_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    contents = {Path("sys/fs/cgroup", name): text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **contents}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


def test_a_session_has_no_more_callers_at_once_than_the_quota_has_room_for(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cgroups, "cpu_quota", lambda root: 4.5)
    with InferenceSession(network(), threads=2) as session:
        assert len(session._handles) == 2
