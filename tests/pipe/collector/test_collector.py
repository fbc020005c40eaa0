"""Services and a collector, on real sockets."""

import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from layertap.errors import ConfigurationError
from layertap.pipe import Collector, read_capture
from layertap.pipe.collector import peer
from layertap.pipe.collector.deduplication import Deduplicator
from layertap.pipe.service import Accounting
from layertap.pipe.wire.armnn.commands import Command
from layertap.pipe.wire.packets import Kind
from tests.support import batches as make
from tests.support.armnn_streams import Timeline, recording, transcribe
from tests.support.outside import eventually
from tests.support.pipe import Kept, encode, packets, rows, run


@pytest.fixture
def dial(stack, address):
    def dial():
        client = stack.enter_context(socket.socket(socket.AF_UNIX))
        client.connect(str(address))
        client.settimeout(60)
        return client

    return dial


def test_the_collector_gets_what_a_sink_in_the_process_gets(collector, kept, start):
    service = start(address=collector.addresses, sinks=[local := Kept()])
    assert service.wait_for_profiler(60)
    run(service, plan := make.plan(make.AWKWARD_NAMES), 50)
    service.report_unload(plan.network)
    service.close()
    assert rows(kept.all("inferences")) == rows(local.all("inferences"))
    assert kept.count == kept.total("Inferences run") == 50
    for field in ("networks", "plans", "retired", "unloaded"):
        assert kept.all(field) == local.all(field)
    assert [batch.last for batch in kept.batches].count(True) == 1


def test_a_late_collector_gets_the_recent_past_and_its_successor_no_repeat(start, address, stack):
    service, plan = start(address=address, ring_bytes=20_000), make.plan()
    collected = []
    for backlog in (20, 1):
        for _ in range(backlog):
            run(service, plan, 10)
            service.flush()
        with Collector(address, [kept := Kept()]):
            assert service.wait_for_profiler(60)
            run(service, plan, 5)
            service.flush()
        eventually(lambda: not service.wait_for_profiler(0))
        collected.append(kept)
    first, second = collected
    heard = first.column("sequence") + second.column("sequence")
    assert 5 < first.count < 205
    assert heard == list(range(220 - len(heard), 220))
    assert first.total("Inferences run") + second.total("Inferences run") == 220
    assert service.accounting()[str(address)] == Accounting(220, len(heard), 0, 220 - len(heard))


def test_a_collector_that_is_killed_while_recording(start, address, tmp_path):
    script = "import sys, time; from layertap.pipe import Collector;"
    script += "Collector(sys.argv[1], record=sys.argv[2]).start(); time.sleep(600)"
    service, plan = start(address=address), make.plan()
    for life in (1, 2):  # the second finds the first's socket file
        with subprocess.Popen([sys.executable, "-c", script, address, tmp_path]) as process:
            try:
                assert service.wait_for_profiler(60)
                run(service, plan, 100)
                (file := tmp_path / f"capture-{life:08}.ltap").touch()
                eventually(lambda f=file: f.stat().st_size and Kept(read_capture(f)).count >= 100)
                run(service, plan, 1000)
                service.flush(0)
            finally:
                process.kill()
        run(service, plan, 100)
        eventually(lambda: not service.wait_for_profiler(0))
    heard, (account,) = (
        Kept(read_capture(tmp_path)).column("sequence"),
        service.accounting().values(),
    )
    assert len(set(heard)) == len(heard) <= account.written
    assert account.written + account.dropped + account.not_subscribed == account.run == 2400


def test_a_process_on_two_addresses_of_one_collector_counts_once(start, stack, address, kept):
    collector = stack.enter_context(Collector([address, "tcp://127.0.0.1:0"], [kept]))
    service = start(address=collector.addresses)
    assert service.wait_for_profiler(60)
    run(service, make.plan(), 30)
    service.close()
    assert (kept.count, collector.health().replayed, kept.dropped) == (30, 30, {})
    assert kept.total("Inferences run") == 30
    assert [batch.last for batch in kept.batches].count(True) == 1


def test_deduplication_counts_a_gap_and_trims_an_overlap():
    deduplicator, plan = Deduplicator(), make.plan()
    sent = (make.batch(make.inferences(plan, 1, 5, first=at), position=at) for at in (10, 18, 20))
    got = Kept(deduplicator.deduplicate("connection", batch) for batch in sent)
    assert got.column("sequence") == [*range(10, 15), *range(18, 25)]
    assert got.dropped == {"connection": 3}
    assert not deduplicator.deduplicate(
        "connection", replace(got.batches[1], dropped={"ring": 3})
    ).dropped


