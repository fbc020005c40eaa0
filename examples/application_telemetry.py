"""Adds layertap's metrics and spans to the registry and providers that an application has."""

import numpy as np
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from prometheus_client import CollectorRegistry

from layertap.exporters import OtelMetricProducer, PrometheusExporter, TracerExporter
from layertap.pipe import ProfilingOptions
from layertap.runtime import Graph, InferenceSession

# What the application already has.
registry = CollectorRegistry()
tracing = TracerProvider()
console = ConsoleSpanExporter(formatter=lambda span: f"span: {span.name}\n")
tracing.add_span_processor(SimpleSpanProcessor(console))

# What it adds.
metrics = PrometheusExporter(registry=registry)
reader = InMemoryMetricReader(metric_producers=[OtelMetricProducer(metrics)])
metering = MeterProvider([reader])
profiling = ProfilingOptions(sinks=[metrics, TracerExporter(tracing, metrics=metrics)])

graph = Graph("tiny")
scores = graph.add_layer("MatMul", graph.add_input("x", (1, 4)), np.eye(4, dtype=np.float32))
graph.add_output(graph.add_layer("Softmax", scores))

with InferenceSession(graph, profiling=profiling) as session:
    with tracing.get_tracer("application").start_as_current_span("request"):
        session.run(None, {"x": np.ones((1, 4), np.float32)})
    session.runtime.profiling_service.flush()

    name = "layertap_inference_duration_seconds_count"
    print("in the registry:", registry.get_sample_value(name, {"network": "tiny"}))
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    print("in the reader:", scope.metrics[0].name)
