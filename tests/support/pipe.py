"""The far ends of pipe: a sink that keeps all, a profiler on a real socket, and a strict judge."""

import json
import select
import socket
import struct
import subprocess
import sys
from collections import Counter
from dataclasses import astuple, fields

import numpy as np

from layertap.pipe.capture.format import OPENING
from layertap.pipe.capture.version_1 import FRAME
from layertap.pipe.model import Inferences
from layertap.pipe.model.inferences import calls_of
from layertap.pipe.wire.decoder import Decoder
from layertap.pipe.wire.encoder import Encoder
from layertap.pipe.wire.packets import Kind
from tests.support.outside import ROOT, beside_checkout, eventually

RECORDINGS = ROOT / "tests/pipe/recordings"
SHORT_DIRECTORY = {"timeline directory is four bytes short"}
NO_COLUMNS = "plan", "errors"


class Kept:
    """A sink, or a view of batches from elsewhere."""

    def __init__(self, batches=()):
        self.batches, self.closed = list(batches), 0

    def write(self, batch):
        self.batches.append(batch)

    def close(self):
        self.closed += 1

    def all(self, field):
        return [item for batch in self.batches for item in getattr(batch, field)]

    def column(self, name):
        return [
            value for block in self.all("inferences") for value in getattr(block, name).tolist()
        ]

    @property
    def count(self):
        return sum(batch.inference_count for batch in self.batches)

    @property
    def dropped(self):
        return sum((Counter(batch.dropped) for batch in self.batches), Counter())

    def total(self, counter):
        return sum(s.value for s in self.all("counters") if s.counter.name == counter)


def run(service, plan, count=1):
    recorder = service.recorder(plan)
    steps = 10 * np.arange(1, len(plan.workloads) + 1)
    for _ in range(count):
        recorder.begin()
        recorder.stamps[1:] = recorder.stamps[0] + steps
        recorder.commit()


def encode(*sent, compact):
    """A whole stream, in this version of the compact encoding or, for 0, in standard packets."""
    encoder = Encoder(sent[0].process)
    opening = encoder.metadata() + (encoder.use_compact(compact) if compact else b"")
    opening += encoder.start_timeline()
    return opening + b"".join(piece.data for batch in sent for piece in encoder.encode(batch))


def decode(*pieces, scanner=None):
    decoder = Decoder()
    decoder.scanner = scanner
    return Kept([*(batch for piece in pieces for batch in decoder.feed(piece)), *decoder.finish()])


def rows(blocks, names=None):
    """Each inference as plain values, whichever way they were grouped into blocks."""
    names = names or [field.name for field in fields(Inferences) if field.name not in NO_COLUMNS]

    def value(block, name, index):
        if name == "facts":
            measured = {astuple(fact): int(column[index]) for fact, column in block.facts.items()}
            return {fact: number for fact, number in measured.items() if number >= 0}
        return (calls_of(block) if name == "layer_calls" else getattr(block, name))[index].tolist()

    return [
        (block.plan, block.errors.get(i), *(value(block, name, i) for name in names))
        for block in blocks
        for i in range(len(block))
    ]


def packets(data, order="<"):
    """The whole packets of a stream, as (first word, body)."""
    at, found = 0, []
    while at + 8 <= len(data):
        word, size = struct.unpack_from(order + "II", data, at)
        if (at := at + 8 + size) <= len(data):
            found.append((word, bytes(data[at - size : at])))
    return found


def joined(found, order="<"):
    return b"".join(struct.pack(order + "II", word, len(body)) + body for word, body in found)


class Profiler:
    """Listens like Arm's daemon, and reads only when it is told to."""

    def __init__(self, path):
        self.path, self.received, self.sent = path, bytearray(), bytearray()
        self.listener = socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)
        self.listener.bind(str(path))
        self.listener.listen()
        self.listener.settimeout(60)
        self.connection, self.ended = None, False

    def accept(self):
        self.connection, _ = self.listener.accept()
        self.until(Kind.METADATA)
        return self

    def send(self, *commands):
        data = b"".join(c if isinstance(c, bytes) else c.encode() for c in commands)
        self.connection.sendall(data)
        self.sent += data

    def obey(self, *commands):
        """Send, and wait until they have been acted on: a selection is always echoed."""
        self.read()
        echoes = len(self.bodies(Kind.JOB_SELECTION))
        self.send(*commands, struct.pack("<II", Kind.JOB_SELECTION, 0))
        self.until(Kind.JOB_SELECTION, echoes + 1)

    def read(self):
        while not self.ended and select.select([self.connection], [], [], 0)[0]:
            self.received += (data := self.connection.recv(1 << 20))
            self.ended = not data
        return self.ended

    def bodies(self, kind):
        return [body for word, body in packets(self.received) if word == kind]

    def until(self, kind, count=1):
        eventually(lambda: self.read() or len(self.bodies(kind)) >= count)
        assert len(self.bodies(kind)) >= count
        return self.bodies(kind)

    def read_to_end(self):
        eventually(self.read)
        self.close()

    def close(self):
        self.listener.close()
        if self.connection:
            self.connection.close()


def version_1_stream():
    """What the first release sent to its collector: the stored capture, without its frames."""
    recorded, at, stream = (RECORDINGS / "version-1.ltap").read_bytes(), OPENING.size, b""
    while at < len(recorded):
        size = FRAME.unpack_from(recorded, at)[1]
        at += FRAME.size + size
        stream += recorded[at - size : at]
    return stream


def probe_command(*arguments):
    return [sys.executable, beside_checkout("tools/probe.py"), *map(str, arguments)]


def probe(stream, commands, folder):
    """What the independent checker makes of a connection. It must find nothing wrong."""
    (folder / "out.bin").write_bytes(stream)
    (folder / "in.bin").write_bytes(commands)
    command = probe_command("--file", folder / "out.bin", "--commands", folder / "in.bin")
    verdict = json.loads(subprocess.run(command, capture_output=True, timeout=120).stdout)
    assert verdict["violations"] == {}
    assert set(verdict["quirks"]) <= SHORT_DIRECTORY
    return verdict
