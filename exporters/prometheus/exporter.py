"""Offers the metrics on a port of our own, or through an application's registry."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...errors import ConfigurationError
from ..metrics.sink import Metrics
from ..metrics.table import Reading
from ..metrics.totals import MAX_SERIES
from ..server import Server
from .exposition import Exposition
from .layout import SAMPLES, family_name, label_names, labels_of, sample_values

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric


class PrometheusExporter(Metrics):
    """A sink that serves `/metrics` at `address` (HOST:PORT), joins `registry`, or both.

    With neither, it listens on 127.0.0.1:9464.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        registry: "CollectorRegistry | None" = None,
        max_series: int = MAX_SERIES,
    ) -> None:
        super().__init__(max_series=max_series)
        self._server = None
        if address is not None or registry is None:
            address = "127.0.0.1:9464" if address is None else address
            self._server = Server(address, Exposition(self._totals).scrape, {})
        self._registry = registry
        if registry is not None:
            try:
                registry.register(self)
            except ValueError as error:
                self._registry = None
                self.close()
                raise ConfigurationError(f"cannot join the registry: {error}") from error

    @property
    def url(self) -> str | None:
        """The server's URL with the port that was bound, or None if there is no server."""
        return self._server.url if self._server else None

    def collect(self) -> "Iterator[Metric]":
        """Yield every metric, as a prometheus_client registry asks of its collectors."""
        return map(_client_metric, self._totals.read())

    def close(self) -> None:
        super().close()
        if self._server is not None:
            self._server.close()
        if self._registry is not None:
            self._registry.unregister(self)
            self._registry = None


def _client_metric(reading: Reading) -> "Metric":
    """Convert a reading to prometheus_client's `Metric`."""
    from prometheus_client import Metric
    from prometheus_client.samples import Exemplar

    family = reading.family
    name, names = family_name(family), label_names(family)
    metric = Metric(name, family.description, family.kind.value)
    exemplars = {
        place: Exemplar(
            {"trace_id": found.trace_id.hex(), "span_id": found.span_id.hex()},
            found.seconds,
            found.unix_ns / 1e9,
        )
        for place, found in reading.exemplars.items()
    }
    for row, values in enumerate(sample_values(reading).tolist()):
        labels = labels_of(names, reading.labels[row])
        for column, (suffix, bound) in enumerate(SAMPLES[family.kind]):
            own = labels | {"le": bound} if bound else labels
            exemplar = exemplars.get((row, column))
            metric.add_sample(name + suffix, own, values[column], exemplar=exemplar)
    return metric
