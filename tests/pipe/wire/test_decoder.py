"""Whatever the bytes, the parsers give values or a ProtocolError, and stop at their limits."""

import random
import struct
import zlib
from contextlib import suppress

import pytest

from layertap.errors import ProtocolError
from layertap.pipe.model.facts import size_fact
from layertap.pipe.wire import packets as limits
from layertap.pipe.wire.armnn.commands import CommandReader
from layertap.pipe.wire.armnn.timeline import assembler
from layertap.pipe.wire.armnn.timeline.scanner import scan
from layertap.pipe.wire.decoder import Decoder
from layertap.pipe.wire.encoder import Encoder
from layertap.pipe.wire.packets import Kind, packet
from tests.support import batches as make
from tests.support.armnn_streams import recording
from tests.support.pipe import RECORDINGS, decode, encode, joined, packets


def ours(compact, layers=("a", "b")):
    plain = make.inferences(make.plan(layers), 5, 3, errors={1: "E"})
    nested = make.inferences(
        make.nested_plan(), 5, 3, calls=[1, 0, 2, 1], facts={size_fact("n"): [1, 2, 3]}, untimed=[0]
    )
    return encode(make.batch(plain, nested), compact=compact)


def damage(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3) if data else 0):
        at = chance.randrange(len(data))
        data[at] = chance.choice([0, 1, 255, data[at] ^ 1, *b'-9["', chance.randrange(256)])
    return bytes(data)


@pytest.mark.parametrize("scanner", [None, scan])
@pytest.mark.parametrize("source", ["late_activation", "periodic_counters", 0, 1, 2])
def test_damage_never_raises_anything_else(source, scanner):
    found = packets(recording(source) if isinstance(source, str) else ours(compact=source))
    chance, refused = random.Random(0), 0
    for _ in range(150):
        at = chance.randrange(len(found))
        word, body = found[at][0], damage(found[at][1], chance)
        if word == Kind.COMPACT_DECLARATION:
            body = body[:8] + zlib.compress(damage(zlib.decompress(found[at][1][8:]), chance))
        if word > Kind.COMPACT_VERSION:  # with a true checksum, to reach the parser behind it
            body = struct.pack("<I", zlib.crc32(body[4:])) + body[4:]
        decoder, got = Decoder(), []
        decoder.scanner = scanner
        try:
            got += decoder.feed(joined([*found[:at], (word, body), *found[at + 1 :]]))
        except ProtocolError:
            refused += 1
        for batch in [*got, *decoder.finish(salvage=True)]:
            for block in batch.inferences:
                assert block.layer_ns.shape == (len(block), len(block.plan.workloads))
    assert 0 < refused < 150


def test_damaged_commands_never_raise_anything_else():
    commands, chance, read = (RECORDINGS / "gatord/to-client.bin").read_bytes(), random.Random(0), 0
    for _ in range(500):
        with suppress(ProtocolError):
            read += len(list(CommandReader().feed(damage(commands, chance))))
    assert read > 500


@pytest.mark.parametrize(
    ("tail", "cause"),
    [
        (struct.pack("<II", Kind.TIMELINE, 1 << 30), "past the limit"),
        (struct.pack("<II", Kind.COMPACT_BATCH, 1 << 20), "past the limit"),
        (packet(Kind.COMPACT_BATCH), "unasked"),
        (packet(Kind.ACKNOWLEDGE), "not a packet that a runtime sends"),
        (packet(Kind.TIMELINE, struct.pack("<I", 77)), "never declared"),
        (packet(Kind.TIMELINE, struct.pack("<2I", 1, 0)), "past the end"),
        (packet(Kind.PERIODIC_CAPTURE, bytes(13)), "malformed counter capture"),
    ],
)
@pytest.mark.parametrize("scanner", [None, scan])
def test_an_error_gives_the_byte_offset_and_spares_what_came_before(tail, cause, scanner):
    good, decoder = recording("simple"), Decoder()
    decoder.scanner = scanner
    with pytest.raises(ProtocolError, match=f"at byte {len(good)}: .*{cause}"):
        list(decoder.feed(good + tail))
    assert sum(batch.inference_count for batch in decoder.finish()) == 3


@pytest.mark.parametrize("limit", ["MAX_ENTITIES", "MAX_TEXT_BYTES"])
@pytest.mark.parametrize(
    "stream", [recording("simple"), ours(1, "abcdefgh"), ours(2, "abcdefgh")], ids=["Arm", "1", "2"]
)
def test_structure_past_a_limit_is_refused(monkeypatch, limit, stream):
    monkeypatch.setattr(limits, limit, 10)
    with pytest.raises(ProtocolError, match="more than"):
        decode(stream)


@pytest.mark.parametrize("version", [1, 2])
def test_plans_that_come_and_go_do_not_count_against_the_limit(monkeypatch, version):
    monkeypatch.setattr(limits, "MAX_ENTITIES", 20)
    encoder, network = Encoder(make.process()), make.plan().network
    pieces = [encoder.metadata(), encoder.use_compact(version), encoder.start_timeline()]
    for _ in range(50):
        plan = make.plan(network=network)
        batch = make.batch(make.inferences(plan, 5), retired=(plan,))
        pieces += (piece.data for piece in encoder.encode(batch))
    assert decode(*pieces).count == 50


@pytest.mark.parametrize("version", [1, 2])
def test_a_flipped_bit_in_the_times_fails_the_checksum(version):
    data = ours(compact=version)
    with pytest.raises(ProtocolError, match="checksum"):
        decode(data[:-1] + bytes([data[-1] ^ 1]))


def test_untimed_inferences_cannot_swell_without_bound(monkeypatch):
    monkeypatch.setattr(assembler, "MAX_UNTIMED_ROWS", 1)
    with pytest.raises(ProtocolError, match="untimed"):
        decode(ours(compact=0))
