"""Sends one OTLP request over HTTP or gRPC, and classifies the response by the specification."""

import contextlib
import gzip
import importlib
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from http.client import BadStatusLine
from pathlib import Path
from typing import Literal, Protocol

from google.protobuf.message import DecodeError
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from ... import __version__
from .settings import GRPC, Destination

MAX_RESPONSE_BYTES = 4 << 20

_USER_AGENT = f"layertap/{__version__} Python/{platform.python_version()}"
_PROTOBUF = "application/x-protobuf"
_HTTP_RETRIED = {429, 502, 503, 504}
_GRPC_RETRIED = {
    "ABORTED",
    "CANCELLED",
    "DATA_LOSS",
    "DEADLINE_EXCEEDED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
}
_GRPC_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    "logs": "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
}


@dataclass(frozen=True, slots=True)
class Answer:
    """The outcome of one attempt to send a request."""

    verdict: Literal["accepted", "retry", "refused"]
    message: str = ""
    rejected: int = 0
    """Items left out of an accepted request. They are never sent again."""
    delay_s: float = 0
    """How long the receiver asks us to wait before the next request."""


class Transport(Protocol):
    def send(self, request: bytes) -> Answer: ...

    def close(self) -> None: ...


def transport_for(destination: Destination) -> Callable[[], Transport]:
    """Return a factory of the destination's transport.

    The protocol's library is imported now; the connection is made later, in the process that sends.
    """
    grpc = destination.protocol == GRPC
    importlib.import_module("grpc" if grpc else "requests")
    return partial(_GrpcTransport if grpc else _HttpTransport, destination)


class _HttpTransport:
    def __init__(self, destination: Destination) -> None:
        import requests

        self._destination = destination
        self._session = session = requests.Session()
        session.headers.update({"User-Agent": _USER_AGENT, **destination.headers})
        session.headers["Content-Type"] = _PROTOBUF
        if "authorization" in destination.headers:
            session.auth = lambda request: request  # or an entry in ~/.netrc would replace it
        if destination.gzip:
            session.headers["Content-Encoding"] = "gzip"
        if certificate := destination.client_certificate:
            session.cert = (certificate, destination.client_key or certificate)

    def send(self, request: bytes) -> Answer:
        import requests

        to = self._destination
        deadline = time.monotonic() + to.timeout_s  # that of requests starts anew at every read
        try:
            with self._session.post(
                to.url,
                gzip.compress(request, compresslevel=1) if to.gzip else request,
                timeout=to.timeout_s,
                verify=to.certificate or True,
                allow_redirects=False,
                stream=True,
            ) as response:
                body = b""
                for chunk in response.iter_content(1 << 16):
                    if len(body := body + chunk) > MAX_RESPONSE_BYTES:
                        return Answer("refused", "the response is too large")
                    if time.monotonic() > deadline:
                        return Answer("retry", "timed out")
        except requests.RequestException as error:
            return Answer("retry", _root_cause(error))

        media = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        if 200 <= response.status_code < 300:
            if media == "text/html" and body:
                return Answer("refused", "it answers with a web page, and is no OTLP receiver")
            return _accepted(body)
        message = f"HTTP {response.status_code}"
        if media == _PROTOBUF:
            message = f"{message} {_status(body).message}".strip()
        if response.status_code in _HTTP_RETRIED:
            delay_s = _retry_after(response.headers.get("Retry-After", ""))
            return Answer("retry", message, delay_s=delay_s)
        return Answer("refused", message)

    def close(self) -> None:
        self._session.close()


class _GrpcTransport:
    def __init__(self, destination: Destination) -> None:
        import grpc

        self._destination = to = destination
        options = [
            ("grpc.primary_user_agent", _USER_AGENT),
            ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
            # The channel's own backoff would grow to minutes, on top of the sender's.
            ("grpc.max_reconnect_backoff_ms", 5000),
        ]
        compression = grpc.Compression.Gzip if to.gzip else None
        if not to.secure:
            self._channel = grpc.insecure_channel(to.target, options, compression)
        else:
            files = to.certificate, to.client_key or to.client_certificate, to.client_certificate
            pems = [Path(file).read_bytes() if file else None for file in files]
            credentials = grpc.ssl_channel_credentials(*pems)
            self._channel = grpc.secure_channel(to.target, credentials, options, compression)
        self._export = self._channel.unary_unary(_GRPC_METHODS[to.signal])

    def send(self, request: bytes) -> Answer:
        import grpc

        to = self._destination
        try:
            body = self._export(request, timeout=to.timeout_s, metadata=tuple(to.headers.items()))
        except grpc.RpcError as error:
            code = error.code().name
            trailers = dict(error.trailing_metadata() or ())
            delay_s = _retry_info(_status(trailers.get("grpc-status-details-bin", b"")))
            # A receiver that is out of resources says with RetryInfo that it will recover.
            retry = code in _GRPC_RETRIED or (code == "RESOURCE_EXHAUSTED" and delay_s is not None)
            message = f"{code} {error.details()}"
            return Answer("retry" if retry else "refused", message, delay_s=delay_s or 0)
        return _accepted(body)

    def close(self) -> None:
        self._channel.close()


def _accepted(body: bytes) -> Answer:
    """The answer for a successful response, with any partial rejection that its body reports."""
    try:
        # The responses for all signals have the same fields under different names.
        part = ExportTraceServiceResponse.FromString(body).partial_success
    except DecodeError:
        return Answer("accepted")
    return Answer("accepted", part.error_message, max(part.rejected_spans, 0))


def _status(body: bytes) -> Status:
    try:
        return Status.FromString(body)
    except DecodeError:
        return Status()


def _retry_info(status: Status) -> float | None:
    """The delay in seconds that a gRPC status asks for, if any."""
    info = RetryInfo()
    with contextlib.suppress(DecodeError):
        if any(detail.Unpack(info) for detail in status.details):
            return float(info.retry_delay.seconds + info.retry_delay.nanos / 1e9)
    return None


def _retry_after(header: str) -> float:
    """The delay in seconds from a Retry-After header, which holds seconds or a date."""
    with contextlib.suppress(ValueError, OverflowError):
        date = parsedate_tz(header)
        return max(0.0, mktime_tz(date) - time.time() if date else float(header))
    return 0


def _root_cause(error: BaseException) -> str:
    """The innermost exception's message. The outer ones repeat the URL, which may hold a secret."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if type(error) is BadStatusLine:  # its message is the bytes that came
        return "the answer is not HTTP/1; is that a port for gRPC?"
    return str(getattr(error, "strerror", None) or error)
