"""Reads the standard OTEL_* variables.

As the specification asks, an empty variable is an unset one, and a value that makes no sense is
logged and ignored. An endpoint or certificate that cannot be used is an error.
"""

import contextlib
import logging
import math
import os
import re
import ssl
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal
from urllib.parse import SplitResult, urlsplit

from opentelemetry.util.re import parse_env_headers

from ...errors import ConfigurationError

Signal = Literal["traces", "metrics", "logs"]
SIGNALS: tuple[Signal, ...] = ("traces", "metrics")
"""Those that batches give. Logs carry a collector's findings."""

HTTP, GRPC = "http/protobuf", "grpc"

_BOOLEANS = ("true", "false")
_OTLP_EXPORTERS = {"otlp", "otlp_proto_grpc", "otlp_proto_http"}
"""The values of OTEL_*_EXPORTER that mean OTLP. The last two are the Python SDK's."""
_OTHER_EXPORTERS = {"none", "console", "logging", "prometheus", "zipkin", "otlp/stdout"}
_GRPC_TARGET = re.compile(r"(dns|ipv4|ipv6|unix|unix-abstract):(?![0-9]+$).+")

_log = logging.getLogger(__name__)


def text(name: str) -> str | None:
    """A variable's value without surrounding space, or None if it is unset or empty."""
    return os.environ.get(name, "").strip() or None


def choice(name: str, choices: Collection[str], default: str) -> str:
    """A variable's value in lower case if it is one of `choices`, or else `default`."""
    value = text(name)
    if value is None:
        return default
    if value.lower() in choices:
        return value.lower()
    _log.warning("ignoring %s=%s, which is not one of %s", name, value, ", ".join(choices))
    return default


def number(name: str, default: float, least: float = 0, most: float = 2**31) -> float:
    """A variable's value if it is a number from `least` to `most`, or else `default`."""
    try:
        value = float(text(name) or default)
    except ValueError:
        value = math.nan
    if least <= value <= most:
        return value
    _log.warning("ignoring %s=%s, which is not from %g to %g", name, text(name), least, most)
    return default


def enabled(signal: Signal) -> bool:
    """Whether OTEL_SDK_DISABLED and the signal's OTEL_*_EXPORTER allow export over OTLP."""
    if choice("OTEL_SDK_DISABLED", _BOOLEANS, "false") == "true":
        return False
    name = f"OTEL_{signal.upper()}_EXPORTER"
    exporters = {each.strip() for each in (text(name) or "otlp").lower().split(",")}
    if exporters & (_OTLP_EXPORTERS | _OTHER_EXPORTERS):
        return bool(exporters & _OTLP_EXPORTERS)
    _log.warning("ignoring %s=%s, which names no exporter that is known here", name, text(name))
    return True


def endpoint_is_set(signal: Signal) -> bool:
    return text(_variable(signal, "ENDPOINT")) is not None


@dataclass(frozen=True, slots=True)
class Destination:
    """Where one signal goes, and how."""

    signal: Signal
    protocol: str
    url: str
    """For gRPC, it may instead be a target in gRPC's own syntax, such as `unix:PATH`."""
    secure: bool
    headers: Mapping[str, str]
    timeout_s: float
    gzip: bool
    certificate: str | None
    client_certificate: str | None
    client_key: str | None

    @property
    def redacted_url(self) -> str:
        """The URL without a password or query, for messages."""
        if _GRPC_TARGET.fullmatch(self.url):
            return self.url
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    @property
    def target(self) -> str:
        """The gRPC target, with an explicit port: gRPC would assume 443 even without TLS."""
        if _GRPC_TARGET.fullmatch(self.url):
            return self.url
        parts = urlsplit(self.url)
        address = parts.netloc.rpartition("@")[2].removesuffix(":")
        return address if parts.port else f"{address}:{443 if self.secure else 80}"


def destination(signal: Signal, endpoint: str | None, protocol: str | None) -> Destination:
    """Resolve and validate a signal's endpoint, protocol, headers and certificates.

    An argument overrides the signal's own variable, which overrides the general one.
    """

    def variable(option: str) -> str:
        return _variable(signal, option)

    def chosen(option: str, choices: Collection[str], default: str) -> str:
        own, general = _variables(signal, option)
        return choice(own, choices, choice(general, choices, default))

    protocol = (protocol or chosen("PROTOCOL", (HTTP, GRPC), HTTP)).lower()
    protocol = HTTP if protocol == "http" else protocol
    if protocol not in (HTTP, GRPC):
        raise ConfigurationError(f"the OTLP protocol must be {HTTP} or {GRPC}, not {protocol!r}")

    if protocol == HTTP:
        url = _http_url(signal, endpoint)
        secure = urlsplit(url).scheme == "https"
    else:
        url = (endpoint or text(variable("ENDPOINT")) or "http://localhost:4317").strip()
        secure = chosen("INSECURE", _BOOLEANS, "false") == "false"
        if not _GRPC_TARGET.fullmatch(url):
            url = url if "://" in url else f"{'https' if secure else 'http'}://{url}"
            secure = _parsed(url).scheme == "https"

    # The specification says milliseconds, and Python's SDK reads the same variable as seconds.
    own, general = _variables(signal, "TIMEOUT")
    timeout = number(own, number(general, 10_000)) or 2**31
    found = Destination(
        signal,
        protocol,
        url,
        secure,
        parse_env_headers(text(variable("HEADERS")) or "", liberal=True),
        timeout if timeout < 100 else timeout / 1000,
        chosen("COMPRESSION", ("gzip", "none"), "none") == "gzip",
        text(variable("CERTIFICATE")),
        text(variable("CLIENT_CERTIFICATE")),
        text(variable("CLIENT_KEY")),
    )
    for name, value in found.headers.items():
        if not (name + value).isascii() or not (name + value).isprintable():
            raise ConfigurationError(f"{variable('HEADERS')}: {name!r} is not printable ASCII")
    if found.client_key and not found.client_certificate:  # gRPC would abort the process
        raise ConfigurationError(f"{variable('CLIENT_KEY')} is set, but no client certificate is")
    _check_certificates(found)
    return found


def _variables(signal: Signal, option: str) -> tuple[str, str]:
    """The names of an option's signal-specific variable and of its general one."""
    return f"OTEL_EXPORTER_OTLP_{signal.upper()}_{option}", f"OTEL_EXPORTER_OTLP_{option}"


def _variable(signal: Signal, option: str) -> str:
    """The name of the variable that applies: the signal's own if it is set."""
    own, general = _variables(signal, option)
    return own if text(own) else general


def _http_url(signal: Signal, endpoint: str | None) -> str:
    own, general = map(text, _variables(signal, "ENDPOINT"))
    if own and not endpoint:
        _parsed(own)
        return own
    if endpoint and re.fullmatch(r"[^/@]+:\d+/?", endpoint.strip()):
        endpoint = f"http://{endpoint.strip()}"
    parts = _parsed((endpoint or general or "http://localhost:4318").strip())
    base = parts.path.rstrip("/")
    if endpoint:  # people paste the traces URL where the base is wanted
        base = base.removesuffix("/v1/traces")
    return parts._replace(path=f"{base}/v1/{signal}").geturl()


def _parsed(url: str) -> SplitResult:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    redacted_url = url.rpartition("@")[2]
    raise ConfigurationError(f"{redacted_url!r} is not an OTLP URL, such as http://127.0.0.1:4318")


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
