"""What the compact encoding costs, and what its reader refuses."""

import json
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest

from layertap.errors import ProtocolError
from layertap.pipe.model import Fact, Formulas, Polynomial
from layertap.pipe.model.facts import MAX_FACTS, size_fact
from layertap.pipe.wire import compact, values
from layertap.pipe.wire.compact import layout, tables, writer
from layertap.pipe.wire.packets import Kind
from tests.support import batches as make
from tests.support.pipe import decode, encode, packets, rows


def batch_bytes(*runs):
    found = packets(encode(make.batch(*runs, announce=False), compact=2))
    return sum(len(body) for word, body in found if word == Kind.COMPACT_BATCH)


def test_a_constant_fact_costs_nothing_an_inference_and_an_absent_one_nothing_at_all():
    plan, fact = make.plan(), Fact("new")
    for count in (10, 1000):
        bare, absent, constant, varying = (
            batch_bytes(make.inferences(plan, 5, count, facts=facts))
            for facts in ({}, {fact: -1}, {fact: 7}, {fact: np.arange(count) % 100})
        )
        assert (absent - bare, constant - bare, varying - constant) == (0, 6, count)


def test_untimed_inferences_do_not_pay_for_their_rows():
    plan = make.plan([f"layer{index}" for index in range(2000)])
    times = np.random.default_rng(0).integers(0, 60_000, (1000, 2000))
    runs = make.inferences(plan, times, untimed=[i for i in range(1000) if i % 100])
    assert batch_bytes(runs) < 10 * 2000 * 2 + 1000 * 25
    got = decode(encode(make.batch(runs), compact=2)).all("inferences")
    for name in ("layer_ns", "layer_start_ns"):
        assert (np.concatenate([getattr(part, name) for part in got]) == getattr(runs, name)).all()


def test_a_fact_is_declared_once_and_again_only_after_it_was_forgotten(monkeypatch):
    def declarations():
        data = encode(*sent, compact=2)
        assert rows(decode(data).all("inferences")) == rows(x.inferences[0] for x in sent)
        return [word for word, _ in packets(data)].count(Kind.COMPACT_DECLARATION) - 3

    plan = make.plan()
    sent = [make.batch(make.inferences(plan, 5, facts={Fact(name): 1})) for name in "aabcaa"]
    assert declarations() == 3
    monkeypatch.setattr(writer, "MAX_DECLARED_FACTS", 2)
    assert declarations() == 4


def test_facts_past_the_limit_are_not_sent_and_not_accepted(monkeypatch):
    facts = {Fact(f"fact{index}"): index for index in range(MAX_FACTS + 1)}
    batch = make.batch(make.inferences(make.plan(), 5, facts=facts))
    (got,) = decode(encode(batch, compact=2)).all("inferences")
    assert list(got.facts) == list(facts)[:MAX_FACTS]
    with monkeypatch.context() as patch:
        patch.setattr(tables, "MAX_FACTS", 1000)
        data = encode(batch, compact=2)
    with pytest.raises(ProtocolError, match="over 256 facts"):
        decode(data)


def test_a_fact_never_arrives_below_not_measured():
    runs = make.inferences(make.plan(), 5, 2, facts={Fact("a"): [-9, 4]}, wait_ns=-5)
    (got,) = decode(encode(make.batch(runs), compact=2)).all("inferences")
    assert (got.fact("a").tolist(), got.wait_ns.tolist()) == ([-1, 4], [-1, -1])


def test_a_process_past_the_metadata_packet_arrives_whole():
    resource = tuple((f"key{index}", "é" * 100) for index in range(100))
    process = replace(make.process(), versions=(("numpy", "2"),), service="shop", resource=resource)
    batch = make.batch(make.inferences(make.plan(), 5), process=process)
    assert [each.process for each in decode(encode(batch, compact=2)).batches] == [process] * 2
    for older in (0, 1):
        data = encode(batch, compact=older)
        assert len(packets(data)[0][1]) <= 4088
        assert decode(data).batches[0].process == replace(process, resource=())


