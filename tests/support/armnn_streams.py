"""Streams as Arm NN would write them on other hosts, and on its worse days."""

import itertools
import struct

from layertap.pipe.wire.armnn.timeline.messages import END, START, MessageWriter
from layertap.pipe.wire.packets import Kind
from tests.support.pipe import RECORDINGS, joined, packets


def recording(name):
    return (RECORDINGS / f"armnn/{name}.runtime.bin").read_bytes()


class Timeline:
    """Arm NN's patterns for chains of layers. Each method returns its packets."""

    def __init__(self):
        self.guids, self.clock = itertools.count(), itertools.count(1000, 10)
        self.out = MessageWriter(self.guids)
        self.out.well_known()
        opening = dict(packets(recording("simple")))
        wanted = Kind.METADATA, Kind.COUNTER_DIRECTORY, Kind.TIMELINE_DIRECTORY
        self.opening = joined((word, opening[word]) for word in wanted) + self.out.take()
        self.layers, self.workloads, self.backend = {}, {}, "CpuRef"

    def define(self, *names):
        """The first and last are the input and the output."""
        return {next(self.guids): name for name in names}

    def load(self, layers):
        network = next(self.guids)
        self.layers[network] = layers
        self.workloads[network] = {guid: next(self.guids) for guid in list(layers)[1:-1]}
        return network

    def report(self, network, again=False, links=None):
        """`links` are the pairs of layers that are connected, if they are no chain."""
        out, own = self.out, self.workloads[network]
        out.entity(network, "network")
        links = links or list(itertools.pairwise(self.layers[network]))
        for guid in self.layers[network]:
            out.entity(guid)
            out.tag(guid, "name", self.layers[network][guid])
            out.tag(guid, "type", "layer")
            out.link(network, "child", guid)
            for before in (source for source, target in links if target == guid):
                out.link(before, "connection", guid)
            for workload in (own.values() if again else [own[guid]]) if guid in own else ():
                self._workload(guid, workload)
        return out.take()

    def infer(self, network, thread=1, asynchronous=False, declare_output=True):
        """Returns a packet for each step. Layer `i` takes 10 * (i + 1) ns."""
        out, (first, *_, last) = self.out, self.layers[network]
        workloads = [next(self.guids), *self.workloads[network].values(), next(self.guids)]
        self._workload(first, workloads[0])
        if declare_output:
            self._workload(last, workloads[-1])
        steps, inference = [out.take()], next(self.guids)
        out.entity(inference, "inference")
        out.link(network, "execution_of", inference)
        out.event(inference, START, next(self.clock), thread)
        if asynchronous:
            out.event(inference, END, next(self.clock), thread)
        for index, workload in enumerate(workloads):
            steps.append(out.take())
            out.entity(execution := next(self.guids), "workload_execution")
            out.link(inference, "child", execution)
            out.link(workload, "execution_of", execution)
            out.event(execution, START, next(self.clock), thread)
            out.event(execution, END, max(next(self.clock) for _ in range(index + 1)), thread)
        steps.append(out.take())
        if not asynchronous:
            out.event(inference, END, next(self.clock), thread)
        return [*steps, out.take()]

    def _workload(self, layer, workload):
        self.out.entity(workload, "workload")
        self.out.tag(workload, "backendId", self.backend)
        self.out.link(layer, "child", workload)


def transcribe(stream, order, thread_bytes):
    """A little-endian stream from another kind of host: its hash differs too. No counters."""
    thread = {4: "I", 8: "Q"}[thread_bytes]

    def convert(body, at, layout):
        old = "<" + layout.replace("t", "I")
        values = [v ^ 0x5A5A if v >> 63 else v for v in struct.unpack_from(old, body, at)]
        return struct.pack(order + layout.replace("t", thread), *values), at + struct.calcsize(old)

    def string(body, at):
        end = at + 4 + (struct.unpack_from("<I", body, at)[0] + 3 & ~3)
        return convert(body, at, "I")[0] + body[at + 4 : end], end

    def metadata(body):
        (table,) = struct.unpack_from("<I", body, 32)
        words = f"{(len(body) - table) // 4}I"
        return convert(body, 0, "10I")[0] + body[40:table] + convert(body, table, words)[0]

    def directory(body):
        out, at = bytes([4, 8, thread_bytes]) + convert(body, 3, "I")[0], 7
        for step in [lambda b, a: convert(b, a, "I"), *[string] * 4] * 5:
            piece, at = step(body, at)
            out += piece
        return out

    def timeline(body):
        out, at = b"", 0
        while at < len(body):
            message = body[at]
            piece, at = convert(body, at, ("IQ", "IQ", "IQQ", "IIQQQQ", "IQtQ")[message])
            text, at = string(body, at) if message == 0 else (b"", at)
            out += piece + text
        return out

    rules = {Kind.METADATA: metadata, Kind.TIMELINE_DIRECTORY: directory, Kind.TIMELINE: timeline}
    return joined(((w, rules[w](body)) for w, body in packets(stream) if w in rules), order)
