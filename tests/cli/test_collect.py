"""`layertap collect` as a process: what it serves, how it stops, and what it refuses."""

import json
import resource
import signal
import socket
import urllib.error

import pytest
import trustme
from opentelemetry.sdk.trace import TracerProvider, sampling

from layertap.cli.collect import _parse_size
from layertap.pipe import ProfilingOptions, ProfilingService, Stages, Tls, read_capture
from tests.support.batches import AWKWARD_NAMES
from tests.support.collect import collecting
from tests.support.otlp import Receiver, attributes
from tests.support.outside import eventually, free_port, layertap
from tests.support.prometheus import get, scrape

RUNS = "inference_duration_seconds_count"
DROPPED = "dropped_inferences_total"


def run(stages, count):
    for _ in range(count):
        with stages.run() as lap:
            for _ in stages.plan.workloads:
                lap()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_flushes_spans_metrics_and_the_recording(stop, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    address, folder = tmp_path / "s", tmp_path / "record"
    options = ["--listen", address, "--record", folder, "--sample-ratio=0", "--slow-seconds=60"]
    with (
        Receiver() as receiver,
        collecting(*options, "--otlp", receiver.url) as collector,
        ProfilingService(ProfilingOptions(address=address)) as service,
    ):
        stages = Stages(service, "net", AWKWARD_NAMES)
        assert service.wait_for_profiler(60)
        run(stages, 20)
        callers = []
        for sampler in sampling.ALWAYS_ON, sampling.ALWAYS_OFF:
            with TracerProvider(sampler).get_tracer("app").start_as_current_span("call") as span:
                run(stages, 1)
            callers.append(span.get_span_context())
        eventually(lambda: scrape(collector.url).total(RUNS) == 22)
        assert scrape(collector.url).total("collector_events_total", event="accepted") == 1
        assert not receiver.requests
        collector.send_signal(stop)
        assert (collector.wait(60), collector.stderr.read()) == (0, "")

    first, called = receiver.inferences()
    assert attributes(first)["layertap.sequence"] == 0
    assert tuple(span.name for span in receiver.children(first)) == AWKWARD_NAMES
    assert int.from_bytes(called.trace_id) == callers[0].trace_id
    assert int.from_bytes(called.parent_span_id) == callers[0].span_id
    assert receiver.points("layertap.inference.duration")[-1].count == 22
    assert sum(len(runs) for batch in read_capture(folder) for runs in batch.inferences) == 22
    assert not address.exists()


def test_the_live_report_is_served_beside_the_metrics(tmp_path):
    with (
        collecting("--listen", tmp_path / "s") as collector,
        ProfilingService(ProfilingOptions(address=tmp_path / "s")) as service,
    ):
        stages = Stages(service, "net", ["only"])
        assert service.wait_for_profiler(60)
        run(stages, 5)

        def counts():
            report = json.loads(get(f"{collector.url}/report.json"))
            return [network["inferences"] for network in report["networks"]]

        eventually(lambda: counts() == [5])
        assert b"<html" in get(collector.url)


def test_tcp_admits_only_a_client_with_a_certificate(tmp_path):
    authority, address = trustme.CA(), f"tcp://127.0.0.1:{free_port()}"
    issued = authority.issue_cert("127.0.0.1")
    blobs = issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem
    files = [tmp_path / name for name in ("certificate", "key", "authority")]
    for blob, file in zip(blobs, files, strict=True):
        blob.write_to_path(file)
    options = [f"--tls-{file.name}={file}" for file in files]
    with collecting("--listen", address, "--allow-user=65534", *options) as collector:

        def events(event):
            return scrape(collector.url).total("collector_events_total", event=event)

        with ProfilingService(ProfilingOptions(address=address)):
            eventually(lambda: events("cut_off"))
        assert scrape(collector.url).total("processes") == 0
        with ProfilingService(ProfilingOptions(address=address, tls=Tls(*files))) as service:
            assert service.wait_for_profiler(60)


def test_a_port_in_use_is_one_line_and_leaves_no_socket(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        http = f"127.0.0.1:{taken.getsockname()[1]}"
        result = layertap("collect", "--http", http, "--listen", tmp_path / "s")
    assert result.returncode == 1
    assert (
        result.stderr == f"layertap: error: cannot serve HTTP on {http}: Address already in use\n"
    )
    assert not list(tmp_path.iterdir())


def test_a_second_collector_on_one_address_leaves_the_first_alone(tmp_path):
    with collecting("--listen", tmp_path / "s"):
        result = layertap("collect", "--http=:0", "--listen", tmp_path / "s")
        assert (result.returncode, result.stderr.count("\n")) == (1, 1)
        with ProfilingService(ProfilingOptions(address=tmp_path / "s")) as service:
            assert service.wait_for_profiler(60)


@pytest.mark.parametrize(
    ("option", "status", "message"),
    [
        ("--otlp=nowhere", 1, "'nowhere' is not an OTLP URL"),
        ("--record-size=lots", 2, "not a size"),
        ("--tls-key=key.pem", 2, "together"),
    ],
)
def test_a_bad_option_is_named(option, status, message, tmp_path):
    result = layertap("collect", "--http=:0", "--listen", tmp_path / "s", option)
    assert result.returncode == status
    assert message in result.stderr


def test_sizes():
    assert list(map(_parse_size, ["12", "500MB", "1.5 GiB", "2k"])) == [
        12,
        5 * 10**8,
        3 << 29,
        2000,
    ]


def test_a_full_disk_shows_in_the_metrics_and_in_the_health(tmp_path):
    address, usual = tmp_path / "s", resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        collecting("--listen", address, "--record", tmp_path / "record") as collector,
        ProfilingService(ProfilingOptions(address=address)) as service,
    ):
        stages = Stages(service, "net", ["only"])
        assert service.wait_for_profiler(60)
        resource.prlimit(collector.pid, resource.RLIMIT_FSIZE, (100, usual[1]))
        run(stages, 30)
        service.flush()
        eventually(lambda: scrape(collector.url).total(DROPPED, stage="write") == 30)
        with pytest.raises(urllib.error.HTTPError, match="503") as refusal:
            get(f"{collector.url}/healthz")
        with refusal.value as answer:
            assert b"cannot write" in answer.read()
        resource.prlimit(collector.pid, resource.RLIMIT_FSIZE, usual)
        run(stages, 1)
        service.close()
        eventually(lambda: scrape(collector.url).total(RUNS) == 31)
        assert get(f"{collector.url}/healthz/") == b"ok\n"


def test_every_command_takes_a_collector_as_host_and_port():
    with collecting("--listen", f"localhost:{free_port()}") as collector:
        address = f"localhost:{collector.url.rpartition(':')[2]}"
        assert b"layertap_" in get(f"{collector.url}/metrics/")
        for command, form in ("top", "{}"), ("report", "{}/"), ("explain", "http://{}/metrics/"):
            done = layertap(command, form.format(address))
            assert done.returncode == 0, done.stderr
        assert f"{address} has no timed inference" in layertap("diff", address, address).stderr