def test_many_processes_at_once(collector, kept, start):
    services, plan = [start(address=collector.addresses) for _ in range(30)], make.plan()
    for service in services:
        run(service, plan, 10)
    for service in services:
        service.close()
    assert (kept.count, collector.health().accepted) == (300, 30)
    assert len({batch.process for batch in kept.batches}) == 30


def test_one_bad_peer_is_cut_off_and_the_rest_go_on(
    collector, kept, start, dial, caplog, monkeypatch
):
    monkeypatch.setattr(peer, "HANDSHAKE_TIMEOUT_S", 1)
    bad, http, silent, good = dial(), dial(), dial(), recording("simple")
    bad.sendall(good + b"\xff" * 8)
    http.sendall(b"GET / HTTP/1.1\r\n\r\n")
    service = start(address=collector.addresses)
    run(service, make.plan(), 5)
    assert service.wait_for_profiler(60)
    service.close()
    assert http.recv(1) == silent.recv(1) == b""
    eventually(lambda: kept.count == 8)
    assert collector.health().cut_off == 3
    assert (
        f"'armnn_client' (pid 23958) on {collector.addresses[0]}: at byte {len(good)}"
        in caplog.text
    )


def test_a_sink_that_raises_stops_no_other(stack, address, kept, start):
    class Broken(Kept):
        def write(self, batch):
            raise RuntimeError("broken")

    collector = stack.enter_context(Collector(address, [Broken(), kept]))
    run(service := start(address=address), make.plan(), 5)
    service.close()
    assert (kept.count, collector.health().cut_off) == (5, 0)
    assert collector.health().sink_errors > 0


def test_a_big_endian_peer_is_answered_in_its_order(collector, kept, dial):
    (client := dial()).sendall(transcribe(recording("simple"), ">", 8))
    assert [word for word, _ in packets(client.recv(99), ">")] == [Kind.ACKNOWLEDGE]
    eventually(lambda: kept.count == 3)
    assert kept.batches[-1].anchor is not None


def test_inferences_that_vanish_show_against_arm_nns_counter(collector, kept, dial):
    (client := dial()).sendall(recording("periodic_counters"))
    client.shutdown(socket.SHUT_WR)
    eventually(lambda: kept.batches and kept.batches[-1].last)
    assert kept.dropped == {"connection": 12}


def test_an_undeclared_network_is_asked_for_again(collector, dial):
    timeline, client = Timeline(), dial()
    network = timeline.load(timeline.define("in", "a", "out"))
    client.sendall(b"".join([timeline.opening, *timeline.infer(network)]))
    assert client.recv(999).endswith(
        Command(Kind.DEACTIVATE).encode() + Command(Kind.ACTIVATE).encode()
    )


def test_a_process_that_dies_is_said_to_lack_its_end(collector, kept, dial, start, caplog):
    start(address=collector.addresses).close()
    (client := dial()).sendall(encode(make.batch(make.inferences(make.plan(), 5)), compact=2))
    client.shutdown(socket.SHUT_WR)
    eventually(lambda: [batch.last for batch in kept.batches].count(True) == 2)
    assert collector.health().unfinished == caplog.text.count("went without its end") == 1


def test_it_never_closes_first_on_arm_nn(collector, kept, dial):
    (client := dial()).sendall(recording("simple"))
    eventually(lambda: kept.count == 3)
    client.recv(999)
    collector.close()
    assert [word for word, _ in packets(client.recv(99))] == [
        Kind.DEACTIVATE,
        Kind.PERIODIC_SELECTION,
    ]
    client.sendall(bytes(1 << 20))
    assert (kept.closed, kept.batches[-1].last) == (1, True)
    client.close()
    eventually(lambda: "layertap-outlast" not in [each.name for each in threading.enumerate()])


def test_clients_past_the_limit_wait_their_turn(stack, address, kept, dial):
    collector = stack.enter_context(Collector(address, [kept], max_clients=1))
    first, second = dial(), dial()
    second.sendall(recording("simple"))
    first.sendall(recording("two_networks_unload"))
    eventually(lambda: kept.count >= 4)
    assert (kept.count, collector.health().peers) == (4, 1)
    first.close()
    eventually(lambda: kept.count == 7)


def test_a_second_collector_on_an_address_is_refused_and_harms_nothing(collector, start, tmp_path):
    with pytest.raises(ConfigurationError, match="another program is listening"):
        Collector([tmp_path / "other", *collector.addresses]).start()
    assert not (tmp_path / "other").exists()
    assert start(address=collector.addresses).wait_for_profiler(60)
