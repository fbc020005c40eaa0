"""Arm NN's recorded streams, and each of its quirks, decode to what the program really did."""

import itertools
import json
import struct
import tracemalloc

import pytest

from layertap.pipe import read_capture
from layertap.pipe.model.structure import ENQUEUE
from layertap.pipe.statistics import Statistics
from layertap.pipe.wire.armnn.timeline import armnn_structure_reader
from layertap.pipe.wire.armnn.timeline.scanner import scan
from layertap.pipe.wire.decoder import Decoder
from layertap.pipe.wire.packets import Kind, packet
from tests.support.armnn_streams import Timeline, recording, transcribe
from tests.support.pipe import RECORDINGS, Kept, decode, joined, packets, rows

NAMES = ("in", "a", "b", "c", "out")
TIMES = [10, 20, 30, 40, 50]


@pytest.fixture(params=[None, scan], ids=["plain", "scanned"])
def read(request):
    return lambda *pieces: decode(*pieces, scanner=request.param)


@pytest.fixture
def timeline():
    return Timeline()


def row_names(kept):
    return [
        tuple(row.layer.name for row in plan.workloads) for plan, *_ in rows(kept.all("inferences"))
    ]


@pytest.mark.parametrize("facts", sorted(RECORDINGS.glob("armnn/*.json")), ids=lambda p: p.stem)
def test_a_recording_decodes_to_its_facts(facts):
    got, facts = (
        Kept(read_capture(facts.with_suffix(".runtime.bin"))),
        json.loads(facts.read_text()),
    )
    process = got.batches[0].process
    assert (process.name, process.pid) == (facts["process_name"], facts["pid"])
    assert not got.dropped
    for name, total in facts.get("counter_totals", {}).items():
        assert got.total(name) == total
    if (expected := facts["timeline_inferences_per_network"]) is None:
        assert got.count == 0
        return
    for index, (network, truth) in enumerate(
        zip(got.all("networks"), facts["networks"], strict=True)
    ):
        names = {layer.guid: layer.name for layer in network.layers}
        links = [[names[fed], layer.name] for layer in network.layers for fed in layer.fed_by]
        assert (network.guid, network.name) == (truth["guid"], f"armnn_client-{index}")
        assert sorted(links) == sorted(truth["connections"])
        (block,) = (each for each in got.all("inferences") if each.plan.network == network)
        assert [row.layer.name for row in block.plan.workloads] == truth["layers"]
        assert {row.backend for row in block.plan.workloads} == {"CpuRef"}
        assert block.thread_id.tolist() == truth["thread_ids"] * expected
        low, high = facts["monotonic_raw_ns"]
        assert low < block.start_ns.min() < block.layer_start_ns.min() < block.end_ns.max() < high
        assert (block.layer_ns > 0).all()
        assert (block.layer_ns.sum(axis=1) < block.duration_ns).all()


def test_what_gatord_forwards_is_what_the_client_sent():
    sent, forwarded = (
        Kept(read_capture(RECORDINGS / f"gatord/{name}.bin"))
        for name in ("from-client", "forwarded")
    )
    assert forwarded.column("layer_ns") == sent.column("layer_ns")
    assert row_names(forwarded) == [("in", "relu", "out")] * 10


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("thread_bytes", [4, 8])
def test_other_hosts_are_read_alike(read, order, thread_bytes):
    native = recording("two_networks_unload")
    foreign = read(transcribe(native, order, thread_bytes))
    assert foreign.count == 4
    assert rows(foreign.all("inferences")) == rows(read(native).all("inferences"))


def test_a_full_directory_repeats_and_empty_packets_change_nothing(read):
    found = packets(recording("simple"))
    (directory,) = (body for word, body in found if word == Kind.TIMELINE_DIRECTORY)
    noise = [
        found[0],
        found[1],
        (Kind.TIMELINE_DIRECTORY, directory + bytes(4)),
        (Kind.TIMELINE, b""),
    ]
    noisy = read(joined(each for one in found for each in (one, *noise)))
    assert rows(noisy.all("inferences")) == rows(read(joined(found)).all("inferences"))


@pytest.mark.parametrize("earlier_report", [False, True])
@pytest.mark.parametrize("copies", [1, 2])
def test_a_report_that_links_all_to_all_is_undone(read, timeline, earlier_report, copies):
    definition = timeline.define(*NAMES)
    networks = [timeline.load(definition) for _ in range(copies)]
    reports = [timeline.report(network) for network in networks if earlier_report]
    reports += [timeline.report(network, again=True) for network in networks]
    got = read(timeline.opening, *reports, *(b"".join(timeline.infer(each)) for each in networks))
    assert (row_names(got), got.column("layer_ns")) == ([NAMES] * copies, [TIMES] * copies)
    assert len({block.plan.network.name for block in got.all("inferences")}) == copies


@pytest.mark.parametrize("kept_packets", [2, 10])
def test_a_report_that_is_cut_off_numbers_the_layers_that_it_missed(read, timeline, kept_packets):
    names = ["in", *(f"layer{index}" for index in range(30)), "out"]
    network = timeline.load(timeline.define(*names))
    report = joined(packets(timeline.report(network, again=True))[:kept_packets])
    got = read(timeline.opening, report, *timeline.infer(network))
    ((known,), (times,)) = row_names(got), got.column("layer_ns")
    named = sum(name in names for name in known)
    assert kept_packets <= named < 30
    assert known == (*names[:named], *(f"<layer {place}>" for place in range(named, 31)))
    assert times == list(range(10, 320, 10))


