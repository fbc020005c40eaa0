"""Sends findings as OTLP log events, when they appear and when they are over."""

import time

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from ... import __version__
from ...analysis.findings import Finding
from ...pipe.model import Process
from ..metrics import Totals
from . import settings
from .resources import Resources
from .sender import EncodedRequest, Limits, Sender
from .values import any_value, key_values

EVENT_NAME = "layertap.finding"
_LIMITS = Limits(queue_items=4096, request_items=256, delay_s=0.1, retry_s=60)
_CLOSE_SECONDS = 1.0


class FindingEvents:
    """A listener of a `FindingPublisher`. Its arguments are those of an `OtlpExporter`."""

    def __init__(self, endpoint: str | None, protocol: str | None, totals: Totals) -> None:
        self._sender = Sender(settings.destination("logs", endpoint, protocol), _LIMITS, totals)
        self._resources = Resources()

    def __call__(self, finding: Finding, lasts: bool) -> None:
        if min(self._sender.room()) <= 0:
            self._sender.drop(1, "queue_full", "the queue is full")
            return
        resource = self._resources.of_metrics(Process("", 0, "", service=finding.service))
        scope = InstrumentationScope(name="layertap", version=__version__)
        logs = logs_pb2.ResourceLogs(
            resource=Resource(attributes=key_values(resource)),
            scope_logs=[logs_pb2.ScopeLogs(scope=scope, log_records=[_record(finding, lasts)])],
        )
        request = ExportLogsServiceRequest(resource_logs=[logs])
        self._sender.put([EncodedRequest(request.SerializeToString(), 1)])

    def close(self) -> None:
        """Send what is left, for at most a second."""
        self._sender.flush(_CLOSE_SECONDS)
        self._sender.close()


def _record(finding: Finding, lasts: bool) -> logs_pb2.LogRecord:
    attributes = {
        "layertap.network": finding.network,
        "layertap.layer": finding.layer,
        "layertap.backend": finding.backend,
        "layertap.finding.cause": finding.cause,
        "layertap.finding.kind": finding.kind,
        "layertap.finding.state": "active" if lasts else "resolved",
        "layertap.finding.cost_ns": finding.delta_ns,
        "layertap.finding.onset_unix_ns": finding.onset_unix_ns,
        "layertap.finding.evidence": " ".join(finding.evidence),
        "layertap.finding.advice": finding.advice,
    }
    now_ns = time.time_ns()
    return logs_pb2.LogRecord(
        time_unix_nano=now_ns,
        observed_time_unix_nano=now_ns,
        event_name=EVENT_NAME,
        severity_number=logs_pb2.SEVERITY_NUMBER_WARN if lasts else logs_pb2.SEVERITY_NUMBER_INFO,
        severity_text="WARN" if lasts else "INFO",
        body=any_value(finding.summary if lasts else f"No longer: {finding.summary}"),
        attributes=key_values({key: x for key, x in attributes.items() if x not in (None, "")}),
    )
