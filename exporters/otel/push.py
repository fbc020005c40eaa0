"""Pushes metrics periodically: the SDK's reader collects them, and our sender delivers them.

The SDK's own exporter reports a partial success as a success, and counts no losses.
"""

import socket
import uuid
from collections.abc import Iterator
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
)
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from ...pipe.fork import restart_after_fork
from ..metrics import Metrics
from . import settings
from .producer import OtelMetricProducer
from .sender import EncodedRequest, Sender

POINTS_PER_REQUEST = 250
"""Few enough to stay below the size limit of a request, even with the longest labels."""


def start_pushing(metrics: Metrics, sender: Sender) -> MeterProvider:
    """Start queueing the totals on `sender` at every export interval.

    Returns the private provider that does so. Its `shutdown` queues them one last time.
    """
    preference = settings.choice(
        "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE",
        ("cumulative", "delta", "lowmemory"),
        "cumulative",
    )
    reader = PeriodicExportingMetricReader(
        _QueueingExporter(sender),
        settings.number("OTEL_METRIC_EXPORT_INTERVAL", 60_000, least=1),
        export_timeout_millis=30_000,
        metric_producers=[OtelMetricProducer(metrics, delta=preference != "cumulative")],
    )
    return MeterProvider([reader], Resource.get_empty(), shutdown_on_exit=False)


class _QueueingExporter(MetricExporter):
    """An SDK exporter that encodes metrics and puts them on a sender's queue."""

    def __init__(self, sender: Sender) -> None:
        super().__init__()
        self._sender, self._shut = sender, False
        ours = {"service.name": "layertap", "host.name": socket.gethostname()}
        self._resource = Resource.create(ours)
        self._renew_instance_id()
        self._resource = self._resource.merge(OTELResourceDetector().detect())
        restart_after_fork(self._renew_instance_id)

    def _renew_instance_id(self) -> None:
        """Take a fresh `service.instance.id`.

        A series may have only one writer, and the SDK's id is the same for a whole process.
        """
        self._resource = self._resource.merge(Resource({"service.instance.id": str(uuid.uuid4())}))

    def export(
        self, metrics_data: MetricsData, timeout_millis: float = 10_000, **kwargs: Any
    ) -> MetricExportResult:
        if self._shut:  # the SDK runs even a finished reader once more in a forked child
            return MetricExportResult.FAILURE
        for part, points in _split(metrics_data, self._resource):
            if min(self._sender.room()) > 0:
                self._sender.put([EncodedRequest(encode_metrics(part).SerializeToString(), points)])
            else:
                self._sender.drop(points, "queue_full", "the queue is full")
        return MetricExportResult.SUCCESS

    def force_flush(self, timeout_millis: float = 10_000) -> bool:
        return True

    def shutdown(self, timeout_millis: float = 30_000, **kwargs: Any) -> None:
        self._shut = True


def _split(data: MetricsData, ours: Resource) -> Iterator[tuple[MetricsData, int]]:
    """Yield parts of at most `POINTS_PER_REQUEST` points, each with its number of points."""
    for resource in data.resource_metrics:
        for scope in resource.scope_metrics:
            for metric in scope.metrics:
                for first in range(0, len(metric.data.data_points), POINTS_PER_REQUEST):
                    points: Any = metric.data.data_points[first : first + POINTS_PER_REQUEST]
                    part = replace(metric, data=replace(metric.data, data_points=points))
                    scopes = [replace(scope, metrics=[part])]
                    yield MetricsData([ResourceMetrics(ours, scopes, "")]), len(points)
