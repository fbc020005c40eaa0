"""`layertap export`, from a real capture to real readers."""

import os

import numpy as np
import pytest

from layertap.pipe import ProfilingOptions, ProfilingService, Stages, read_capture
from layertap.runtime import Graph, InferenceSession
from tests.support.batches import AWKWARD_NAMES
from tests.support.otlp import Receiver, Reply, attributes
from tests.support.outside import layertap
from tests.support.perfetto import engine
from tests.support.prometheus import Samples, check_metrics


def record(count, **options):
    with ProfilingService(ProfilingOptions(**options)) as service:
        stages = Stages(service, "net", AWKWARD_NAMES)
        for _ in range(count):
            with stages.run() as lap:
                for _ in AWKWARD_NAMES:
                    lap()


@pytest.fixture
def capture(tmp_path):
    record(50, record=(path := tmp_path / "un café.capture"))
    return path


def test_one_capture_goes_to_all_three(capture, tmp_path):
    trace, text = tmp_path / "out.pftrace", tmp_path / "out.prom"
    with Receiver() as receiver:
        outputs = ["--perfetto", trace, "--prometheus", text, "--otlp", receiver.url]
        result = layertap("export", capture, *outputs)
    assert result.returncode == 0, result.stderr
    totals = sum(runs.layer_ns.sum(0) for each in read_capture(capture) for runs in each.inferences)
    expected = sorted((name, 50, ns) for name, ns in zip(AWKWARD_NAMES, totals, strict=True))

    with engine(trace) as query:
        sql = "select name, count(*) n, sum(dur) ns from slice where category = 'layer' group by 1"
        assert sorted(query(sql)) == expected
    check_metrics(text.read_bytes())
    for name, count, ns in expected:
        spans = [span for span in receiver.spans() if span.name == name]
        assert len(spans) == count
        assert sum(span.end_time_unix_nano - span.start_time_unix_nano for span in spans) == ns
        seconds = Samples.parse(text.read_bytes()).total("layer_duration_seconds_sum", layer=name)
        assert seconds == pytest.approx(ns / 1e9)


def test_a_named_application_with_changing_shapes(tmp_path, monkeypatch):
    graph, capture, trace = Graph("model"), tmp_path / "capture", tmp_path / "trace"
    x = graph.add_input("x", ("n", 8))
    graph.add_output(graph.add_layer("MatMul", x, np.eye(8, dtype=np.float32), name="dense"))
    monkeypatch.setenv("OTEL_SERVICE_NAME", "shop")
    with InferenceSession(graph, profiling=ProfilingOptions(record=capture)) as session:
        for n in range(1, 41):
            session.run(None, {"x": np.ones((n, 8))})
    monkeypatch.delenv("OTEL_SERVICE_NAME")
    with Receiver() as receiver:
        outputs = ["--perfetto", trace, "--prometheus=-", "--otlp", receiver.url]
        found = Samples.parse(layertap("export", capture, *outputs).stdout.encode())

    flops = [2 * n * 8 * 8 for n in range(1, 41)]
    assert found.total("layer_flops_total", service="shop", layer="dense") == sum(flops)
    assert found.total("preparation_seconds", during="load") == pytest.approx(
        found.total("network_load_seconds")
    )
    dense = [attributes(span) for span in receiver.spans() if span.name == "dense"]
    assert sorted(each["layertap.flops"] for each in dense) == flops
    assert attributes(receiver.resource_spans()[0].resource)["service.name"] == "shop"
    with engine(trace) as query:
        for part in "inputs", "planning":
            seconds = found.total("inference_overhead_seconds_total", part=part)
            spans = [span for span in receiver.spans() if span.name == part]
            ns = sum(span.end_time_unix_nano - span.start_time_unix_nano for span in spans)
            assert query(f"select sum(dur) ns from slice where name = '{part}'") == [(ns,)]
            assert ns == round(seconds * 1e9) > 0


def test_a_file_of_arms_own_packets_ends_when_it_was_last_written(tmp_path):
    path, written_ns = tmp_path / "standard.bin", 1_700_000_000 * 10**9
    record(3, file_only=True, outgoing_capture=path)
    os.utime(path, ns=(written_ns, written_ns))
    with Receiver() as receiver:
        assert layertap("export", path, "--otlp", receiver.url).returncode == 0
    assert len(receiver.inferences()) == 3
    assert receiver.inferences()[-1].end_time_unix_nano == written_ns


def test_a_receivers_refusal_fails_the_command(capture):
    with Receiver(otherwise=Reply(401)) as receiver:
        result = layertap("export", capture, "--otlp", receiver.url)
    assert result.returncode == 1
    assert f"300 spans did not reach {receiver.url}/v1/traces: HTTP 401" in result.stderr


def test_a_failure_harms_no_file(capture, tmp_path):
    earlier = tmp_path / "earlier.pftrace"
    earlier.write_text("not a capture")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for source, target, message in [
        (tmp_path / "absent", earlier, "absent"),
        (earlier, tmp_path / "new", "earlier.pftrace"),
        ("", earlier, "name is empty"),
        ("http://127.0.0.1:1", earlier, "--record"),
        (capture, capture, "is a capture"),
        (capture, tmp_path / "no" / "folder", "folder: No such file"),
    ]:
        result = layertap("export", source, "--perfetto", target)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        assert message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_dash_is_the_standard_output_and_a_private_file_stays_private(capture, tmp_path):
    (trace := tmp_path / "trace").touch(0o600)
    result = layertap("export", capture, "--prometheus=-", "--perfetto", trace, "--sample-ratio=1")
    assert Samples.parse(result.stdout.encode()).total("inference_duration_seconds_count") == 50
    assert (trace.stat().st_size > 0, trace.stat().st_mode & 0o777) == (True, 0o600)
    assert "do nothing without --otlp" in result.stderr


def test_an_export_that_is_turned_off_is_no_success(capture, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with Receiver() as receiver:
        result = layertap("export", capture, "--otlp", receiver.url)
    assert (result.returncode, receiver.requests) == (1, [])
    assert "OTEL_SDK_DISABLED" in result.stderr


def test_an_output_is_required(capture):
    assert layertap("export", capture).returncode == 2
