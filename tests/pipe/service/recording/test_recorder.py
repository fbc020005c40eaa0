"""From the hot path to a sink in the same process."""

import asyncio
import subprocess
import sys
import threading
import time

import pytest
from opentelemetry import trace

from layertap.errors import ConfigurationError
from layertap.pipe import Stages, model, read_capture
from layertap.pipe.model import NOT_MEASURED, now_ns
from layertap.pipe.service import Accounting
from tests.support import batches as make
from tests.support.outside import ROOT, eventually
from tests.support.pipe import Kept, run


class Stuck(Kept):
    def __init__(self):
        super().__init__()
        self.free = threading.Event()

    def write(self, batch):
        self.free.wait()
        super().write(batch)


def test_every_ending_reaches_the_sink_in_order(start, kept):
    service = start(sinks=[kept])
    recorder = service.recorder(make.plan())
    recorder.begin(wait_ns=9)
    recorder.stamps[1:] = recorder.stamps[0] + [1, 3, 6]
    recorder.commit()
    recorder.commit()
    recorder.begin()
    recorder.commit_later(lambda: ([10, 20, 30], [14, 25, 36]))
    recorder.begin()
    recorder.commit_later(lambda: 1 / 0)
    recorder.begin(wait_ns="nonsense")
    recorder.commit_untimed()
    recorder.begin()
    recorder.stamps[1] = recorder.stamps[0] + 7
    recorder.fail("KeyError")
    recorder.count_only()
    service.close()
    none = [NOT_MEASURED] * 3
    assert kept.column("layer_ns") == [[1, 2, 3], [4, 5, 6], none, none, [7, *none[1:]]]
    assert kept.column("sequence") == [0, 1, 2, 3, 4]
    assert kept.column("wait_ns") == [9, 0, 0, NOT_MEASURED, 0]
    assert set(kept.column("thread_id")) == {threading.get_native_id()}
    assert [name for block in kept.all("inferences") for name in block.errors.values()] == [
        "KeyError"
    ]
    assert kept.total("Inferences run") == 6
    assert list(service.accounting().values()) == [Accounting(6, written=5, not_subscribed=1)]
    assert (kept.closed, kept.batches[-1].last) == (1, True)


def test_cpu_time_leaves_out_sleep(start, kept):
    service = start(sinks=[kept])
    with Stages(service, "nap", ["sleep"]).run() as lap:
        time.sleep(0.05)
        lap()
    service.flush()
    assert 0 <= kept.column("cpu_ns")[0] < kept.column("duration_ns")[0] - 40e6


def test_runs_of_stages_may_overlap_on_one_thread(start, kept):
    service = start(sinks=[kept])
    stages = Stages(service, "request", ["wait"])

    async def serve(seconds):
        with stages.run() as lap:
            await asyncio.sleep(seconds)
            lap()

    async def main():
        await asyncio.gather(serve(0.05), serve(0), serve(0))

    asyncio.run(main())
    service.flush()
    assert kept.count == 3
    assert kept.column("layer_ns")[-1][0] >= 49e6


def test_the_callers_span_is_noted_only_while_it_is_current(start, kept):
    service = start(sinks=[kept])
    recorder = service.recorder(make.plan())
    span = trace.NonRecordingSpan(
        trace.SpanContext(0xABC << 100, 0xDEF, False, trace.TraceFlags(1))
    )
    with trace.use_span(span):
        for _ in range(2):
            recorder.begin()
            recorder.commit_untimed()
    recorder.begin()
    recorder.commit_untimed()
    service.flush()
    assert [int.from_bytes(each) for each in kept.column("trace_id")] == [0xABC << 100] * 2 + [0]
    assert [int.from_bytes(each) for each in kept.column("parent_span_id")] == [0xDEF] * 2 + [0]
    assert kept.column("trace_flags") == [1, 1, 0]


