"""Forks and exits, each in a program of its own, and what closing leaves behind."""

import gc
import signal
import subprocess
import sys
import time
import weakref
from collections import Counter

import pytest

from layertap.pipe import ProfilingOptions, Stages, read_capture
from layertap.pipe.service.delivery import connection
from layertap.pipe.transport.patience import patience_with
from layertap.runtime import InferenceSession
from tests.support.collect import collecting
from tests.support.networks import small_network
from tests.support.outside import eventually
from tests.support.pipe import Kept
from tests.support.prometheus import scrape

PRELUDE = """
import multiprocessing, os, sys, threading
from layertap.pipe import ProfilingOptions, ProfilingService, Stages

def load():
    global service, stages
    service = ProfilingService(ProfilingOptions(address=sys.argv[1], record=sys.argv[2])).start()
    service._register_armnn_counters()
    stages = Stages(service, "net", ["only"])

def infer(count, during=lambda: None):
    for _ in range(count):
        with stages.run() as lap:
            during()
            lap()
"""


@pytest.fixture
def program(collector, tmp_path):
    def program(body):
        (script := tmp_path / "program.py").write_text(PRELUDE + body)
        command = [sys.executable, script, *collector.addresses, tmp_path / "run.ltap"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        eventually(lambda: collector.health().peers == 0)

    return program


def by_process(kept):
    counts = Counter()
    for batch in kept.batches:
        counts[batch.process] += batch.inference_count
    return counts


def test_exit_without_close_flushes(program, kept, tmp_path):
    program("load(); infer(7)")
    assert kept.count == Kept(read_capture(tmp_path / "run.ltap")).count == 7


def test_workers_forked_in_the_middle_of_an_inference_count_only_their_own(program, kept, tmp_path):
    program("""
load(); infer(5)
inside, forked = threading.Event(), threading.Event()
thread = threading.Thread(target=infer, args=(1, lambda: (inside.set(), forked.wait())))
thread.start(); inside.wait()
workers = [multiprocessing.get_context("fork").Process(target=infer, args=(100,)) for _ in range(4)]
for worker in workers: worker.start()
forked.set(); thread.join()
for worker in workers: worker.join()
""")
    counts = by_process(kept)
    assert sorted(counts.values()) == [6, 100, 100, 100, 100]
    assert len({process.pid for process in counts}) == 5
    assert (kept.total("Inferences run"), kept.dropped) == (406, {})
    for batch in kept.batches:
        if counts[batch.process] == 100:
            assert not (batch.last and any(batch.in_flight.values()))
            assert {int(t) for b in batch.inferences for t in b.thread_id} <= {batch.process.pid}
    assert by_process(Kept(read_capture(tmp_path))) == counts


def test_an_inference_that_itself_forks_is_counted_once(program, kept):
    program("""
load(); children = []
infer(1, lambda: children.append(os.fork()))
if children[0]: os.waitpid(children[0], 0)
""")
    assert kept.count == 1


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_that_loads_for_itself_flushes(program, kept, method):
    program(f"""
def work(): load(); infer(10)
if __name__ == "__main__":
    worker = multiprocessing.get_context({method!r}).Process(target=work)
    worker.start(); worker.join()
""")
    assert kept.count == 10


def test_a_closed_session_is_freed_without_the_garbage_collector(collector, stack):
    stack.callback(gc.enable)
    gc.disable()
    options = ProfilingOptions(address=collector.addresses, sinks=[Kept()])
    with InferenceSession(small_network(), backends=["CpuRef"], profiling=options) as session:
        service = session.runtime.profiling_service
        assert service.wait_for_profiler(60)
    remains = [weakref.ref(each) for each in (session.runtime, service, *options.sinks)]
    del session, service, options
    assert [each() for each in remains] == [None] * 3


def test_a_child_that_closes_its_copy_of_a_collector_leaves_the_parents_idle(program):
    program("""
import time
from layertap.pipe import Collector
with Collector(sys.argv[1] + "2"):
    if not (child := os.fork()):
        sys.exit()
    os.waitpid(child, 0)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.03
""")


@pytest.mark.parametrize(
    ("ending", "status"),
    [("os._exit(3)", 3), ("signal.raise_signal(15)", -15), ("os.kill(os.getpid(), 1)", -1)],
)
def test_a_process_that_ends_itself_abruptly_flushes_first(program, kept, ending, status):
    program(f"""
import pickle, signal
signal.signal(signal.SIGHUP, signal.SIG_DFL)
load()
assert pickle.loads(pickle.dumps(os._exit)) is os._exit
signal.signal(signal.SIGQUIT, lambda *_: None)
signal.raise_signal(signal.SIGQUIT); os.kill(os.getpid(), 0)
infer(2)
if not (child := os.fork()):
    infer(7); {ending}
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == {status}
""")
    assert sorted(by_process(kept).values()) == [2, 7]


def test_a_stop_signal_that_ends_nothing_leaves_profiling_on(program, kept):
    program("""
import faulthandler, signal
load()
faulthandler.register(signal.SIGQUIT, open(os.devnull, "w"))
os.kill(os.getpid(), signal.SIGQUIT)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
signal.raise_signal(signal.SIGTERM)
infer(3)
""")
    assert kept.count == 3


def test_the_wrapped_functions_behave_as_built_in_ones(program):
    program("""
import pickle, signal
load()
class Reaper: kill = os.kill
Reaper().kill(os.getpid(), 0)
assert all(pickle.loads(pickle.dumps(f)) is f for f in (os.kill, signal.raise_signal))
def interrupt(_): raise KeyboardInterrupt
if not (child := os.fork()):
    threading.Thread.start = interrupt
    os._exit(3)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
""")


def infer_once(service):
    with Stages(service, "net", ["only"]).run() as lap:
        lap()


@pytest.mark.parametrize("acknowledged", [False, True])
def test_many_services_wait_only_once_for_a_stopped_collector(start, address, acknowledged):
    with collecting("--listen", address) as collector:
        services = [start(address=address) for _ in range(30 * acknowledged)]
        assert all(service.wait_for_profiler(60) for service in services)
        collector.send_signal(signal.SIGSTOP)
        services = services or [start(address=address) for _ in range(30)]
        began = time.monotonic()
        for service in services:
            infer_once(service)
            service.close()
        assert time.monotonic() - began < 20  # each alone would wait for 2 s
        collector.send_signal(signal.SIGCONT)
        with start(address=address) as service:
            assert service.wait_for_profiler(60) and not patience_with(str(address)).is_spent
        if acknowledged:  # the kernel held what they sent
            run = "inference_duration_seconds_count"
            eventually(lambda: scrape(collector.url).total(run) == 30)


@pytest.mark.parametrize("after_s", [0, 600])
def test_a_process_says_once_that_its_collector_never_answered(
    start, address, caplog, monkeypatch, after_s
):
    monkeypatch.setattr(connection, "WARN_AFTER_S", after_s)
    services = [start(address=address) for _ in range(3)]
    eventually(lambda: after_s or caplog.messages)
    for service in services:
        infer_once(service)
        service.close()
    assert caplog.messages == [f"no profiler answers at {address}: No such file or directory"]
