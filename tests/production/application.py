"""Applications on their worst days. `python -m tests.production.application NAME` runs one.

Each works in the current folder, where it records `run.ltap`, and reports to LAYERTAP_ADDRESS.
"""

import ctypes
import gc
import multiprocessing
import os
import random
import resource
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np

from layertap.exporters import PerfettoExporter
from layertap.pipe import ProfilingOptions
from layertap.runtime import Graph, InferenceSession

WEIGHTS = np.random.default_rng(0).standard_normal((256, 256), np.float32)
FORK = multiprocessing.get_context("fork")


def load(name="net", activation="Relu", **profiling):
    """A product that is large enough for CpuAcc to share between its threads."""
    graph = Graph(name)
    x = graph.add_layer("MatMul", graph.add_input("x", ["rows", 256]), WEIGHTS)
    graph.add_output(graph.add_layer(activation, x))
    options = ProfilingOptions(**{"record": "run.ltap", **profiling})
    return InferenceSession(graph, backends=["CpuAcc"], threads=2, profiling=options)


def infer(session, count, rows=64):
    x = WEIGHTS[:rows]
    wanted = np.maximum(x @ WEIGHTS, 0)
    for _ in range(count):
        assert np.abs(session.run(None, {"x": x})[0] - wanted).max() < 1e-2


def flush(session):
    service = session.runtime.profiling_service
    assert service.wait_for_profiler(60) and service.flush(60)


def say(*words):
    print(*words, flush=True)


def background(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def in_workers(context, work, *arguments, count=4):
    workers = [context.Process(target=work, args=arguments) for _ in range(count)]
    for worker in workers:
        worker.start()
    deadline = time.monotonic() + 60
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * count


def load_and_infer(name, count=100):
    infer(load(name, record=None), count)


class Pause:
    """Holds a thread inside a function, for a fork to find it there."""

    def __init__(self, function):
        self.function, self.reached = function, threading.Event()

    def run(self, work):
        def watch(frame, event, _):
            here = f"{frame.f_code.co_filename}:{frame.f_code.co_name}"
            if event == "call" and here.endswith(self.function):
                sys.setprofile(None)
                self.reached.set()
                time.sleep(0.3)

        thread = background(lambda: (sys.setprofile(watch), work()))
        assert self.reached.wait(60), f"{self.function} was never called"
        return thread


def forks():
    """Workers are forked while another thread is at each stage of its work."""

    def during(function, work, child, *arguments):
        thread = Pause(function).run(work)
        in_workers(FORK, child, *arguments)
        thread.join()

    def first_load():
        load("parent", record=None)

    during("cpu_acc/thread_pool.py:__init__", first_load, load_and_infer, "pool")
    during("graph/layer.py:reads", first_load, load_and_infer, "load")

    session = load("plan")
    during("plan.py:compile_plan", lambda: infer(session, 1, 32), infer, session, 100, 32)

    session = load("compile")
    during("compiler.py:_load", lambda: load("parent", "Tanh", record=None), infer, session, 100, 3)

    session = load("inference")
    infer(session, 1)
    to_convert = {"x": WEIGHTS[:64].astype(float)}  # a repeated call has no Python to pause in
    during("cpu_acc/runner.py:run", lambda: session.run(None, to_convert), infer, session, 100)


def forks_under_load():
    """One thread keeps the pool in native code, and another keeps reading the statistics."""
    session, busy, done = load(), load("busy", record=None), threading.Event()
    infer(session, 1)

    def until_done(work):
        while not done.is_set():
            work()

    def child():
        infer(session, 100)
        infer(busy, 3)
        assert session.profiler.statistics().inferences == 100
        assert busy.profiler.statistics().inferences == 3

    threads = [
        background(until_done, work) for work in (lambda: infer(busy, 10), busy.profiler.statistics)
    ]
    for _ in range(3):
        in_workers(FORK, child)
    done.set()
    for thread in threads:
        thread.join()


def spawns():
    session = load("parent")
    infer(session, 1)
    in_workers(multiprocessing.get_context("spawn"), load_and_infer, "net", count=2)


_kept = []


def task(_):
    infer(_kept[0], 100)


def keep_a_session():
    _kept.append(load(record=None))


def pools():
    """Leaving the block ends the workers by SIGTERM."""
    with FORK.Pool(4, keep_a_session) as pool:
        pool.map(task, range(4))
    keep_a_session()
    for _ in range(3):
        with FORK.Pool(4) as pool:
            pool.map(task, range(4))


def terminates_workers():
    """One is stuck in native code, one has its own handler, and one has a child that is ended."""
    session, ready = load(), FORK.Semaphore(0)

    def stuck():
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        infer(session, 100)
        libc.pthread_mutex_lock(mutex)
        ready.release()
        libc.pthread_mutex_lock(mutex)

    def handling():
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.2), sys.exit(7)))
        infer(session, 100)
        ready.release()
        time.sleep(60)

    def parenting():
        if not (child := os.fork()):
            signal.signal(signal.SIGUSR1, lambda *_: None)
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)
        assert os.waitpid(child, 0)[1] == signal.SIGTERM
        time.sleep(0.2)
        infer(session, 100)
        ready.release()
        time.sleep(60)

    for work in (stuck, handling, parenting):
        (worker := FORK.Process(target=work)).start()
        assert ready.acquire(timeout=60)
        time.sleep(0.02)
        worker.terminate()
        worker.join()
        say(worker.exitcode)


