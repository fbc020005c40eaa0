"""Keeps each application's totals apart, so that they can be sent under its own resource."""

import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opentelemetry.sdk.metrics.export import ScopeMetrics
from opentelemetry.sdk.resources import Resource

from ...pipe.fork import restart_after_fork
from ...pipe.model import Process
from ..metrics import Totals, catalogue
from .producer import TotalsProducer
from .resources import Resources

MAX_APPLICATIONS = 512
"""Those that come while so many are known are sent under the exporter's resource."""

_OF_PROCESSES = frozenset(catalogue.FAMILIES) - catalogue.OF_THE_EXPORTER
_Key = frozenset[tuple[str, Any]]


@dataclass(frozen=True, slots=True)
class _Application:
    resource: Resource
    totals: Totals
    producer: TotalsProducer


class Applications:
    """The totals of the batches that reach `shared`, by the resource of their process.

    Prometheus's series know only the service's name, and last for good. These tell its pods apart,
    so they end with the pod: an application is forgotten once its last totals have been collected.
    """

    def __init__(self, shared: Totals, delta: bool) -> None:
        self._shared, self._delta, self._resources = shared, delta, Resources()
        self._own_key = _key(self._resources.of_exporter)
        self._start()
        restart_after_fork(self._start)
        self._shared.follow(self._lend)

    def _start(self) -> None:
        self._lock = threading.Lock()
        self._known = {self._own_key: self._application(self._own_key)}

    @property
    def own_resource(self) -> Resource:
        """The exporter's resource, which is also that of processes that say nothing of theirs."""
        return self._known[self._own_key].resource

    def collect(self) -> Iterator[tuple[Resource, Iterable[ScopeMetrics]]]:
        """Each application's resource and metrics."""
        with self._lock:
            known = self._known
            self._known = {
                key: each
                for key, each in known.items()
                if key == self._own_key or not each.totals.idle
            }
        return ((each.resource, each.producer.produce()) for each in known.values())

    def close(self) -> None:
        self._shared.unfollow(self._lend)

    @contextmanager
    def _lend(self, process: Process) -> Iterator[Totals]:
        """The totals of a process's application, which cannot be forgotten meanwhile."""
        key = _key(self._resources.of_metrics(process))
        with self._lock:
            own = self._known[self._own_key]
            # A process that found no room stays where it is, or its gauges would never go.
            if own.totals.knows(process):
                key = self._own_key
            elif key not in self._known and len(self._known) <= MAX_APPLICATIONS:
                self._known[key] = self._application(key)
            yield self._known.get(key, own).totals

    def _application(self, key: _Key) -> _Application:
        # A series may have only one writer, so totals that start anew get a new instance id.
        resource = Resource({"service.instance.id": str(uuid.uuid4()), **dict(sorted(key))})
        totals = Totals(self._shared.max_series)
        return _Application(resource, totals, TotalsProducer(totals, self._delta, _OF_PROCESSES))


def _key(attributes: Mapping[str, object]) -> _Key:
    return frozenset(attributes.items())
