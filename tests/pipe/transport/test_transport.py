"""Addresses, and who is let in at either end."""

import os
import socket
import subprocess
import sys

import pytest
import trustme

from layertap.errors import ConfigurationError
from layertap.pipe import Collector, ProfilingOptions, ProfilingService, Tls
from layertap.pipe.transport import parse_addresses
from tests.support import batches as make
from tests.support.outside import eventually
from tests.support.pipe import run

NOBODY = 65534


def test_abstract_names_are_padded_as_arm_nn_pads_them():
    (gatord,) = parse_addresses(["gatord", "@gatord_namespace"])
    assert gatord.abstract == b"\0gatord_namespace" + bytes(91)


def test_a_tcp_address_needs_no_scheme():
    (address,) = parse_addresses(["localhost:9000", "tcp://localhost:9000"])
    assert (address.tcp, parse_addresses("[::1]:80")[0].tcp) == (("localhost", 9000), ("::1", 80))


@pytest.mark.parametrize(
    "text",
    ["", "@", ":9000", "http://host:1", "tcp://host", "tcp://host:99999", "@" * 200],
)
def test_what_is_not_an_address_is_refused(start, text):
    with pytest.raises(ConfigurationError, match="address"):
        start(address=text)


def test_the_environment_gives_addresses_and_the_default_is_private(
    start, stack, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("LAYERTAP_ADDRESS", f"default, {tmp_path / 'absent'}")
    with Collector("default"):
        service = start()
        eventually(lambda: service.wait_for_profiler(0))
    (folder,) = tmp_path.iterdir()
    assert (folder.stat().st_mode & 0o777, list(folder.iterdir())) == (0o700, [])
    folder.chmod(0o777)
    with pytest.raises(ConfigurationError, match="only you can enter"):
        Collector("default").start()


def test_a_long_path_with_spaces_and_accents_works(start, stack, tmp_path):
    path = tmp_path / ("dossier é " * 15) / "socket"
    stack.enter_context(Collector(path))
    assert start(address=path).wait_for_profiler(60)


def test_a_file_in_the_way_is_not_deleted(tmp_path):
    (path := tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigurationError, match="not a socket"):
        Collector(path).start()
    assert path.read_text() == "mine"


def test_a_port_in_use_is_named():
    with (
        Collector("tcp://127.0.0.1:0") as first,
        pytest.raises(ConfigurationError, match="another"),
    ):
        Collector(first.addresses).start()


def test_tcp_beyond_loopback_needs_tls_or_a_flag():
    """Neither object is started, so nothing is bound or dialled."""
    with pytest.raises(ConfigurationError, match="mutual TLS"):
        Collector("tcp://0.0.0.0:0")
    with pytest.raises(ConfigurationError, match="mutual TLS"):
        ProfilingService(ProfilingOptions(address="tcp://collector.invalid:1"))
    assert Collector("tcp://0.0.0.0:0", insecure=True).addresses == []


def as_nobody(end, call):
    """A Unix socket keeps the user who connected or listened, even in another process."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    script = f"import os, socket; os.seteuid({NOBODY}); socket.socket(fileno={end.fileno()}).{call}"
    subprocess.run([sys.executable, "-c", script], pass_fds=[end.fileno()], check=True)


@pytest.fixture
def abstract():
    (address,) = parse_addresses(f"@layertap-test-{os.urandom(8).hex()}")
    return address


@pytest.mark.parametrize("allowed", [[], [NOBODY], NOBODY])
def test_the_collector_hears_another_user_only_if_told_to(stack, abstract, allowed):
    collector = stack.enter_context(Collector(abstract.text, allow_users=allowed))
    client = stack.enter_context(socket.socket(socket.AF_UNIX))
    as_nobody(client, f"connect({abstract.abstract})")
    client.sendall(b"x")
    eventually(lambda: collector.health().refused or collector.health().bytes_received)
    assert (collector.health().accepted, collector.health().refused) == (bool(allowed), not allowed)


@pytest.mark.parametrize("allowed", [[], ["nobody"]])
def test_the_service_speaks_to_another_user_only_if_told_to(stack, start, abstract, allowed):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(abstract.abstract)
        as_nobody(listener, "listen()")
        start(address=abstract.text, allow_users=allowed)
        with listener.accept()[0] as connection:
            assert bool(connection.recv(8)) == bool(allowed)


@pytest.fixture
def credentials(tmp_path):
    ours = trustme.CA()
    ours.cert_pem.write_to_path(tmp_path / "authority")

    def credentials(name, signer=ours, host="127.0.0.1"):
        signer.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(tmp_path / name)
        return Tls(tmp_path / name, tmp_path / name, tmp_path / "authority")

    return credentials


def test_mutual_tls_carries_a_busy_stream(stack, start, kept, credentials):
    collector = stack.enter_context(
        Collector("tcp://127.0.0.1:0", [kept], tls=credentials("server"))
    )
    service = start(address=collector.addresses, tls=credentials("client"))
    run(service, make.plan([f"layer{index}" for index in range(300)]), 2000)
    assert service.wait_for_profiler(60)
    service.close()
    assert (kept.count, collector.health().cut_off) == (2000, 0)


@pytest.mark.parametrize("fault", ["no TLS", "unknown client", "wrong server"])
def test_tls_lets_no_stranger_in(stack, start, kept, credentials, fault):
    server = credentials(
        "server", host="elsewhere.invalid" if fault == "wrong server" else "127.0.0.1"
    )
    client = credentials("client", trustme.CA()) if fault == "unknown client" else credentials("c")
    collector = stack.enter_context(Collector("tcp://127.0.0.1:0", [kept], tls=server))
    service = start(address=collector.addresses, tls=None if fault == "no TLS" else client)
    eventually(lambda: collector.health().cut_off)
    assert not service.wait_for_profiler(0)
    assert kept.batches == []


def test_a_missing_certificate_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ConfigurationError, match=f"{tmp_path}/absent"):
        Collector("tcp://127.0.0.1:0", tls=Tls(*["~/absent"] * 3))
