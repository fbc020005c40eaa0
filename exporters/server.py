"""A small read-only HTTP server: `/metrics`, and a table of further pages."""

import contextlib
import gzip
import ipaddress
import logging
import re
import socket
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl

from ..errors import ConfigurationError, LayertapError
from ..pipe.fork import restart_after_fork

Route = Callable[[Mapping[str, str]], tuple[str, bytes]]
"""From a query's parameters to a content type and a body. A LayertapError becomes a 400."""

MAX_CONNECTIONS = 32
IDLE_SECONDS = 10
_PLAIN = "text/plain; charset=utf-8"
_ADDRESS = re.compile(r"(?:(?P<host>[^:/\[\]]*):|\[(?P<ipv6>[^\]]+)\]:)?(?P<port>[0-9]{1,5})")

_log = logging.getLogger(__name__)


class Server(ThreadingTCPServer):
    """An HTTP server that runs on a thread of its own from construction until `close`.

    `address` is HOST:PORT; without a host it means loopback. `scrape` answers `/metrics`, given
    the Accept header.
    """

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(
        self, address: str, scrape: Callable[[str], tuple[str, bytes]], routes: Mapping[str, Route]
    ) -> None:
        match = _ADDRESS.fullmatch(address.strip().removeprefix("http://").removesuffix("/"))
        if not match or int(match["port"]) > 65535:
            raise ConfigurationError(f"{address!r} is not HOST:PORT, such as 127.0.0.1:9464")
        self.address_family = socket.AF_INET6 if match["ipv6"] else socket.AF_INET
        host = match["ipv6"] or match["host"] or "127.0.0.1"
        try:
            super().__init__((host, int(match["port"])), _Handler)
        except (OSError, TypeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ConfigurationError(f"cannot serve HTTP on {address}: {reason}") from error
        host, port = self.socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if match["ipv6"] else f"http://{host}:{port}"
        self.local = ipaddress.ip_address(host).is_loopback
        self.scrape, self.routes = scrape, routes
        self.problem: Callable[[], str | None] = lambda: None
        """Says what `/healthz` is to report as wrong, if anything."""
        self._slots = threading.BoundedSemaphore(MAX_CONNECTIONS)
        self._thread: threading.Thread | None = threading.Thread(
            target=self.serve_forever, args=(0.1,), name="layertap-http", daemon=True
        )
        self._thread.start()
        restart_after_fork(self._close_in_child)

    def close(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self.shutdown()
            thread.join()
            self.server_close()

    def _close_in_child(self) -> None:
        """Close a forked child's copy of the socket, or the port would outlive the parent."""
        self._thread = None
        self.socket.close()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):  # the client hung up
                super().finish_request(request, client_address)
        finally:
            self._slots.release()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = IDLE_SECONDS
    server_version, sys_version = "layertap", ""

    def do_GET(self) -> None:
        status, (content_type, body) = self._answer()
        self.send_response(status)
        # Over loopback, compressing costs more than it saves.
        if not self.server.local and _accepts_gzip(self.headers.get("Accept-Encoding", "")):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self) -> tuple[HTTPStatus, tuple[str, bytes]]:
        path, _, query = self.path.partition("?")
        path = path.rstrip("/") or "/"
        try:
            if path == "/metrics":
                return HTTPStatus.OK, self.server.scrape(self.headers.get("Accept", ""))
            if path == "/healthz":
                if problem := self.server.problem():
                    return _plain(HTTPStatus.SERVICE_UNAVAILABLE, problem)
                return _plain(HTTPStatus.OK, "ok")
            if path not in self.server.routes:
                return _plain(HTTPStatus.NOT_FOUND, "no such page; try /metrics")
            if self.server.local and not _is_loopback_host(self.headers.get("Host", "localhost")):
                return _plain(HTTPStatus.FORBIDDEN, "ask for this page as localhost")
            return HTTPStatus.OK, self.server.routes[path](dict(parse_qsl(query)))
        except LayertapError as error:
            return _plain(HTTPStatus.BAD_REQUEST, str(error))
        except Exception:
            _log.exception("could not answer a request for %r", path)
            return _plain(HTTPStatus.INTERNAL_SERVER_ERROR, "internal error; see the log")

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug(format, *args)


def _plain(status: HTTPStatus, message: str) -> tuple[HTTPStatus, tuple[str, bytes]]:
    return status, (_PLAIN, f"{message}\n".encode(errors="backslashreplace"))


def _accepts_gzip(header: str) -> bool:
    """Whether an Accept-Encoding header allows gzip. prometheus_client's check ignores `q=0`."""
    offers = header.lower().replace(" ", "").split(",")
    return any(re.fullmatch(r"gzip(;q=(1|0\.0*[1-9]).*)?", offer) for offer in offers)


def _is_loopback_host(host: str) -> bool:
    """Whether a Host header names loopback. This guards against DNS rebinding."""
    return bool(re.fullmatch(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", host.lower()))
