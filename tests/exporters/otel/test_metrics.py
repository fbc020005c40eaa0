"""Pre-aggregated metrics, through an application's reader and through ours."""

from contextlib import closing
from dataclasses import replace

import pytest
from opentelemetry import metrics as otel_metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from layertap.errors import ConfigurationError
from layertap.exporters import Metrics, OtelMetricProducer, OtlpExporter
from layertap.exporters.metrics import totals_of
from layertap.exporters.metrics.catalogue import BOUNDS_SECONDS
from layertap.exporters.otel import applications
from layertap.pipe import ProfilingService
from tests.support.batches import AWKWARD_NAMES, batch, inferences, plan, process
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


def worker(number, service, pod):
    resource = (("pod", pod),) if pod else ()
    return replace(process(1), runtime_id=str(number), service=service, resource=resource)


def by_resource(receiver, name):
    return [
        (attributes(each.resource), point)
        for each in receiver.resource_metrics()
        for metric in each.scope_metrics[0].metrics
        if metric.name == name
        for point in getattr(metric, metric.WhichOneof("data")).data_points
    ]


def test_each_application_has_its_own_resource_and_its_workers_add_up():
    pods = [("shop", "a"), ("shop", "a"), ("shop", "b"), ("search", ""), ("", "c"), ("", "")]
    with Receiver() as receiver, closing(OtlpExporter(receiver.url)) as exporter:
        for count, pod in enumerate(pods, 1):
            exporter.write(batch(inferences(plan(), 10, count), process=worker(count, *pod)))
    found = by_resource(receiver, "layertap.inference.duration")
    assert {(x["service.name"], x.get("pod")): point.count for x, point in found} == {
        ("shop", "a"): 3, ("shop", "b"): 3, ("search", None): 4, ("layertap", "c"): 5,
        ("layertap", None): 6,
    }  # fmt: skip
    assert len({resource["service.instance.id"] for resource, _ in found}) == 5
    assert all(point.exemplars for _, point in found)


def test_an_exporter_inside_a_named_application_has_one_resource(monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "shop")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.instance.id=mine,team=a%20b")
    with Receiver() as receiver, closing(OtlpExporter(receiver.url)) as exporter:
        exporter.write(batch(inferences(plan(), 10), process=ProfilingService().process))
    ((resource, point),) = by_resource(receiver, "layertap.processes")
    assert (resource["service.name"], resource["team"], point.as_double) == ("shop", "a b", 1)


def test_applications_are_bounded_and_forgotten_after_their_last_totals(monkeypatch):
    def processes():
        return {
            resource.attributes.get("pod"): metric.data.data_points[0].value
            for resource, (scope,) in known.collect()
            for metric in scope.metrics
            if metric.name == "layertap.processes"
        }

    monkeypatch.setattr(applications, "MAX_APPLICATIONS", 1)
    metrics, first, second = Metrics(), worker(1, "shop", "a"), worker(2, "shop", "b")
    known = applications.Applications(totals_of(metrics), delta=False)
    for each in batch(process=first), batch(process=second), batch(process=first, last=True):
        metrics.write(each)
    assert processes() == {None: 1, "a": 0}
    metrics.write(batch(process=second, last=True))
    assert processes() == {None: 0}
