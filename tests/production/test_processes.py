"""Forks, signals, exits, full disks and clock steps: the real runtime and the real collector."""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from layertap.pipe import read_capture
from tests.support.collect import collecting
from tests.support.otlp import Receiver
from tests.support.outside import ROOT, eventually, layertap
from tests.support.prometheus import scrape

RUN = "inference_duration_seconds_count"


@pytest.fixture
def collector(tmp_path):
    with collecting("--listen", tmp_path / "socket") as process:
        yield process


@contextmanager
def application(name, folder):
    """It and its workers are a process group, which does not outlive the test."""
    path = os.pathsep.join([str(ROOT), *sys.path])
    settings = {"LAYERTAP_ADDRESS": str(folder / "socket"), "PYTHONPATH": path}
    with subprocess.Popen(
        [sys.executable, "-m", "tests.production.application", name],
        cwd=folder,
        env=os.environ | settings | {"OPENBLAS_NUM_THREADS": "1"},
        text=True,
        process_group=0,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ending(process):
    said, complaints = process.communicate(timeout=120)
    return process.returncode, said, complaints


def run_quietly(name, folder):
    with application(name, folder) as process:
        status, said, complaints = ending(process)
    assert (status, complaints) == (0, ""), complaints
    return said


def hundred_more(process):
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "done\n"


def settled(collector):
    """Its metrics, once every process has gone."""

    def samples():
        found = scrape(collector.url)
        return found.total(RUN) and not found.total("processes") and found

    return eventually(samples)


def recorded(capture):
    return sum(batch.inference_count for batch in read_capture(capture))


def test_forks_while_another_thread_imports_loads_plans_compiles_or_infers(collector, tmp_path):
    run_quietly("forks", tmp_path)
    samples = settled(collector)
    counts = {each.labels["network"]: each.value for each in samples.named(RUN) if each.value}
    assert counts == {"pool": 400, "load": 400, "plan": 401, "compile": 400, "inference": 402}
    assert not samples.total("dropped_inferences_total")


def test_forks_under_load_count_their_own_inferences(collector, tmp_path):
    run_quietly("forks_under_load", tmp_path)
    assert settled(collector).total(RUN, network="net") == 1201
    assert sorted(map(recorded, tmp_path.glob("run*.ltap"))) == [1, *[100] * 12]


def test_a_pool_s_workers_flush_when_it_ends_them(collector, tmp_path):
    run_quietly("pools", tmp_path)
    assert settled(collector).total(RUN) == 4 * 400


def test_a_terminated_worker_ends_as_it_would_without_us(collector, tmp_path):
    assert run_quietly("terminates_workers", tmp_path).split() == ["-15", "7", "-15"]
    assert settled(collector).total(RUN) == 300


def test_spawned_workers(collector, tmp_path):
    run_quietly("spawns", tmp_path)
    assert settled(collector).total(RUN, network="net") == 200


def test_interrupted_inferences_leave_the_session_whole(collector, tmp_path):
    finished = int(run_quietly("interrupts", tmp_path))
    samples = settled(collector)
    failed = samples.total("inference_errors_total", error_type="KeyboardInterrupt")
    assert failed and finished <= samples.total(RUN) - failed <= finished + 3000 - failed
    assert recorded(tmp_path / "run.ltap") == samples.total(RUN)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_has_its_usual_effect_and_spoils_nothing(collector, tmp_path, stop):
    with application("serves", tmp_path) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(stop)
        status, _, complaints = ending(process)
    assert status == -stop
    counts = settled(collector).total(RUN), recorded(tmp_path / "run.ltap")
    assert min(counts) >= 100
    if stop == signal.SIGINT:
        assert counts[0] == counts[1] and complaints.count("Traceback") == 1


def test_an_application_that_exits_on_sigterm_loses_nothing(collector, tmp_path):
    with application("handles_sigterm", tmp_path) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert ending(process) == (0, "", "")
    assert settled(collector).total(RUN) == recorded(tmp_path / "run.ltap") == 100


def test_exit_without_close_neither_awaits_nor_upsets_daemon_threads(collector, tmp_path):
    run_quietly("leaves_threads_running", tmp_path)
    assert settled(collector).total(RUN) == recorded(tmp_path / "run.ltap") >= 100


def test_the_garbage_collector_may_find_a_session_on_any_thread(collector, tmp_path):
    run_quietly("drops_sessions", tmp_path)
    assert settled(collector).total(RUN) == 300


def test_a_full_disk_costs_counted_telemetry_and_nothing_else(collector, tmp_path):
    with application("fills_the_disk", tmp_path) as process:
        status, said, complaints = ending(process)
    assert status == 0 and "Traceback" not in complaints
    assert "run.ltap: File too large" in complaints
    assert "record: 200 written, 100 dropped" in said
    assert "(PerfettoExporter): 100 written, 200 dropped" in said
    assert settled(collector).total(RUN) == 300
    report = json.loads(layertap("report", tmp_path / "run.ltap", "--json").stdout)
    assert (report["networks"][0]["inferences"], report["dropped_inferences"]) == (200, 100)
    packets = Trace.FromString((tmp_path / "run.pftrace").read_bytes()).packet
    assert sum("inference" in packet.track_event.categories for packet in packets) == 100


def test_a_collector_whose_disk_fills_goes_on_and_then_is_killed_and_replaced(tmp_path):
    recording = tmp_path / "recording"
    options = "--listen", tmp_path / "socket", "--record", recording

    def heard(collector, count):
        eventually(lambda: scrape(collector.url).total(RUN) == count)

    with application("obeys", tmp_path) as process:
        with collecting(*options) as first:
            hundred_more(process)
            heard(first, 100)
            room = next(recording.iterdir()).stat().st_size + 99
            usual = resource.prlimit(first.pid, resource.RLIMIT_FSIZE)
            for count, limits in ((200, (room, usual[1])), (300, usual)):
                resource.prlimit(first.pid, resource.RLIMIT_FSIZE, limits)
                hundred_more(process)
                heard(first, count)
            first.kill()
            first.wait()
        assert recorded(recording) == 200 and (tmp_path / "socket").exists()
        with collecting(*options) as second:
            hundred_more(process)
            assert ending(process) == (0, "", "")
            assert settled(second).total(RUN) == 100
    report = json.loads(layertap("report", recording, "--json").stdout)
    assert (report["networks"][0]["inferences"], report["dropped_inferences"]) == (300, 100)


def test_a_step_of_the_wall_clock_moves_spans_and_changes_no_duration(tmp_path):
    with Receiver() as receiver:
        options = "--listen", tmp_path / "socket", "--otlp", receiver.url, "--sample-ratio", 1
        with collecting(*options) as collector:
            run_quietly("steps_the_clock", tmp_path)
            assert settled(collector).total("inference_duration_seconds_bucket", le="10.0") == 300
            collector.terminate()
            assert collector.wait(60) == 0
    spans = receiver.inferences()
    days = [round((x.start_time_unix_nano - spans[0].start_time_unix_nano) / 864e11) for x in spans]
    assert days == [0] * 100 + [1] * 100 + [2] * 100
    assert all(0 < x.end_time_unix_nano - x.start_time_unix_nano < 10e9 for x in receiver.spans())
    assert recorded(tmp_path / "run.ltap") == 300
