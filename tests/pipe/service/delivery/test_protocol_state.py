"""The service as Arm's profilers see it, over a real socket."""

import json
import os
import select
import struct
import subprocess
import sys
import threading

import pytest
from onnx import TensorProto, helper

from layertap.pipe import read_capture
from layertap.pipe.service import Accounting
from layertap.pipe.wire.armnn.commands import Command
from layertap.pipe.wire.armnn.counters import decode_directory
from layertap.pipe.wire.packets import STANDARD_KINDS, Kind, packet
from tests.support import batches as make
from tests.support.armnn_streams import recording
from tests.support.outside import eventually
from tests.support.pipe import (
    RECORDINGS,
    SHORT_DIRECTORY,
    Kept,
    Profiler,
    decode,
    joined,
    packets,
    probe,
    probe_command,
    run,
)

ACK, ON, OFF = map(Command, (Kind.ACKNOWLEDGE, Kind.ACTIVATE, Kind.DEACTIVATE))


def finish(service, profiler):
    reader = threading.Thread(target=profiler.read_to_end)
    reader.start()
    service.close()
    reader.join()
    return decode(bytes(profiler.received))


@pytest.mark.parametrize("script", ["to-client", "to-client-joined-mid-capture"])
def test_gatords_recorded_commands(start, profiler, script):
    service, plan = start(address=profiler.path), make.plan()
    service.report_plan(plan)
    profiler.accept()
    for command in packets((RECORDINGS / f"gatord/{script}.bin").read_bytes()):
        if command[0] == Kind.JOB_SELECTION:
            continue  # `obey` sends the same
        profiler.obey(joined([command]))
        run(service, plan, 5 if command[0] == Kind.ACTIVATE else 0)
    run(service, plan, 2)
    got = finish(service, profiler)
    assert service.accounting()[str(profiler.path)] == Accounting(7, written=5, not_subscribed=2)
    assert got.column("layer_ns") == [[10, 10, 10]] * 5
    assert {word for word, _ in packets(profiler.received)} <= set(STANDARD_KINDS)
    if script == "to-client":
        theirs = packets((RECORDINGS / "gatord/from-client.bin").read_bytes())
        echoes = [body for word, body in theirs if word == Kind.PERIODIC_SELECTION]
        assert profiler.bodies(Kind.PERIODIC_SELECTION) == echoes
        assert got.all("plans") == [plan, plan]  # gatord discards all from before its capture


