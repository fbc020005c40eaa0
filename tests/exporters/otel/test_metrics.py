"""Pre-aggregated metrics, through an application's reader and through ours."""

from contextlib import closing

import pytest
from opentelemetry import metrics as otel_metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from layertap.errors import ConfigurationError
from layertap.exporters import Metrics, OtelMetricProducer, OtlpExporter
from layertap.exporters.metrics.catalogue import BOUNDS_SECONDS
from tests.support.batches import AWKWARD_NAMES, batch, inferences, plan
from tests.support.otlp import Receiver, attributes
from tests.support.outside import eventually


@pytest.mark.parametrize(("delta", "counts"), [(False, [5, 10]), (True, [5, 5])])
def test_an_applications_reader_gets_the_totals(delta, counts):
    metrics, chain = Metrics(), plan()
    reader = InMemoryMetricReader(metric_producers=[OtelMetricProducer(metrics, delta=delta)])
    provider, points = MeterProvider([reader]), []
    for _ in counts:
        metrics.write(batch(inferences(chain, 1000, 5)))
        (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
        found = {metric.name: metric for metric in scope.metrics}
        points += found["layertap.inference.duration"].data.data_points
        assert found["layertap.processes"].data.data_points[0].value == 1
    provider.shutdown()
    assert found["layertap.inference.duration"].unit == "s"
    assert [point.count for point in points] == counts
    assert [point.bucket_counts[BOUNDS_SECONDS.index(3e-6)] for point in points] == counts
    assert [point.sum for point in points] == pytest.approx([3e-6 * count for count in counts])
    start = points[0].time_unix_nano if delta else points[0].start_time_unix_nano
    assert points[1].start_time_unix_nano == start


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_totals_are_sent_at_close_with_exemplars(protocol):
    names = (*AWKWARD_NAMES, *map(str, range(600)))
    before = otel_metrics.get_meter_provider()
    with (
        Receiver(protocol=protocol) as receiver,
        closing(OtlpExporter(receiver.url, protocol=protocol, sample_ratio=0)) as exporter,
    ):
        exporter.write(batch(inferences(plan(names), 1000, 5)))
    layers = receiver.points("layertap.layer.duration")
    assert [(attributes(point)["layer"], point.count) for point in layers] == [
        (name, 5) for name in names
    ]
    (whole,), (span,) = receiver.points("layertap.inference.duration"), receiver.inferences()
    assert not whole.HasField("min")
    assert [exemplar.trace_id for exemplar in whole.exemplars] == [span.trace_id]
    assert receiver.points("layertap.otel.exported")[0].as_double == len(names) + 1
    assert otel_metrics.get_meter_provider() is before


def test_the_interval_and_temporality_variables(monkeypatch):
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "50")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "Delta")
    with Receiver() as receiver, closing(OtlpExporter(receiver.url)) as exporter:
        exporter.write(batch(inferences(plan(), 1000, 5)))
        eventually(lambda: len(receiver.points("layertap.inference.duration")) > 2)
    assert sum(point.count for point in receiver.points("layertap.inference.duration")) == 5


def test_metrics_of_another_kind_are_refused():
    with pytest.raises(ConfigurationError, match="not MeterProvider"):
        OtelMetricProducer(MeterProvider())


@pytest.mark.parametrize(("variable", "writers"), [("", 2), ("service.instance.id=mine", 1)])
def test_two_exporters_of_one_process_write_series_of_their_own(monkeypatch, variable, writers):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", variable)
    with Receiver() as receiver:
        for _ in range(2):
            OtlpExporter(receiver.url).close()
    resources = [attributes(each.resource) for each in receiver.resource_metrics()]
    assert len({resource["service.instance.id"] for resource in resources}) == writers
    assert {resource["service.name"] for resource in resources} == {"layertap"}