def test_unnamed_constants_are_folded_away_and_an_unnamed_input_is_not(read, timeline):
    layers = timeline.define("<Unnamed>", "<Unnamed>", "dense", "<Unnamed>")
    network, (given, weights, dense, result) = timeline.load(layers), layers
    report = timeline.report(network, links=[(given, dense), (weights, dense), (dense, result)])
    got = read(timeline.opening, report, *timeline.infer(network), *timeline.infer(network))
    assert row_names(got) == [("<Unnamed>", "dense", "<Unnamed>_2")] * 2
    assert got.column("layer_ns") == [[10, 30, 40]] * 2
    assert [x.fed_by for x in got.all("networks")[0].layers] == [(), (given,), (dense,)]


def test_gpu_rows_are_marked_as_enqueue_times(read, timeline):
    timeline.backend = "GpuAcc"
    network = timeline.load(timeline.define(*NAMES))
    got = read(timeline.opening, timeline.report(network), *timeline.infer(network))
    assert {row.device for row in got.all("plans")[0].workloads} == {ENQUEUE}
    statistics = Statistics()
    statistics.write(got.batches[0])
    assert all(layer.enqueue_only for layer in statistics.networks()[0].layers)


def test_threads_that_interleave_are_told_apart(read, timeline):
    network = timeline.load(timeline.define(*NAMES))
    report = timeline.report(network)
    steps = zip(*(timeline.infer(network, thread) for thread in (1, 2, 3)), strict=True)
    got = read(timeline.opening, report, *itertools.chain(*steps))
    assert (got.column("thread_id"), got.column("layer_ns")) == ([1, 2, 3], [TIMES] * 3)


@pytest.mark.parametrize("lost", [3, 7], ids=["a layer", "the end"])
def test_a_lost_packet_costs_one_whole_inference(read, timeline, lost):
    network = timeline.load(timeline.define(*NAMES))
    report, first = timeline.report(network), timeline.infer(network)
    del first[lost]
    got = read(timeline.opening, report, *first, *timeline.infer(network))
    assert got.column("layer_ns") == [TIMES]
    assert got.batches[-2].dropped == got.dropped == {"incomplete": 1}


def test_an_output_that_was_never_declared_is_left_out(read, timeline):
    network = timeline.load(timeline.define(*NAMES))
    report = timeline.report(network)
    runs = [b"".join(timeline.infer(network, declare_output=False)) for _ in range(30)]
    assert row_names(read(timeline.opening, report, *runs)) == [NAMES[:-1]] * 30


def test_an_end_that_comes_before_the_work_waits_for_it(read, timeline):
    network = timeline.load(timeline.define(*NAMES))
    report, steps = timeline.report(network), timeline.infer(network, asynchronous=True)
    got = read(timeline.opening, report, *steps[:2], b"".join(steps[2:]))
    assert got.column("layer_ns") == [TIMES]
    assert got.column("duration_ns")[0] > sum(TIMES)


def test_messages_before_the_directory_or_the_structure_are_survived(read, timeline):
    network = timeline.load(timeline.define(*NAMES))
    metadata = joined(packets(timeline.opening)[:1])
    early, undeclared = timeline.infer(network), timeline.infer(network)
    timeline.out._labels.discard("CpuRef")
    rest = timeline.report(network, again=True), *timeline.infer(network)
    got = read(metadata, *early, timeline.opening, *undeclared, *rest)
    assert row_names(got) == [NAMES[1:-1], NAMES]


def test_a_message_of_a_later_version_costs_only_the_rest_of_its_packet(read):
    found = packets(recording("simple"))
    (at,) = (index for index, (word, _) in enumerate(found) if word == Kind.TIMELINE_DIRECTORY)
    body = found[at][1]
    body = (
        body[:3] + struct.pack("<I", 6) + body[7:] + bytes(4) + struct.pack("<9I", 9, *[1, 0] * 4)
    )
    found[at] = Kind.TIMELINE_DIRECTORY, body
    unknown = packet(Kind.TIMELINE, struct.pack("<3I", 9, 1, 2))
    assert read(joined(found[:6]), unknown, joined(found[6:])).count == 3


def test_layers_of_one_name_get_suffixes(read, timeline):
    network = timeline.load(timeline.define("x", "x", "x_2", "x"))
    got = read(timeline.opening, timeline.report(network), *timeline.infer(network))
    assert row_names(got) == [("x", "x_2", "x_2_2", "x_3")]


def test_memory_stays_level_through_inferences_and_reloads(timeline, monkeypatch):
    monkeypatch.setattr(armnn_structure_reader, "MAX_NETWORKS", 4)
    steady, decoder, sizes = timeline.load(timeline.define(*NAMES)), Decoder(), []
    rounds = [timeline.opening + timeline.report(steady)]
    for _ in range(8):
        passing = [timeline.load(timeline.define(*NAMES)) for _ in range(30)]
        rounds.append(b"".join(map(timeline.report, passing)))
        rounds[-1] += b"".join(b"".join(timeline.infer(steady)) for _ in range(300))
    tracemalloc.start()
    count = unloaded = 0
    for data in rounds:
        for batch in decoder.feed(data):
            count, unloaded = count + batch.inference_count, unloaded + len(batch.unloaded)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert (count, unloaded) == (2400, 237)
    assert max(sizes[-2:]) < max(sizes[3:5]) + 50_000