def test_the_probe_finds_nothing_wrong_in_a_whole_life(start, profiler, tmp_path):
    service = start(address=profiler.path, timeline=False)
    small = make.plan(["é" * 3000, "100%", "", "x" * 9000], "naïve")
    large = make.plan([f"layer{index}" for index in range(2000)], "large")
    service.report_plan(large)
    profiler.accept().obey(ACK, Command(Kind.PERIODIC_SELECTION, 1, (4, 0)))
    run(service, small, 3)
    profiler.obey(ON, ON)
    threads = [threading.Thread(target=run, args=(service, small, 25)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    profiler.obey(OFF)
    run(service, small, 3)
    service.register_counter("Our backend", "Überläufe", "per core", device="cpu", cores=4)
    service.register_counter("Memory", "Held", "", units="bytes", absolute=True, counter_set="set")
    profiler.obey(Command(Kind.REQUEST_DIRECTORY), ON)
    run(service, large, 2)
    run(service, make.plan(network=small.network, shape=(2, 8)), 1)
    service.report_unload(small.network)
    finish(service, profiler)
    verdict = probe(profiler.received, profiler.sent, tmp_path)
    networks = {len(network["layers"]): network for network in verdict["networks"]}
    assert [layer["executions"] for layer in networks[4]["layers"]] == [101] * 4
    assert {layer["executions"] for layer in networks[2000]["layers"]} == {2}
    assert (networks[4]["ended"], networks[2000]["ended"]) == (True, False)
    assert len(networks[4]["thread_ids"]) == 5
    assert verdict["counters"][4]["total"] == 109
    assert len(verdict["counters"]) == 10
    assert list(verdict["devices"].values()) == [{"name": "cpu", "cores": 4}]
    assert list(verdict["counter_sets"].values()) == [{"name": "set", "count": 1}]


def test_the_live_probe_and_our_collector_are_served_at_once(start, collector, kept):
    name = f"@layertap-test-{os.urandom(8).hex()}"
    with subprocess.Popen(probe_command("--listen", name), stdout=subprocess.PIPE) as process:
        service = start(address=[name, *collector.addresses])
        assert service.wait_for_profiler(60)
        run(service, make.plan(), 40)
        service.close()
        verdict = json.load(process.stdout)
    assert (verdict["violations"], set(verdict["quirks"])) == ({}, SHORT_DIRECTORY)
    assert verdict["totals"]["workload_executions"] == 120
    eventually(lambda: kept.count == 40)


def test_arm_nns_counters_are_defined_to_the_letter(start, profiler):
    start(address=profiler.path)
    profiler.accept().send(ACK)
    (ours,) = profiler.until(Kind.COUNTER_DIRECTORY)
    (theirs,) = (
        body for word, body in packets(recording("simple")) if word == Kind.COUNTER_DIRECTORY
    )
    assert decode_directory(ours, "<", False) == decode_directory(theirs, "<", False)
    assert len(ours) == len(theirs) == 644


def test_metadata_repeats_and_early_or_unknown_commands_are_ignored(start, profiler):
    service = start(address=profiler.path, timeline=False)
    profiler.accept().send(ON)
    profiler.until(Kind.METADATA, 2)
    profiler.obey(ACK, ACK, struct.pack("<III", 0x0009_0000, 4, 0))
    assert not service.wait_for_profiler(0.01)
    assert len(profiler.bodies(Kind.COUNTER_DIRECTORY)) == 1
    for byte in ON.encode():
        profiler.send(bytes([byte]))
    assert service.wait_for_profiler(60)


def test_a_selection_is_echoed_as_accepted_and_large_increases_are_carried(start, profiler):
    service = start(address=profiler.path)
    counter = service.register_counter("Test", "Bytes", "")
    counter.add(3 << 31)
    profiler.accept().obey(ACK, Command(Kind.PERIODIC_SELECTION, 5, (999, counter.uid, 0)))
    assert profiler.bodies(Kind.PERIODIC_SELECTION) == [struct.pack("<I2H", 10_000, 0, counter.uid)]
    profiler.until(Kind.PERIODIC_CAPTURE, 3)
    assert finish(service, profiler).total("Bytes") == 3 << 31


def test_a_job_is_captured_before_and_after(start, profiler):
    service, chosen, other = start(address=profiler.path), make.plan(), make.plan()
    service.report_plan(chosen)
    counter, recorder = service.register_counter("Test", "Work", ""), service.recorder(chosen)
    profiler.accept().obey(ACK)
    profiler.send(Command(Kind.JOB_SELECTION, chosen.network.guid, (counter.uid,)))
    profiler.until(Kind.JOB_SELECTION, 2)
    run(service, other)
    counter.add(2)
    recorder.begin()
    counter.add(7)
    recorder.commit_untimed()
    profiler.until(Kind.AFTER_JOB)
    for kind, value in ((Kind.BEFORE_JOB, 2), (Kind.AFTER_JOB, 7)):
        (body,) = profiler.bodies(kind)
        assert struct.unpack("<8xQHI", body) == (chosen.network.guid, counter.uid, value)


def test_counters_that_overflow_the_directory_still_reach_sinks(start, profiler, kept):
    service = start(address=profiler.path, sinks=[kept])
    profiler.accept().obey(ACK)
    for index in range(100):
        service.register_counter("Test", f"Counter {index}", "x" * 40).add()
    finish(service, profiler)
    assert 3900 < len(profiler.bodies(Kind.COUNTER_DIRECTORY)[-1]) <= 4088
    assert kept.total("Counter 99") == 1


def test_closing_never_resets_the_profiler(start, profiler):
    """A reset, which a close with unread bytes causes, ends gatord."""
    service = start(address=profiler.path)
    profiler.accept().obey(ACK)
    closer = threading.Thread(target=service.close)
    closer.start()
    eventually(profiler.read)
    profiler.send(OFF)
    closer.join()
    assert select.select([profiler.connection], [], [], 0)[0]
    assert profiler.connection.recv(1) == b""


def test_a_stalled_profiler_costs_whole_counted_inferences(start, profiler):
    service, plan = start(address=profiler.path, ring_bytes=1 << 16), make.plan()
    profiler.accept().obey(ACK)

    def overflowing():
        run(service, plan, 300)
        return service.accounting()[str(profiler.path)].dropped

    eventually(overflowing)
    got = finish(service, profiler)
    (account,) = service.accounting().values()
    assert account == Accounting(account.run, got.count, account.run - got.count)
    assert not got.dropped


def test_a_profiler_that_never_reads_does_not_keep_the_service_from_closing(start, profiler):
    service = start(address=profiler.path)
    profiler.accept().obey(ACK)
    run(service, make.plan(), 10_000)
    service.close()
    profiler.read_to_end()
    (account,) = service.accounting().values()
    heard = decode(bytes(profiler.received)).count
    assert 0 < heard < 10_000
    assert account == Accounting(10_000, heard, 10_000 - heard)


def test_a_profiler_that_talks_nonsense_is_left_and_another_is_served(start, profiler, caplog):
    service, plan = start(address=profiler.path), make.plan()
    profiler.accept().obey(ACK)
    profiler.send(packet(Kind.PERIODIC_SELECTION, b"odd"))
    profiler.read_to_end()
    run(service, plan, 3)
    second = Profiler(profiler.path).accept()
    second.obey(ACK)
    run(service, plan, 4)
    assert finish(service, second).count == 4
    assert "cannot be 3 bytes long" in caplog.text


def test_capture_files_copy_both_directions(start, profiler, tmp_path):
    files = {"outgoing_capture": tmp_path / "out", "incoming_capture": tmp_path / "in"}
    service = start(address=profiler.path, **files)
    profiler.accept().obey(ACK)
    run(service, make.plan(), 3)
    finish(service, profiler)
    assert [path.read_bytes() for path in files.values()] == [profiler.received, profiler.sent]


def test_file_only_opens_no_socket(start, profiler, tmp_path):
    out, commands = tmp_path / "out", tmp_path / "in"
    options = {"outgoing_capture": out, "incoming_capture": commands}
    service = start(address=profiler.path, file_only=True, **options)
    run(service, make.plan(), 3)
    service.close()
    assert not select.select([profiler.listener], [], [], 0)[0]
    assert Kept(read_capture(out)).count == 3
    assert probe(out.read_bytes(), commands.read_bytes(), tmp_path)["totals"]["inferences"] == 3


def test_the_probe_counts_exactly_what_the_command_line_ran(tmp_path):
    nodes = [helper.make_node("Tanh", ["x"], ["t"], "é"), helper.make_node("Softmax", ["t"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 4)) for name in "xy")
    model = helper.make_model_gen_version(
        helper.make_graph(nodes, "g", [x], [y]), opset_imports=[helper.make_opsetid("", 17)]
    )
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    name = f"@layertap-test-{os.urandom(8).hex()}"
    options = "--backends", "CpuRef", "--iterations", 25, "--connect", name
    command = probe_command(
        "--listen", name, "--", sys.executable, "-m", "layertap", "run", path, *options
    )
    verdict = json.loads(subprocess.run(command, capture_output=True, timeout=120).stdout)
    assert (verdict["violations"], set(verdict["quirks"])) == ({}, SHORT_DIRECTORY)
    (network,) = verdict["networks"]
    assert {layer["executions"] for layer in network["layers"]} == {network["inferences"]} == {25}
    assert [counter["total"] for counter in verdict["counters"][:2]] == [1, 1]
