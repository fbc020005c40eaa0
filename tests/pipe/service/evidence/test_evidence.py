"""Each kind of evidence, provoked for real where a test may, and else read from made-up files."""

import gc
import mmap
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from layertap.pipe import Stages
from layertap.pipe.model import NOT_MEASURED, facts, now_ns
from layertap.pipe.service.evidence.calls import Calls, share
from layertap.pipe.service.evidence.machine import Steal, Throttling


@pytest.fixture
def observe(start, kept):
    """Runs some work as one inference, and gives that inference's facts."""
    service = start(sinks=[kept])
    stages = Stages(service, "job", ["work"])

    def observe(work):
        with stages.run() as lap:
            work()
            lap()
        service.flush()
        runs = kept.all("inferences")[-1]
        found = {fact.name: int(column[-1]) for fact, column in runs.all_facts.items()}
        return found | {"duration_ns": int(runs.duration_ns[-1])}

    return observe


def spin(seconds=0.1):
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        pass


def test_page_faults(observe):
    def touch():
        with mmap.mmap(-1, 8000 * mmap.PAGESIZE) as memory:
            memory.madvise(mmap.MADV_NOHUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(8000)
        spin()

    assert 4000 < observe(touch)["minor_faults"] < 10_000
    assert observe(spin)["minor_faults"] < 1000


def test_sleeping_is_voluntary_switches(observe):
    found = observe(lambda: [time.sleep(0.002) for _ in range(50)])
    assert found["voluntary_switches"] >= 45
    assert found["run_queue_ns"] < found["duration_ns"] - 80e6


def test_a_neighbour_on_the_core_is_run_queue_wait(observe, stack):
    allowed = os.sched_getaffinity(0)
    stack.callback(os.sched_setaffinity, 0, allowed)
    os.sched_setaffinity(0, {min(allowed)})
    neighbour = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
    stack.callback(neighbour.kill)
    found = observe(lambda: spin(0.3))
    assert 100e6 < found["run_queue_ns"] <= found["duration_ns"] - found["cpu_ns"]
    assert (found["involuntary_switches"] > 5, found["allowed_cpus"]) == (True, 1)


def test_a_collection_on_another_thread_counts_only_while_it_runs(observe, stack):
    stack.callback(gc.enable)
    gc.disable()
    heap = [[] for _ in range(300_000)]

    def collect_elsewhere():
        thread = threading.Thread(target=gc.collect)
        thread.start()
        thread.join()

    found = observe(collect_elsewhere)
    assert found["duration_ns"] >= found["gc_ns"] > 1e6
    gc.collect()
    assert (observe(spin)["gc_ns"], len(heap)) == (0, 300_000)


def test_timing_a_collection_runs_no_python_that_could_swallow_ctrl_c(observe, stack):
    assert observe(gc.collect)["gc_ns"] > 0
    files = []
    stack.callback(sys.setprofile, sys.getprofile())
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename)
    )
    gc.collect()
    sys.setprofile(None)
    assert not [name for name in files if name.endswith("garbage.py")]


def test_a_thread_that_has_ended_has_no_counters(start, kept):
    service = start(sinks=[kept])
    service.recorder(Stages(service, "job", ["work"]).plan).report(1, 2, thread_id=2**22 + 1)
    service.close()
    assert kept.all("inferences")[0].fact(facts.RUN_QUEUE).tolist() == [NOT_MEASURED]


def calls(cpu_ns):
    """Inferences of 10 ms that start now."""
    start_ns = np.full(len(cpu_ns), now_ns())
    return Calls(np.zeros_like(start_ns), start_ns, start_ns + 10**7, np.array(cpu_ns))


def test_a_wait_goes_to_the_stalled_one_of_short_calls_without_a_cpu_time():
    start_ns, duration_ns = np.zeros(50, np.int64), np.r_[[100_000] * 49, 4_100_000]
    short = Calls(start_ns, start_ns, duration_ns, np.r_[100_000, [NOT_MEASURED] * 49])
    assert share(4e6, short.likely_off_cpu_ns)[-1] > 3.9e6


@pytest.mark.parametrize(
    ("membership", "folder", "line"),
    [
        ("0::/pod", "pod", "throttled_usec {}"),
        ("1:cpu,cpuacct:/pod", "cpu/pod", "throttled_time {}000"),
    ],
)
def test_throttling_goes_to_the_calls_that_stalled(tmp_path, membership, folder, line):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (group / "cpu.stat").write_text("nr_throttled 1\n" + line.format(500))
    source = Throttling(tmp_path)
    source.read()
    (group / "cpu.stat").write_text("nr_throttled 2\n" + line.format(6500))
    found = source(calls([10**7, 2 * 10**6]))[facts.THROTTLED]
    assert found.tolist() == pytest.approx([0, 6e6], abs=2)


def test_steal_is_a_share_of_busy_time(tmp_path):
    (tmp_path / "proc").mkdir()
    source = Steal(tmp_path)
    assert source(calls([0])) == {}
    (tmp_path / "proc/stat").write_text("cpu  100 0 20 5000 1 0 0 7 0 0\n")
    source.read()
    (tmp_path / "proc/stat").write_text("cpu  125 0 25 5900 1 0 0 17 0 0\n")
    assert source(calls([0]))[facts.STEAL].tolist() == [2_500_000]


def test_a_child_that_was_forked_before_any_service_has_its_own_threads_facts():
    program = """if 1:
        import os
        from layertap.pipe import ProfilingOptions, ProfilingService, Stages
        from layertap.pipe.model import facts

        class Sink:
            def write(self, batch):
                for runs in batch.inferences:
                    print(runs.thread_id[0] == os.getpid(), runs.fact(facts.RUN_QUEUE)[0] >= 0)
            def close(self):
                pass

        if os.fork():
            os.wait()
        else:
            service = ProfilingService(ProfilingOptions(sinks=[Sink()])).start()
            with Stages(service, "job", ["work"]).run() as lap:
                lap()
            service.close()
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True True\n"