def test_threads_lose_and_repeat_nothing(start, kept, stack):
    stack.callback(sys.setswitchinterval, sys.getswitchinterval())
    sys.setswitchinterval(1e-5)
    service, plan = start(sinks=[kept]), make.plan()
    threads = [threading.Thread(target=run, args=(service, plan, 5000)) for _ in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        service.flush()
    service.close()
    assert sorted(kept.column("sequence")) == list(range(20_000))
    assert set(kept.column("thread_id")) == {thread.native_id for thread in threads}
    assert service._ring.used == 0


def test_inferences_outlive_their_plan_and_network(start, kept):
    service, plan = start(sinks=[kept]), make.plan()
    run(service, plan, 3)
    late = service.recorder(plan)
    late.begin()
    service.flush()
    assert kept.batches[-1].in_flight == {plan.network.guid: 1}
    service.report_unload(plan.network)
    service.report_plan(plan)  # a report that crossed the unload
    service.flush()
    assert (kept.all("retired"), kept.all("unloaded")) == ([plan], [plan.network])
    late.commit_untimed()
    service.flush()
    assert kept.count == 4
    assert kept.batches[-1].plans == kept.batches[-1].retired == (plan,)


def test_a_late_sink_is_told_what_is_loaded(start, kept):
    plan = make.plan()

    class Reporter:
        def report_structure(self, service):
            service.report_plan(plan)

    service = start(Reporter())
    run(service, make.plan(network="earlier"), 2)
    service.add_sink(kept)
    service.flush()
    assert plan in kept.all("plans")
    assert list(service.accounting().values()) == [Accounting(2, not_subscribed=2)]


def test_a_full_ring_loses_whole_inferences_and_counts_them(start, kept):
    service, plan, stuck = start(sinks=[kept], ring_bytes=4096), make.plan(), threading.Event()
    service.register_counter("Test", "Stuck", "", read=stuck.wait)  # it holds up the pump
    run(service, plan, 500)
    stuck.set()
    service.close()
    assert kept.dropped["ring"] > 0
    assert kept.count + kept.dropped.total() == 500


def test_a_stuck_sink_holds_up_no_other_and_misses_no_structure(start, kept):
    stuck, plan = Stuck(), make.plan()
    service = start(sinks=[stuck, kept], ring_bytes=4096)
    for turn in range(1, 21):
        run(service, plan, 10)
        service.flush(timeout_s=0)
        eventually(lambda turn=turn: kept.count == 10 * turn)
    service.report_plan(other := make.plan(network="other"))
    assert not service.flush(timeout_s=0.05)
    stuck.free.set()
    service.close()
    account, _ = service.accounting().values()
    assert account == Accounting(200, stuck.count, stuck.dropped["queue"])
    assert account.dropped > 0
    assert stuck.all("plans") == [plan, other]


def test_a_sink_that_raises_is_told_what_it_lost(start, caplog):
    class Flaky(Kept):
        def write(self, batch):
            if 0 in [number for block in batch.inferences for number in block.sequence]:
                raise OSError("no room")
            super().write(batch)

    service, plan = start(sinks=[sink := Flaky()]), make.plan()
    for _ in range(2):
        run(service, plan)
        service.flush()
    service.close()
    assert (sink.count, sink.dropped) == (1, {"write": 1})
    assert "no room" in caplog.text


def test_a_step_of_the_wall_clock_moves_only_the_anchor(start, kept, monkeypatch):
    service, plan, real = start(sinks=[kept]), make.plan(), time.time_ns
    for step_ns in (0, -3600 * 10**9):
        monkeypatch.setattr(model.batch.time, "time_ns", lambda step=step_ns: real() + step)
        run(service, plan)
        service.flush()
    before, after = (batch.anchor for batch in kept.batches if batch.inferences)
    assert before.offset_ns - after.offset_ns == pytest.approx(3600e9, abs=1e9)
    assert kept.column("start_ns")[0] < kept.column("start_ns")[1] < now_ns()


def test_disabled_it_starts_nothing(start, kept, tmp_path):
    threads = set(threading.enumerate())
    service = start(enabled=False, sinks=[kept], address=tmp_path / "s", record=tmp_path / "r")
    run(service, make.plan(), 3)
    assert set(threading.enumerate()) <= threads
    service.close()
    assert (kept.batches, kept.closed, list(tmp_path.iterdir())) == ([], 1, [])


def test_it_may_be_closed_from_its_own_pump(start, kept):
    """As when the garbage collector finalises a session there."""
    service = start(sinks=[kept])
    run(service, make.plan(), 3)
    service.register_counter("Test", "Closer", "", read=lambda: service.close() or 0)
    eventually(lambda: kept.closed, seconds=20)
    assert kept.count == 3


def test_counters_are_increases_or_levels(start, kept):
    service, level = start(sinks=[kept]), [5 << 32]
    events = service.register_counter("Test", "Events", "")
    service.register_counter("Test", "Level", "", absolute=True, read=lambda: level[0])
    service.register_counter("Test", "Broken", "", read=lambda: 1 // 0)
    for _ in range(2):
        events.add(2)
        service.flush()
        level[0] = 3
    service.close()
    assert kept.total("Events") == 4
    assert [s.value for s in kept.all("counters") if s.counter.name == "Level"] == [5 << 32, 3]
    assert service.register_counter("Test", "Events", "") is events
    with pytest.raises(ConfigurationError, match="another definition"):
        service.register_counter("Test", "Events", "", units="bytes")


def test_a_counter_past_a_limit_is_refused_and_harms_no_other(start, tmp_path):
    service = start(record=tmp_path / "run.ltap")
    with pytest.raises(ConfigurationError, match="room for only"):
        service.register_counter("Test", "Wide", "", cores=1 << 16)
    with pytest.raises(ConfigurationError, match=r"'Wordy' are over 1024 characters"):
        service.register_counter("Test", "Wordy", "x" * 20_000)
    service.register_counter("Test", "Escaped", "\U000e0001" * 1013).add(3)
    service.close()
    assert Kept(read_capture(tmp_path / "run.ltap")).total("Escaped") == 3


def test_the_example_needs_neither_the_runtime_nor_numba():
    script = (
        "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__');"
        "assert not {'numba', 'onnx', 'layertap.runtime'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script, ROOT / "examples/profile_a_pipeline.py"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert [line.split()[:2] for line in output.splitlines()] == [
        [step, "200"] for step in ("window", "transform", "magnitude")
    ]