def interrupts():
    """Ctrl-C at random moments, while another thread competes for the same working memory."""
    session, done, armed = load(), threading.Event(), False
    feed, finished = {"x": WEIGHTS[:4]}, [0, 0]

    def compete():
        while not done.is_set():
            session.run(None, feed)
            finished[1] += 1

    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    infer(session, 1, 4)
    signal.signal(signal.SIGALRM, interrupt)
    rival = background(compete)
    for _ in range(3000):
        with suppress(KeyboardInterrupt):
            armed = True
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4), 0.05)
            while True:
                session.run(None, feed)
                finished[0] += 1
        armed = False
    signal.setitimer(signal.ITIMER_REAL, 0)
    done.set()
    rival.join(30)
    assert not rival.is_alive(), "an interrupt left the working memory locked"
    infer(session, 10)
    session.close()
    say(sum(finished) + 11)


def serves():
    """Runs 100, says so once they are delivered, and then goes on until it is stopped."""
    session = load()
    infer(session, 100)
    flush(session)
    say("ready")
    while True:
        infer(session, 1)
        time.sleep(0.001)


def handles_sigterm():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    session = load()
    infer(session, 100)
    say("ready")
    time.sleep(60)


def leaves_threads_running():
    """It closes nothing. One daemon thread is inferring, and one is stuck in an inference."""
    session, stuck, inside = load(), load("stuck", record=None), threading.Event()
    stuck.runtime.register_debug_callback(
        stuck.network_id, lambda *_: (inside.set(), time.sleep(600))
    )
    infer(session, 100)
    background(infer, session, 10**9)
    background(infer, stuck, 1)
    inside.wait()


class Collecting:
    """A sink that runs the garbage collector on its thread, once it is told to."""

    wanted = False

    def write(self, batch):
        if self.wanted:
            gc.collect()

    def close(self):
        pass


def drops_sessions():
    """Sessions in reference cycles, found by the garbage collector where they cannot close."""

    def abandon(**profiling):
        session = load(record=None, **profiling)
        infer(session, 100)
        session.itself = session
        return session.runtime

    gc.disable()
    load(record=None).close()
    before = threading.active_count()

    abandon(sinks=[sink := Collecting()])
    sink.wanted = True

    service = abandon().profiling_service
    service.register_counter("Test", "On the pump", "", read=lambda: gc.collect() and 0)
    service.flush()

    with abandon()._reporting:  # as when a profiler asks for the structure
        gc.collect()

    while threading.active_count() > before:
        time.sleep(0.02)
    os._exit(0)  # so that no exit hook does the sessions' work


def fills_the_disk():
    """Its files cannot grow for a while."""
    session = load(sinks=[PerfettoExporter("run.pftrace")])
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    infer(session, 100)
    flush(session)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("run.ltap").stat().st_size + 99, unlimited[1]))
    infer(session, 100)
    flush(session)
    resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
    infer(session, 100)
    flush(session)
    for name, account in session.runtime.profiling_service.accounting().items():
        say(f"{name}: {account.written} written, {account.dropped} dropped")


def steps_the_clock():
    """Only this process's view of the wall clock changes: a day back, then a day ahead."""
    true_ns, session = time.time_ns, load()
    for step_s in (0, -86_400, 86_400):
        time.time_ns = lambda step_s=step_s: true_ns() + step_s * 10**9
        time.time = lambda: time.time_ns() / 1e9
        infer(session, 100)
        flush(session)


def obeys():
    """Runs 100 and delivers them, for each line that it reads."""
    session = load()
    for _ in sys.stdin:
        flush(session)
        infer(session, 100)
        flush(session)
        say("done")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    globals()[sys.argv[1]]()
