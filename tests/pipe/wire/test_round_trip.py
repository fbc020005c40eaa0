"""Decoding an encoded batch gives the batch, in both encodings, however the bytes are split."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertap.pipe.model import (
    Batch,
    ClockAnchor,
    Counter,
    CounterSample,
    Fact,
    Fallback,
    Formulas,
    Layer,
    Memory,
    Network,
    Plan,
    Polynomial,
    Preparation,
    Process,
    Workload,
)
from layertap.pipe.model.facts import size_fact
from layertap.pipe.wire.armnn.strings import static_guid
from layertap.pipe.wire.armnn.timeline import inference_writer
from layertap.pipe.wire.armnn.timeline.scanner import scan
from layertap.pipe.wire.encoder import Encoder
from tests.support import batches as make
from tests.support.armnn_streams import recording
from tests.support.pipe import decode, encode, packets, probe, rows

STANDARD_COLUMNS = ("thread_id", "start_ns", "end_ns", "layer_start_ns", "layer_ns")

texts = st.text(max_size=8) | st.sampled_from(["%41", "\ud800", "\0", "é" * 3000, "x" * 8000])
counts = st.integers(0, 2**62)
shapes = st.lists(st.integers(-1, 2**40), max_size=3).map(tuple)


def few(elements):
    return st.lists(elements, max_size=2).map(tuple)


SYMBOLS = "batch", "é 2"
_a, _b = map(Polynomial.symbol, SYMBOLS)
sizes = counts | st.sampled_from([_a, _b * _b * 3 - _a + 7, _a * (2**63 - 1)])
symbolic_shapes = few(sizes)
formulas = st.builds(Formulas, *[few(symbolic_shapes)] * 2, *[st.none() | sizes] * 2)
settings_pairs = few(st.tuples(texts, texts))
preparations = st.none() | st.builds(
    Preparation, few(st.tuples(texts, counts)), few(st.tuples(texts, counts, counts))
)
facts = st.builds(Fact, st.sampled_from(["a", "b_ns", "c", "d"]), st.just("{é}"), st.just("max"))


@st.composite
def plans(draw, nested):
    guids, layers = itertools.count(1), []
    for _ in range(draw(st.integers(0, 4))):
        fed_by = draw(few(st.sampled_from([x.guid for x in layers]))) if layers else ()
        names = draw(st.tuples(texts, st.none() | texts, few(texts)))
        layers.append(Layer(next(guids), *names, fed_by, draw(few(texts)), draw(st.none() | texts)))
    own = tuple(layers[: draw(st.integers(0, 4))])  # the rest are a plan's copies
    about = st.tuples(st.none() | texts, counts, preparations, settings_pairs)
    network = Network(next(guids), draw(texts), own, *draw(about))
    row = st.tuples(
        texts, few(shapes), few(shapes), st.none() | counts, st.none() | counts,
        few(st.builds(Fallback, texts, texts)), st.none() | texts,
    )  # fmt: skip
    whole = few(st.tuples(texts, shapes)), counts, few(st.builds(Memory, texts, counts, counts))

    def plan():
        symbolic, rows = draw(st.booleans()), []
        for layer in layers:
            parent = draw(st.sampled_from([None, *(x.guid for x in rows if nested)]))
            formula = draw(st.none() | formulas) if symbolic else None
            rows.append(Workload(next(guids), layer, *draw(row), parent, formula))
        inputs = draw(few(st.tuples(texts, symbolic_shapes))) if symbolic else ()
        rest = *draw(st.tuples(*whole)), SYMBOLS * symbolic, inputs, draw(preparations)
        return Plan(next(guids), network, tuple(rows), *rest)

    return tuple(plan() for _ in range(draw(st.integers(1, 2))))


@st.composite
def blocks(draw, plan, repeated):
    count, random = draw(st.integers(1, 5)), np.random.default_rng(draw(st.integers(0, 99)))
    longest, some = draw(st.sampled_from([1, 300, 10**5, 10**12])), st.integers(0, count - 1)
    layer_ns = random.integers(0, longest, (count, len(plan.workloads)))
    measured = [*draw(st.lists(facts, max_size=4)), *map(size_fact, plan.symbols)]
    tops = st.sampled_from([0, 1, 200, 60_000, 2**31, 2**63 - 1])
    block = make.inferences(
        plan,
        layer_ns,
        first=draw(counts),
        start_ns=draw(st.integers(0, 2**61)),
        thread_id=random.integers(0, 2**32, count),
        wait_ns=random.integers(-1, longest, count),
        errors=draw(st.dictionaries(some, texts.filter(lambda text: len(text) < 200), max_size=1)),
        untimed=draw(few(some)),
        facts={fact: random.integers(-1, draw(tops), count) for fact in measured},
        calls=random.integers(0, 300, layer_ns.shape) if repeated and draw(st.booleans()) else None,
        parents=draw(st.dictionaries(some, st.tuples(counts, counts, st.integers(0, 255)))),
    )
    shortened = np.where(block.layer_ns > 0, block.layer_ns // 2, block.layer_ns)
    return replace(block, layer_ns=shortened) if draw(st.booleans()) else block


@st.composite
def batches(draw, flat=False):
    chosen = draw(plans(nested=not flat))
    counter = st.builds(Counter, st.integers(0, 65535), st.text(max_size=5), st.text(max_size=5))
    counters = draw(st.lists(counter, max_size=2, unique_by=lambda each: each.uid))
    return Batch(
        Process(
            "id",
            7,
            draw(st.text(max_size=8)),
            "host",
            "layertap",
            (("numpy", "2"),),
            "shop",
            (("k8s.pod.name", "shop-0"),),
            (("threads", "4"),),
            "instance",
        ),
        draw(st.none() | st.builds(ClockAnchor, counts, counts)),
        networks=(chosen[0].network,),
        plans=chosen,
        inferences=tuple(draw(blocks(plan, repeated=not flat)) for plan in chosen),
        counters=tuple(CounterSample(each, draw(counts), draw(counts)) for each in counters),
        dropped=draw(st.dictionaries(st.sampled_from(["ring", "queue"]), counts)),
        in_flight=draw(st.none() | st.dictionaries(counts, st.integers(0, 2**32 - 1), max_size=2)),
        retired=chosen[: draw(st.integers(0, 2))],
        unloaded=(chosen[0].network,) * draw(st.booleans()),
        last=True,
        position=draw(st.none() | counts),
        telemetry_cpu_ns=draw(st.none() | counts),
    )


def cut(data, fractions):
    edges = sorted(int(fraction * len(data)) for fraction in fractions)
    return [data[start:stop] for start, stop in itertools.pairwise([0, *edges, len(data)])]


cuts = st.lists(st.floats(0, 1), max_size=20)


@settings(max_examples=40)
@given(batches(), cuts)
def test_the_compact_encoding_carries_the_whole_batch(batch, fractions):
    (got,) = decode(*cut(encode(batch, compact=2), fractions)).batches
    assert rows(got.inferences) == rows(batch.inferences)
    assert vars_but_inferences(got) == vars_but_inferences(batch)


def sizes_of(blocks):
    return [block.sizes(index) for block in blocks for index in range(len(block))]


def vars_but_inferences(batch):
    return {name: getattr(batch, name) for name in Batch.__slots__ if name != "inferences"}


@settings(max_examples=40)
@given(batches(flat=True), cuts, st.sampled_from([None, scan]))
def test_standard_packets_carry_the_structure_and_the_times(batch, fractions, scanner):
    data = encode(batch, compact=0)
    got = decode(*cut(data, fractions), scanner=scanner)
    assert rows(got.all("inferences"), STANDARD_COLUMNS) == rows(batch.inferences, STANDARD_COLUMNS)
    for field in ("networks", "plans", "retired", "unloaded"):
        assert tuple(got.all(field)) == getattr(batch, field)
    assert {each.process for each in got.batches} == {batch.process}
    assert sizes_of(got.all("inferences")) == sizes_of(batch.inferences)
    assert not got.dropped
    assert max(8 + len(body) for _, body in packets(data)) <= 4096


@pytest.mark.parametrize("compact", [0, 1, 2])
def test_a_stream_can_be_read_a_byte_at_a_time(compact):
    batch = make.batch(make.inferences(make.plan(), [5, 6, 7], 3))
    data = encode(batch, compact=compact)
    got = decode(*(data[at : at + 1] for at in range(len(data))))
    assert got.column("layer_ns") == [[5, 6, 7]] * 3


@pytest.mark.parametrize(("compact", "scanner"), [(2, None), (1, None), (0, scan)])
def test_a_batch_of_many_packets_comes_whole(compact, scanner):
    plan = make.plan([f"layer{index}" for index in range(100)])
    layer_ns = np.random.default_rng(0).integers(0, 10**6, (1500, 100))
    batch = make.batch(make.inferences(plan, layer_ns), position=4, dropped={"ring": 2})
    got = decode(*cut(encode(batch, compact=compact), [0.3, 0.6]), scanner=scanner)
    assert got.column("layer_ns") == layer_ns.tolist()
    if compact:
        first, second = got.batches[:2]
        assert (got.dropped, second.position) == ({"ring": 2}, 6 + first.inference_count)


@pytest.mark.parametrize("scanner", [None, scan])
def test_standard_packets_number_each_networks_inferences_across_its_plans(scanner):
    first, other = make.plan(), make.plan(network="other")
    second = make.plan(network=first.network, shape=(2, 8))
    turns = [first, first, second, other, first, other, second]
    sent = [
        make.inferences(plan, turn + 1, 4, start_ns=1000 * turn, gap_ns=1, errors={turn % 4: "E"})
        for turn, plan in enumerate(turns)
    ]
    got = decode(encode(make.batch(*sent), compact=0), scanner=scanner)
    heard = sorted(rows(got.all("inferences"), ("start_ns", "layer_ns")), key=lambda row: row[2])
    assert heard == rows(sent, ("start_ns", "layer_ns"))
    for network, count in ((first.network, 20), (other.network, 8)):
        own = [block for block in got.all("inferences") if block.plan.network == network]
        by_start = sorted(row[2:] for row in rows(own, ("start_ns", "sequence")))
        assert [sequence for _, sequence in by_start] == list(range(count))


@pytest.mark.parametrize("scanner", [None, scan])
def test_standard_packets_carry_the_leaves_that_ran(scanner, tmp_path):
    plan, n = make.nested_plan(), size_fact("n")
    calls = [[1, 1, 1, 1], [1, 5, 5, 1], [1, 0, 0, 1], [1, 1, 1, 1]]
    times = [[1, 20, 30, 40], [1, 21, 31, 41], [1, 0, 0, 42], [1, 2, 3, 4]]
    runs = make.inferences(plan, times, calls=calls, facts={n: [3, 4, 5, 6]}, untimed=[3])
    data = encode(make.batch(runs), compact=0)
    got = decode(data, scanner=scanner)
    (block,) = got.all("inferences")
    assert block.plan == plan
    assert got.column("layer_ns") == [[-1, 20, 30, 40], [-1, 21, 31, 41], [-1, 0, 0, 42], [-1] * 4]
    assert got.column("layer_calls") == [[-1, 1, 1, 1], [-1, 5, 5, 1], [-1, 0, 0, 1], [-1] * 4]
    assert block.fact(n).tolist() == [3, 4, 5, 6]
    (network,) = probe(data, b"", tmp_path)["networks"]
    assert [layer["executions"] for layer in network["layers"]] == [0, 2, 2, 3]
    assert network["inferences"] == 4


@pytest.mark.parametrize("compact", [0, 2])
def test_a_new_length_sends_no_new_structure(compact):
    plan, n = make.symbolic_plan(), size_fact("n")
    sent = [
        make.batch(make.inferences(plan, 5, facts={n: length}), announce=length == 1)
        for length in range(1, 50)
    ]
    got = decode(encode(*sent, compact=compact))
    assert got.all("plans") == [plan]
    assert sizes_of(got.all("inferences")) == [{"n": length} for length in range(1, 50)]


def test_structure_grows_linearly_with_the_layers():
    def size(layers):
        plan = make.plan([f"layer{index:05}" for index in range(layers)])
        return len(encode(make.batch(plans=(plan,)), compact=0))

    assert size(2000) < 10.1 * size(200)


def test_an_inference_that_ends_after_its_unload_is_still_read():
    plan = make.plan()
    sent = make.batch(make.inferences(plan, 5), retired=(plan,), unloaded=(plan.network,))
    for compact in (0, 1, 2):
        assert decode(encode(sent, sent, compact=compact)).count == 2


def test_guids_stay_unique_when_the_serial_wraps(monkeypatch, tmp_path):
    monkeypatch.setattr(inference_writer, "END_SERIAL", inference_writer.FIRST_SERIAL + 3)
    sent = make.batch(make.inferences(make.plan(), 5, 2))
    data = encode(*[sent] * 4, compact=0)
    assert decode(*cut(data, np.linspace(0, 1, 50))).count == 8
    assert probe(data, b"", tmp_path)["totals"]["inferences"] == 8


def test_the_timeline_opens_with_the_very_bytes_of_arm_nn():
    assert Encoder(make.process()).start_timeline() in recording("simple")
    assert static_guid("workload_execution") % 2**64 == 0x8D2AC15CCAA455B3
