"""Running totals of everything that batches report, for Prometheus and OpenTelemetry alike."""

from .sink import Metrics, totals_of
from .totals import Totals

__all__ = ["Metrics", "Totals", "totals_of"]
