"""Retries, throttling and loss, over both transports, as the OTLP specification lays them down."""

import email.utils
import re
import socket
import ssl
import threading
import time
import tracemalloc
from contextlib import closing, suppress

import grpc
import pytest
import trustme
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from layertap.exporters import Metrics, OtlpExporter
from layertap.exporters.otel import exporter as exporter_module
from layertap.exporters.otel import sender
from layertap.exporters.otel.settings import GRPC, HTTP
from layertap.exporters.otel.transport import _retry_after
from layertap.pipe import ProfilingOptions, ProfilingService, Stages
from tests.support.batches import batch, inferences, plan
from tests.support.otlp import Receiver, Reply
from tests.support.outside import eventually, free_port
from tests.support.prometheus import Samples


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(sender, "FIRST_BACKOFF_S", 0.01)


def traces(url, metrics, **options):
    return OtlpExporter(url, signals=["traces"], sample_ratio=1, metrics=metrics, **options)


def counted(metrics, name, **labels):
    return Samples.of(metrics).total(f"otel_{name}", **labels)


def send_eight_spans(receiver, protocol=HTTP):
    metrics = Metrics()
    with closing(traces(receiver.url, metrics, protocol=protocol)) as exporter:
        exporter.write(batch(inferences(plan(), 10, 2)))
        assert exporter.drain(60)
    return metrics


def retry_info(seconds):
    info, status = RetryInfo(), Status()
    info.retry_delay.FromMilliseconds(int(seconds * 1000))
    status.details.add().Pack(info)
    return {"grpc-status-details-bin": status.SerializeToString()}


@pytest.mark.parametrize(
    ("protocol", "statuses"),
    [(HTTP, [429, 502, 503, 504]), (GRPC, ["UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED"])],
)
def test_passing_failures_are_retried(protocol, statuses):
    with Receiver(*map(Reply, statuses), protocol=protocol) as receiver:
        metrics = send_eight_spans(receiver, protocol)
    assert len(receiver.spans()) == counted(metrics, "exported_total") == 8
    assert counted(metrics, "retries_total") == len(statuses)
    assert counted(metrics, "dropped_total") == 0


@pytest.mark.parametrize(
    ("protocol", "reply"),
    [
        *((HTTP, Reply(status)) for status in (400, 401, 413, 500)),
        (HTTP, Reply(307, headers={"Location": "/elsewhere"})),
        (HTTP, Reply(body=b"<p>Sign in", headers={"Content-Type": "text/html; charset=utf-8"})),
        (HTTP, Reply(body=bytes(5 << 20))),
        *((GRPC, Reply(code)) for code in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED")),
    ],
)
def test_lasting_failures_are_not_retried(protocol, reply):
    with Receiver(reply, protocol=protocol) as receiver:
        metrics = send_eight_spans(receiver, protocol)
    assert len(receiver.requests) == 1
    assert counted(metrics, "dropped_total", reason="refused") == 8
    assert counted(metrics, "exported_total") == 0


@pytest.mark.parametrize(
    ("protocol", "reply"),
    [
        (HTTP, Reply(429, headers={"Retry-After": "1"})),
        (GRPC, Reply("RESOURCE_EXHAUSTED", headers=retry_info(1))),
    ],
)
def test_the_receivers_pause_is_honoured(protocol, reply):
    with Receiver(reply, protocol=protocol) as receiver:
        send_eight_spans(receiver, protocol)
    first, second = receiver.requests
    assert second.time - first.time >= 1
    assert first.body == second.body


def test_backoff_comes_on_top_of_the_receivers_pause(monkeypatch):
    monkeypatch.setattr(sender, "FIRST_BACKOFF_S", 0.2)
    with Receiver(Reply(503, headers={"Retry-After": "0.2"})) as receiver:
        send_eight_spans(receiver)
    first, second = receiver.requests
    assert second.time - first.time >= 0.3


@pytest.mark.parametrize(
    ("opening", "message"),
    [
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", "timed out"),
        (b"\0\0\0\4\0\0\0\0\0", "a port for gRPC"),
    ],
)
def test_an_answer_that_never_ends_is_given_up(monkeypatch, opening, message):
    def drip():
        with server.accept()[0] as peer, suppress(OSError):
            peer.sendall(opening)
            while True:
                peer.sendall(b"1\r\n \r\n")
                time.sleep(0.01)

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1000")
    monkeypatch.setattr(sender, "FIRST_BACKOFF_S", 10)  # so that there is one attempt
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=drip, daemon=True).start()
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with closing(traces(url, None, wait=True)) as sink:
            sink.write(batch(inferences(plan(), 10)))
            assert sink.drain(60)
    assert message in sink.loss


def test_retry_after_may_be_a_date_or_nonsense():
    assert 900 < _retry_after(email.utils.formatdate(time.time() + 1000, usegmt=True)) <= 1000
    assert [_retry_after(text) for text in ("", "soon", "-5", "nan")] == [0] * 4


@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_a_partial_success_is_a_loss_and_is_not_retried(protocol, caplog):
    part = {"rejected_spans": 3, "error_message": "too old"}
    reply = Reply(body=ExportTraceServiceResponse(partial_success=part).SerializeToString())
    with Receiver(reply, protocol=protocol) as receiver:
        metrics = send_eight_spans(receiver, protocol)
    assert len(receiver.requests) == 1
    assert counted(metrics, "dropped_total", reason="rejected") == 3
    assert counted(metrics, "exported_total") == 5
    assert "too old" in caplog.text


