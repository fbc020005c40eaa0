"""Running totals of everything that batches report, for Prometheus and OpenTelemetry alike."""

from .sink import Metrics

__all__ = ["Metrics"]
