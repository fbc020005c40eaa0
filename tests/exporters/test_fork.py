"""In-process exporters in an application that forks."""

import subprocess
import sys
from collections import Counter

import pytest
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

from tests.support.otlp import Receiver, attributes

APPLICATION = """
import os, socket, sys, urllib.request
from layertap.exporters import OtlpExporter, PerfettoExporter, PrometheusExporter
from layertap.pipe import ProfilingOptions, ProfilingService, Stages

url, protocol, trace = sys.argv[1:]
metrics = PrometheusExporter("127.0.0.1:0")
otlp = OtlpExporter(url, protocol=protocol, sample_ratio=1, metrics=metrics)
options = ProfilingOptions(sinks=[metrics, otlp, PerfettoExporter(trace)])
service = ProfilingService(options).start()
stages = Stages(service, "net", ["only"])

def run(count):
    for _ in range(count):
        with stages.run() as lap:
            lap()

run(10)
service.flush()
otlp.drain(60)  # the connection is open at the fork
run(5)
service.flush()  # and these spans are queued
go, release = os.pipe()
children = []
for _ in range(4):
    with metrics._totals._lock:  # as if a scrape were under way
        child = os.fork()
    if child == 0:
        os.close(release)
        run(100)
        os.read(go, 1)
        sys.exit()  # without a close
    children.append(child)

assert b'_count{network="net"} 15' in urllib.request.urlopen(metrics.url + "/metrics").read()
service.close()
socket.create_server(("127.0.0.1", int(metrics.url.rpartition(":")[2])))  # no child holds the port
os.close(release)
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
"""


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_every_process_exports_its_own_inferences_once(protocol, tmp_path):
    with Receiver(protocol=protocol) as receiver:
        arguments = [receiver.url, protocol, tmp_path / "trace.pftrace"]
        subprocess.run([sys.executable, "-c", APPLICATION, *arguments], check=True, timeout=120)
    expected = [15, 100, 100, 100, 100]

    spans = Counter()
    for each in receiver.resource_spans():
        spans[attributes(each.resource)["process.pid"]] += len(each.scope_spans[0].spans) / 2
    assert sorted(spans.values()) == expected
    assert len({span.span_id for span in receiver.spans()}) == 2 * 415
    assert sorted(p.count for p in receiver.points("layertap.inference.duration")) == expected
    resources = [attributes(each.resource) for each in receiver.resource_metrics()]
    assert len({resource["service.instance.id"] for resource in resources}) == 5

    traces = [Trace.FromString(path.read_bytes()).packet for path in tmp_path.iterdir()]
    assert sorted(sum(p.track_event.name == "net" for p in each) for each in traces) == expected