def test_rejected_metric_points_are_a_loss_too():
    response = ExportMetricsServiceResponse(partial_success={"rejected_data_points": 2})
    with Receiver(Reply(body=response.SerializeToString())) as receiver:
        exporter = OtlpExporter(receiver.url, signals=["metrics"])
        exporter.close()
    assert exporter.loss.startswith("2 metric points")


@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_spans_wait_for_a_receiver_that_starts_late(protocol, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    port, metrics = free_port(), Metrics()
    with closing(traces(f"http://127.0.0.1:{port}", metrics, protocol=protocol)) as exporter:
        exporter.write(batch(inferences(plan(), 10)))
        eventually(lambda: counted(metrics, "retries_total"))
        with Receiver(protocol=protocol, port=port) as receiver:
            assert exporter.drain(60)
    assert len(receiver.spans()) == 4


@pytest.fixture(params=["down", "slow", "429"])
def sick_receiver(request, monkeypatch):
    monkeypatch.setattr(exporter_module, "CLOSE_SECONDS", 0.1)
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "2000")
    release = threading.Event()
    reply = Reply(429, headers={"Retry-After": "30"})
    with Receiver(otherwise=Reply(after=release) if request.param == "slow" else reply) as receiver:
        yield f"http://127.0.0.1:{free_port()}" if request.param == "down" else receiver.url
        release.set()


def test_a_sick_receiver_leaves_memory_flat_and_every_span_accounted_for(sick_receiver):
    metrics, news = Metrics(), batch(inferences(plan(), 10, 1000))
    with closing(traces(sick_receiver, metrics)) as exporter:
        exporter.write(news)
        full = counted(metrics, "queue_bytes")
        tracemalloc.start()
        for _ in range(300):
            exporter.write(news)
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert grown < 3 * full  # the request under way; all of them would be 600 times as much
        assert counted(metrics, "queue_bytes") == full
    assert counted(metrics, "dropped_total", reason="shutdown") == 2000
    assert counted(metrics, "dropped_total") == 301 * 4000
    assert counted(metrics, "exported_total") == 0


def test_a_sick_receiver_costs_no_inference_and_no_metric(sick_receiver):
    metrics = Metrics()
    service = ProfilingService(ProfilingOptions(sinks=[metrics, traces(sick_receiver, metrics)]))
    with closing(service):
        service.start()
        stages = Stages(service, "net", ["only"])
        for _ in range(5000):
            with stages.run() as lap:
                lap()
    found = Samples.of(metrics)
    assert found.total("inference_duration_seconds_count") == 5000
    assert found.total("dropped_inferences_total") == 0
    assert found.total("otel_dropped_total") == 10_000


def test_a_failure_is_kept_when_ordinary_spans_have_filled_the_queue(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "40")
    release, chain = threading.Event(), plan()
    with Receiver(Reply(after=release)) as receiver, closing(traces(receiver.url, None)) as sink:
        sink.write(batch(inferences(chain, 10, 100)))
        sink.write(batch(inferences(chain, 10, 100, start_ns=10**10, errors={50: "Oops"})))
        release.set()
    assert [span.status.code for span in receiver.inferences()] == [0] * 10 + [2]


def test_a_request_is_given_up_in_the_end(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "200")
    metrics = Metrics()
    with closing(traces(f"http://me:secret@127.0.0.1:{free_port()}", metrics, wait=True)) as sink:
        sink.write(batch(inferences(plan(), 10)))
        assert sink.drain(60)
    assert counted(metrics, "dropped_total", reason="unreachable") == 4
    assert "Connection refused" in sink.loss
    assert "secret" not in sink.loss


def test_waiting_loses_nothing_through_a_small_queue(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "40")
    with Receiver() as receiver, closing(traces(receiver.url, None, wait=True)) as exporter:
        exporter.write(batch(inferences(plan(), 10, 100)))
    assert (len(receiver.spans()), exporter.loss) == (400, None)


@pytest.mark.parametrize("protocol", [HTTP, GRPC])
def test_mutual_tls_headers_and_gzip(protocol, monkeypatch, tmp_path):
    authority = trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.example")
    for option, blob in [
        ("CERTIFICATE", authority.cert_pem),
        ("CLIENT_CERTIFICATE", client.cert_chain_pems[0]),
        ("CLIENT_KEY", client.private_key_pem),
    ]:
        blob.write_to_path(tmp_path / option)
        monkeypatch.setenv(f"OTEL_EXPORTER_OTLP_{option}", str(tmp_path / option))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20x, tenant=a")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    (tmp_path / "netrc").write_text("default login other password other")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    if protocol == GRPC:
        pair = server.private_key_pem.bytes(), server.cert_chain_pems[0].bytes()
        tls = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)
    else:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.verify_mode = ssl.CERT_REQUIRED
        server.configure_cert(tls)
        authority.configure_trust(tls)
    with Receiver(protocol=protocol, tls=tls) as receiver:
        send_eight_spans(receiver, protocol)
    headers = receiver.requests[0].headers
    assert (headers["authorization"], headers["tenant"]) == ("Bearer x", "a")
    assert re.match(r"layertap/\S+ Python/3", headers["user-agent"])
    assert protocol == GRPC or headers["content-encoding"] == "gzip"
    assert len(receiver.spans()) == 8


def test_many_exporters_wait_only_once_for_a_silent_receiver(monkeypatch):
    monkeypatch.setattr(exporter_module, "CLOSE_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        exporters = [OtlpExporter(address, signals=["traces"]) for _ in range(30)]
        began = time.monotonic()
        for exporter in exporters:
            exporter.write(batch(inferences(plan(), 10)))
            exporter.close()
        assert time.monotonic() - began < 15
    assert all(f"4 spans did not reach http://{address}" in each.loss for each in exporters)
