"""The OpenTelemetry resource of a profiled process, for its spans and for its metrics."""

import socket
from collections.abc import Mapping

from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from ...pipe.model import Process
from ..names import exportable


class Resources:
    """Merges what an application says of itself with the exporting process's OTEL_* variables."""

    def __init__(self) -> None:
        self._configured = dict(OTELResourceDetector().detect().attributes)
        ours = {"service.name": "layertap", "host.name": socket.gethostname()}
        known = dict(Resource.create(ours).attributes)
        known.pop("service.instance.id", None)  # the SDK's is the same for all our exporters
        self.of_exporter: Mapping[str, object] = known | self._configured

    def of_spans(self, process: Process) -> Mapping[str, object]:
        known = {
            "service.name": process.name or "unknown_service",
            "service.instance.id": process.instance or process.runtime_id,
            "host.name": process.host,
            "process.pid": process.pid,
            "layertap.software": process.software,
        }
        given = {key: value for key, value in known.items() if value}
        return _declared_over(given, self._configured, process)

    def of_metrics(self, process: Process) -> Mapping[str, object]:
        """The same for all workers of one application on one host, which therefore add up."""
        if not (process.service or process.resource):
            return self.of_exporter
        host = {"host.name": exportable(process.host)} if process.host else {}
        configured = {**self.of_exporter, **host, **self._configured}
        return _declared_over({}, configured, process)


def _declared_over(
    defaults: Mapping[str, object], configured: Mapping[str, object], process: Process
) -> Mapping[str, object]:
    """The application's own attributes, over the exporter's, over the defaults."""
    declared = {exportable(key): exportable(value) for key, value in process.resource if key}
    if process.service:
        declared["service.name"] = exportable(process.service)
        # The exporter's version, namespace and instance id are those of another service.
        configured = {k: v for k, v in configured.items() if not k.startswith("service.")}
    return {**defaults, **configured, **declared}
