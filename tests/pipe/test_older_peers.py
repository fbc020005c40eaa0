"""Processes and collectors of the first release work with today's, whichever is upgraded first."""

import json
import socket
import struct
import threading

from layertap.pipe import Collector, read_capture
from layertap.pipe.model import Fact, RowTimes
from layertap.pipe.model.facts import size_fact
from layertap.pipe.wire.armnn.commands import Command
from layertap.pipe.wire.packets import Kind
from tests.support import batches as make
from tests.support.outside import eventually
from tests.support.pipe import RECORDINGS, Kept, decode, packets, rows, version_1_stream


def headers(stream):
    """The JSON header of each batch in version 1 of the compact encoding."""
    bodies = (body for word, body in packets(stream) if word == Kind.COMPACT_BATCH)
    return [json.loads(body[8 : 8 + struct.unpack_from("<I", body, 4)[0]]) for body in bodies]


def test_an_older_process_is_heard_and_recorded_whole(address, kept, tmp_path):
    with Collector(address, [kept], record=tmp_path), socket.socket(socket.AF_UNIX) as older:
        older.connect(str(address))
        older.sendall(version_1_stream())
        older.shutdown(socket.SHUT_WR)
        eventually(lambda: kept.batches and kept.batches[-1].last)
    sent = Kept(read_capture(RECORDINGS / "version-1.ltap"))
    for got in (kept, Kept(read_capture(tmp_path))):
        assert rows(got.all("inferences")) == rows(sent.all("inferences"))
        assert (got.dropped, got.total("Inferences run")) == ({"ring": 2}, 5)


def test_an_older_collector_is_sent_only_what_it_knows(start, profiler):
    service = start(address=profiler.path)
    profiler.accept().send(Command(Kind.COMPACT_VERSION, 1), Command(Kind.ACKNOWLEDGE))
    assert service.wait_for_profiler(60)
    recorder = service.recorder(make.nested_plan())
    for length in (2, 3, 2):
        recorder.note(size_fact("n"), length)
        recorder.note(Fact("new"), 1)
        recorder.report(100, 900, RowTimes([100, 110, 120, 500], [9, 30, 60, 5], [1, 3, 3, 1]))
    (reading := threading.Thread(target=profiler.read_to_end)).start()
    service.close()
    reading.join()

    stream, released = bytes(profiler.received), headers(version_1_stream())
    assert profiler.bodies(Kind.COMPACT_VERSION) == [struct.pack("<I", 1)]
    assert not profiler.bodies(Kind.COMPACT_DECLARATION)
    assert {tuple(header) for header in headers(stream)} == {tuple(released[0])}
    known = {name for name, _, _ in released[0]["tables"][0][2]}
    assert {x[0] for h in headers(stream) for table in h["tables"] for x in table[2]} <= known
    got = decode(stream)
    assert got.column("layer_ns") == [[9, 30, 60, 5]] * 3
    assert sorted(plan.workloads[0].flops for plan in got.all("plans")) == [2000, 3000]
