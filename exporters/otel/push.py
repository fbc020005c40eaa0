"""Pushes metrics periodically: the SDK's reader collects them, and our sender delivers them.

The SDK's own exporter reports a partial success as a success, and counts no losses.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    MetricExporter,
    MetricExportResult,
    MetricsData,
    PeriodicExportingMetricReader,
    ResourceMetrics,
    ScopeMetrics,
)
from opentelemetry.sdk.resources import Resource

from ..metrics import Totals, catalogue
from . import settings
from .applications import Applications
from .producer import TotalsProducer
from .sender import EncodedRequest, Sender

POINTS_PER_REQUEST = 250
"""Few enough to stay below the size limit of a request, even with the longest labels."""


def start_pushing(totals: Totals, sender: Sender) -> MeterProvider:
    """Start queueing the totals on `sender` at every export interval.

    Returns the private provider that does so. Its `shutdown` queues them one last time.
    """
    preference = settings.choice(
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
        ("cumulative", "delta", "lowmemory"),
        "cumulative",
    )
    delta = preference != "cumulative"
    reader = PeriodicExportingMetricReader(
        _QueueingExporter(sender, Applications(totals, delta)),
        settings.number("OTEL_METRIC_EXPORT_INTERVAL", 60_000, least=1),
        export_timeout_millis=30_000,
        metric_producers=[TotalsProducer(totals, delta, catalogue.OF_THE_EXPORTER)],
    )
    return MeterProvider([reader], Resource.get_empty(), shutdown_on_exit=False)


class _QueueingExporter(MetricExporter):
    """An SDK exporter that encodes metrics and puts them on a sender's queue.

    A reader has one resource, so it supplies only our own health. The applications' are added here.
    """

    def __init__(self, sender: Sender, applications: Applications) -> None:
        super().__init__()
        self._sender, self._applications, self._shut = sender, applications, False

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> MetricExportResult:
        if self._shut:  # the SDK runs even a finished reader once more in a forked child
            return MetricExportResult.FAILURE
        for resource, scopes in self._applications.collect():
            self._queue(resource, scopes)
        for health in metrics_data.resource_metrics:
            self._queue(self._applications.own_resource, health.scope_metrics)
        return MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        self._shut = True
        self._applications.close()

    def _queue(self, resource: Resource, scopes: Iterable[ScopeMetrics]) -> None:
        for part, points in _split(resource, scopes):
            if min(self._sender.room()) > 0:
                self._sender.put([EncodedRequest(encode_metrics(part).SerializeToString(), points)])
            else:
                self._sender.drop(points, "queue_full", "the queue is full")


def _split(resource: Resource, scopes: Iterable[ScopeMetrics]) -> Iterator[tuple[MetricsData, int]]:
    """Yield parts of at most `POINTS_PER_REQUEST` points, each with its number of points."""
    for scope in scopes:
        for metric in scope.metrics:
            for first in range(0, len(metric.data.data_points), POINTS_PER_REQUEST):
                points: Any = metric.data.data_points[first : first + POINTS_PER_REQUEST]
                part = replace(metric, data=replace(metric.data, data_points=points))
                whole = ResourceMetrics(resource, [replace(scope, metrics=[part])], "")
                yield MetricsData([whole]), len(points)
