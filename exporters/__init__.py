"""Sinks that hand telemetry to other systems. Each works in process, in a collector, or on a file.

A name is imported at its first use, so that nobody pays for an exporter that they do not have.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .metrics import Metrics
    from .otel.exporter import OtlpExporter
    from .otel.producer import OtelMetricProducer
    from .otel.tracer import TracerExporter
    from .perfetto import PerfettoExporter
    from .prometheus import PrometheusExporter

__all__ = [
    "Metrics",
    "OtelMetricProducer",
    "OtlpExporter",
    "PerfettoExporter",
    "PrometheusExporter",
    "TracerExporter",
]

_MODULES = {
    "Metrics": ".metrics",
    "OtelMetricProducer": ".otel.producer",
    "OtlpExporter": ".otel.exporter",
    "PerfettoExporter": ".perfetto",
    "PrometheusExporter": ".prometheus",
    "TracerExporter": ".otel.tracer",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)