def declared(change):
    """A reader's batch, after `change` has edited the plan's head and its rows."""
    batch = make.batch(make.inferences(make.nested_plan(), 5, facts={size_fact("n"): 2}))
    encoder, reader = compact.Writer(batch.process), compact.Reader()
    encoded = encoder.encode(batch)
    reader.declare(layout.PROCESS_ID, encoder.process_declaration)
    for number, data in encoded.declarations.items():
        lines = [json.loads(line) for line in zlib.decompress(data).splitlines()]
        if lines[0]["kind"] == "plan":
            change(lines[0], lines[1]["rows"])
        reader.declare(number, zlib.compress("\n".join(map(json.dumps, lines)).encode()))
    reader.declare(999, zlib.compress(b'{"kind": "of a later release"}'))
    return reader.decode(encoded.batch), batch


def test_unknown_keys_and_kinds_are_passed_over():
    got, sent = declared(lambda head, rows: [each.update(later=[1]) for each in (head, *rows)])
    assert rows(got.inferences) == rows(sent.inferences)


def flops(size):
    return lambda _, rows: rows[0].update(formulas=[[], [], size, None])


def many_products(head, rows):
    head["symbols"] = [f"s{index}" for index in range(100)]
    shape = [[[1, a, b] for b in range(100)] for a in range(100)]
    rows[0]["formulas"] = [[shape], [], None, None]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _, rows: rows[0].update(parent=rows[1]["guid"]), "not an earlier row"),
        (lambda _, rows: rows[0].update(parent=rows[0]["guid"]), "not an earlier row"),
        (lambda _, rows: rows[0].update(layer=-5), "KeyError"),
        (lambda _, rows: rows[0].update(flops=2**63), "64-bit"),
        (lambda _, rows: rows.pop(), "another number of rows"),
        (lambda head, _: head.update(network=5000), "never declared"),
        (lambda head, _: head.update(symbols=["n", "n"]), "different, short symbols"),
        (lambda head, _: head.update(symbols=["n" * 201]), "different, short symbols"),
        (lambda head, _: head.update(symbols=list(map(str, range(257)))), "up to 256"),
        (flops([[1, 1]]), "IndexError"),
        (flops([[1, -1]]), "negative"),
        (flops([[1, *[0] * 9]]), "degree 8"),
        (flops([[1, 0]] * 257), "256 terms"),
        (many_products, "1024 different products"),
    ],
)
def test_a_plan_that_cannot_be_is_refused(change, cause):
    with pytest.raises(ProtocolError, match=cause):
        declared(change)


@pytest.mark.parametrize("version", [0, 2])
def test_what_a_reader_would_refuse_is_sent_as_unknown(version):
    plan, n = make.symbolic_plan("ab"), Polynomial.symbol("n")
    steep = Polynomial(((("n",) * (values.MAX_DEGREE + 1), 1),))
    first, second = plan.workloads
    formulas = Formulas(((Polynomial.symbol("unlisted"), n),), (), steep, n)
    plan = replace(plan, workloads=(replace(first, parent=second.guid, formulas=formulas), second))
    (got,) = decode(encode(make.batch(plans=(plan,)), compact=version)).all("plans")
    assert got.workloads == (replace(first, formulas=Formulas(((-1, n),), (), None, n)), second)


def test_a_small_packet_cannot_stand_for_unbounded_rows():
    batch = make.batch(make.inferences(make.plan(map(str, range(800))), 5, 2, untimed=[0, 1]))
    encoder, reader = compact.Writer(batch.process), compact.Reader()
    encoded = encoder.encode(batch)
    for each in ((layout.PROCESS_ID, encoder.process_declaration), *encoded.declarations.items()):
        reader.declare(*each)
    swollen = encoded.batch.replace(struct.pack("<II", 2, 0), struct.pack("<II", 5000, 0))
    with pytest.raises(ProtocolError, match="figures"):
        reader.decode(swollen)
