"""The HTTP server: its routes, its refusals and its port."""

import gzip
import socket
import urllib.error
from contextlib import ExitStack, closing, suppress

import pytest

from layertap.errors import ConfigurationError, InputError
from layertap.exporters.server import MAX_CONNECTIONS, Server
from tests.support.outside import eventually
from tests.support.prometheus import get


def echo(query):
    if "name" not in query:
        raise InputError("name is missing")
    return "text/plain", query["name"].encode()


def serve(address="127.0.0.1:0"):
    routes = {"/echo": echo, "/broken": lambda query: 1 / 0}
    return closing(Server(address, lambda accept: ("text/plain", b"metrics"), routes))


def test_routes_get_their_query():
    with serve(":0") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert get(f"{server.url}/echo?name=a%20%C3%A9") == "a é".encode()
        assert get(f"{server.url}/metrics?x=1", Host="any.example") == b"metrics"


@pytest.mark.parametrize(
    ("path", "headers", "status", "message"),
    [
        ("/echo", {}, 400, b"name is missing"),
        ("/nowhere", {}, 404, b"/metrics"),
        ("/broken", {}, 500, b"internal error"),
        ("/echo?name=x", {"Host": "other.example"}, 403, b"localhost"),
    ],
)
def test_a_bad_request_is_answered_and_the_server_goes_on(path, headers, status, message):
    with serve() as server:
        with pytest.raises(urllib.error.HTTPError) as caught:
            get(server.url + path, **headers)
        assert caught.value.code == status
        assert message in caught.value.read()
        assert get(f"{server.url}/healthz") == b"ok\n"


def test_answers_beyond_loopback_are_compressed_on_request():
    with serve() as server:
        server.local = False
        url = f"{server.url}/metrics"
        assert gzip.decompress(get(url, **{"Accept-Encoding": "br, gzip"})) == b"metrics"
        assert get(url, **{"Accept-Encoding": "gzip;q=0"}) == b"metrics"


def test_idle_connections_are_bounded_and_their_slots_come_back():
    def answers():
        with suppress(OSError):
            return get(f"{server.url}/metrics")

    with serve() as server:
        with ExitStack() as idle:
            for _ in range(MAX_CONNECTIONS + 1):
                last = idle.enter_context(socket.create_connection(server.server_address, 5))
            assert last.recv(1) == b""
        eventually(answers)


def test_a_port_in_use_is_named_and_is_free_again_after_close():
    with serve() as server:
        get(f"{server.url}/metrics")
        with pytest.raises(ConfigurationError, match=f"{server.url}: Address already in use"):
            serve(server.url)
    with serve(server.url) as again:
        assert get(f"{again.url}/metrics") == b"metrics"


@pytest.mark.parametrize("address", ["", "localhost", "host:port", "127.0.0.1:70000", "::1:80"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(ConfigurationError, match="HOST:PORT"):
        serve(address)
