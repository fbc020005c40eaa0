"""Reads the standard OTEL_* variables.

As the specification asks, an empty variable is an unset one, and a value that makes no sense is
logged and ignored. An endpoint or certificate that cannot be used is an error.
"""

import logging
import math
import os
import ssl
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from opentelemetry.util.re import parse_env_headers

from ...errors import ConfigurationError

Signal = Literal["traces", "metrics"]
SIGNALS: tuple[Signal, ...] = ("traces", "metrics")

HTTP, GRPC = "http/protobuf", "grpc"

_log = logging.getLogger(__name__)


def text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def choice(name: str, choices: Collection[str], default: str) -> str:
    value = (text(name) or default).lower()
    if value in choices:
        return value
    _log.warning("ignoring %s=%s, which is not one of %s", name, value, ", ".join(choices))
    return default


def number(name: str, default: float, least: float = 0, most: float = 2**31) -> float:
    try:
        value = float(text(name) or default)
    except ValueError:
        value = math.nan
    if least <= value <= most:
        return value
    _log.warning("ignoring %s=%s, which is not from %g to %g", name, text(name), least, most)
    return default


def enabled(signal: Signal) -> bool:
    if choice("OTEL_SDK_DISABLED", ("true", "false"), "false") == "true":
        return False
    exporters = (text(f"OTEL_{signal.upper()}_EXPORTER") or "otlp").lower().split(",")
    return "otlp" in map(str.strip, exporters)


def endpoint_is_set(signal: Signal) -> bool:
    return text(_variable(signal, "ENDPOINT")) is not None


@dataclass(frozen=True, slots=True)
class Destination:
    """Where one signal goes, and how."""

    signal: Signal
    protocol: str
    url: str
    headers: Mapping[str, str]
    timeout_s: float
    gzip: bool
    certificate: str | None
    client_certificate: str | None
    client_key: str | None

    @property
    def shown(self) -> str:
        """The URL without a password or query, for messages."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def destination(signal: Signal, endpoint: str | None, protocol: str | None) -> Destination:
    """An argument overrides the signal's own variable, which overrides the general one."""

    def variable(option: str) -> str:
        return _variable(signal, option)

    protocol = (protocol or choice(variable("PROTOCOL"), (HTTP, GRPC), HTTP)).lower()
    protocol = HTTP if protocol == "http" else protocol
    if protocol not in (HTTP, GRPC):
        raise ConfigurationError(f"the OTLP protocol must be {HTTP} or {GRPC}, not {protocol!r}")

    whole = not endpoint and text(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT")
    default = f"http://localhost:{4317 if protocol == GRPC else 4318}"
    url = (endpoint or text(variable("ENDPOINT")) or default).strip()
    if protocol == GRPC and "://" not in url:
        insecure = choice(variable("INSECURE"), ("true", "false"), "false") == "true"
        url = f"{'http' if insecure else 'https'}://{url}"
    _check_url(url)
    if protocol == HTTP and not whole:
        parts = urlsplit(url)
        # People paste the traces URL where the base is wanted.
        base = parts.path.rstrip("/").removesuffix("/v1/traces")
        url = parts._replace(path=f"{base}/v1/{signal}").geturl()

    # The specification says milliseconds, and Python's SDK reads the same variable as seconds.
    timeout = number(variable("TIMEOUT"), 10_000) or 2**31
    found = Destination(
        signal,
        protocol,
        url,
        parse_env_headers(text(variable("HEADERS")) or "", liberal=True),
        timeout if timeout < 100 else timeout / 1000,
        choice(variable("COMPRESSION"), ("gzip", "none"), "none") == "gzip",
        text(variable("CERTIFICATE")),
        text(variable("CLIENT_CERTIFICATE")),
        text(variable("CLIENT_KEY")),
    )
    for name, value in found.headers.items():
        if not (name + value).isascii() or not (name + value).isprintable():
            raise ConfigurationError(f"{variable('HEADERS')}: {name!r} is not printable ASCII")
    _check_certificates(found)
    return found


def _variable(signal: Signal, option: str) -> str:
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{option}"
    return own if text(own) else f"OTEL_EXPORTER_OTLP_{option}"


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        shown = url.rpartition("@")[2]
        raise ConfigurationError(f"{shown!r} is not an OTLP URL, such as http://127.0.0.1:4318")


def _check_certificates(found: Destination) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if files := found.certificate:
            context.load_verify_locations(found.certificate)
        if found.client_certificate:
            files = f"{found.client_certificate} with the key {found.client_key or 'inside it'}"
            context.load_cert_chain(found.client_certificate, found.client_key, password="")
    except OSError as error:
        raise ConfigurationError(f"cannot use the certificate {files}: {error}") from error
