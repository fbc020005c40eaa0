"""The real OpenTelemetry Collector takes what we send, and forwards it to a receiver of ours.

Its build is slow, so these tests run only when asked:

    tests/exporters/otel/collector/build.sh /tmp/otelcol
    LAYERTAP_TEST_OTELCOL=/tmp/otelcol/otelcol pytest tests/exporters/otel/test_real_collector.py
"""

import json
import os
import subprocess
from contextlib import closing

import pytest

from layertap.exporters import OtlpExporter
from tests.support.batches import ANCHOR, AWKWARD_NAMES, batch, inferences, plan
from tests.support.otlp import Receiver, attributes
from tests.support.outside import ROOT, eventually, free_port

OTELCOL = os.environ.get("LAYERTAP_TEST_OTELCOL")
pytestmark = pytest.mark.skipif(not OTELCOL, reason="opt in with LAYERTAP_TEST_OTELCOL")


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_traces_and_metrics_pass_through(protocol, compression, tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", compression)
    address, pipeline = (
        f"127.0.0.1:{free_port()}",
        {"receivers": ["otlp"], "exporters": ["otlphttp"]},
    )
    runs = inferences(plan(AWKWARD_NAMES), 1000, 200, errors={3: "Oops"}, parents={5: (1, 2, 1)})
    with Receiver() as receiver:
        settings = {
            "receivers": {"otlp": {"protocols": {protocol: {"endpoint": address}}}},
            "exporters": {"otlphttp": {"endpoint": receiver.url}},
            "service": {
                "telemetry": {"metrics": {"level": "none"}},
                "pipelines": {"traces": pipeline, "metrics": pipeline},
            },
        }
        (tmp_path / "otelcol.yml").write_text(json.dumps(settings))
        with subprocess.Popen([OTELCOL, f"--config={tmp_path / 'otelcol.yml'}"]) as otelcol:
            try:
                exporter = OtlpExporter(f"http://{address}", protocol=protocol, sample_ratio=1)
                with closing(exporter):
                    exporter.write(batch(runs))
                    assert exporter.drain(60)
                eventually(lambda: receiver.spans() and receiver.points("layertap.layer.duration"))
            finally:
                otelcol.terminate()

    assert exporter.loss is None
    assert len(receiver.spans()) == 199 * 6 + 1
    wholes = receiver.inferences()
    assert [span.end_time_unix_nano for span in wholes] == list(runs.end_ns + ANCHOR.offset_ns)
    assert (wholes[3].status.code, wholes[5].parent_span_id) == (2, (2).to_bytes(8))
    assert tuple(span.name for span in receiver.children(wholes[0])) == AWKWARD_NAMES
    (latency,) = receiver.points("layertap.inference.duration")
    assert (latency.count, sum(latency.bucket_counts), len(latency.exemplars)) == (200, 200, 1)
    layers = receiver.points("layertap.layer.duration")
    assert {attributes(each)["layer"]: each.count for each in layers} == dict.fromkeys(
        AWKWARD_NAMES, 199
    )


def test_the_compose_files_settings_are_valid():
    settings = ROOT / "dashboards" / "compose" / "otelcol.yml"
    assert subprocess.run([OTELCOL, "validate", f"--config={settings}"]).returncode == 0
