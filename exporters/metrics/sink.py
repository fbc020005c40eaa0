"""`Metrics`, the public sink that wraps the running totals."""

from ...errors import ConfigurationError
from ...pipe.model import Batch
from .totals import MAX_SERIES, Totals


class Metrics:
    """A sink that adds up every inference of every process that it hears from.

    A metric holds at most `max_series` label sets, and one more for whatever comes after them.
    """

    symbolic_plans = True

    def __init__(self, *, max_series: int = MAX_SERIES) -> None:
        self._totals = Totals(max_series)

    def write(self, batch: Batch) -> None:
        self._totals.write(batch)

    def close(self) -> None:
        """Mark the end of the input. The totals can still be read."""
        self._totals.close()


def totals_of(metrics: Metrics) -> Totals:
    """The `Totals` behind a `Metrics`, which exporters read and add exemplars and losses to."""
    if not isinstance(metrics, Metrics):
        kind = type(metrics).__name__
        raise ConfigurationError(f"metrics must be a Metrics or a PrometheusExporter, not {kind}")
    return metrics._totals
