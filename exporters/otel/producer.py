"""Offers the running totals to an OpenTelemetry metric reader, already aggregated."""

import threading
import time
from collections.abc import Collection, Iterable

import numpy as np
from opentelemetry.sdk.metrics import Exemplar
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Gauge,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricProducer,
    NumberDataPoint,
    ScopeMetrics,
    Sum,
)
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from ... import __version__
from ...pipe.fork import restart_after_fork
from ..metrics import Metrics, Totals, totals_of
from ..metrics.catalogue import BOUNDS_SECONDS, FAMILIES, Family, Kind
from ..metrics.table import Reading
from . import settings


class TotalsProducer(MetricProducer):
    """Supplies some metrics of `totals` as the SDK's data points."""

    def __init__(self, totals: Totals, delta: bool, families: Collection[Family]) -> None:
        self._totals, self._delta, self._families = totals, delta, families
        filters = ("trace_based", "always_on", "always_off")
        chosen = settings.choice("OTEL_METRICS_EXEMPLAR_FILTER", filters, "trace_based")
        self._exemplars = chosen != "always_off"
        self._start()
        restart_after_fork(self._start)

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._start_ns = self._totals.started_unix_ns
        self._last_read: dict[Family, Reading] = {}

    def produce(self, timeout_millis: float = 10_000) -> Iterable[ScopeMetrics]:
        with self._lock:
            now_ns = max(time.time_ns(), self._start_ns)  # the wall clock may have been set back
            readings = [each for each in self._totals.read() if each.family in self._families]
            metrics = [self._metric(reading, now_ns) for reading in readings]
            self._last_read = {reading.family: reading for reading in readings}
            if self._delta:
                self._start_ns = now_ns
        return [ScopeMetrics(InstrumentationScope("layertap", __version__), metrics, "")]

    def _metric(self, reading: Reading, now_ns: int) -> Metric:
        family, values = reading.family, reading.values
        before = self._last_read.get(family)
        temporality = AggregationTemporality.CUMULATIVE
        if self._delta and family.kind is not Kind.GAUGE:
            temporality = AggregationTemporality.DELTA
            if before is not None:  # rows are only ever added, at the end
                values = values.copy()
                values[: len(before.values)] -= before.values

        exemplars: dict[int, list[Exemplar]] = {}
        for place, found in reading.exemplars.items():
            if self._exemplars and (before is None or before.exemplars.get(place) is not found):
                ids = int.from_bytes(found.span_id), int.from_bytes(found.trace_id)
                exemplar = Exemplar({}, found.seconds, found.unix_ns, *ids)
                exemplars.setdefault(place[0], []).append(exemplar)

        attributes = [
            {key: value for key, value in zip(family.labels, labels, strict=True) if value}
            for labels in reading.labels
        ]
        times = self._start_ns, now_ns
        data: Gauge | Sum | Histogram
        if family.width == 1:
            numbers = [
                NumberDataPoint(labels, *times, value)
                for labels, value in zip(attributes, values[:, 0].tolist(), strict=True)
            ]
            data = Gauge(numbers) if family.kind is Kind.GAUGE else Sum(numbers, temporality, True)
        else:
            # A sum and a count travel as a histogram of one bucket.
            bounds = BOUNDS_SECONDS if family.kind is Kind.HISTOGRAM else ()
            counts = values[:, 1:].astype(np.int64).tolist()
            points = [
                HistogramDataPoint(
                    attributes[row],
                    *times,
                    count=sum(counts[row]),
                    sum=total,
                    bucket_counts=counts[row],
                    explicit_bounds=bounds,
                    min=None,
                    max=None,
                    exemplars=exemplars.get(row, ()),
                )
                for row, total in enumerate(values[:, 0].tolist())
            ]
            data = Histogram(points, temporality)
        return Metric(family.name, family.description, family.unit, data)


class OtelMetricProducer(TotalsProducer):
    """Supplies the totals of `metrics` to an SDK reader, as one of its `metric_producers`.

    `metrics` must be among the sinks. Points are cumulative. With `delta`, each holds what is new
    since the last, and the producer can then serve only one reader.
    """

    def __init__(self, metrics: Metrics, *, delta: bool = False) -> None:
        super().__init__(totals_of(metrics), delta, FAMILIES)
