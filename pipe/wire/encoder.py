"""Encodes one process's batches as a stream, in Arm's standard packets or the compact encoding."""

import itertools
from collections.abc import Iterator

from ..model import Batch, Process
from . import compact
from .armnn.commands import Command
from .armnn.metadata import encode_metadata
from .armnn.timeline.inference_writer import InferenceWriter
from .armnn.timeline.messages import MessageWriter, timeline_directory
from .armnn.timeline.structure_writer import StructureWriter
from .compact import version_1
from .compact.layout import PROCESS_ID
from .packets import Kind, Piece, checked_packet

FIRST_LINK_GUID = 1 << 61
"""Above all that a service or a decoder gives out, and below the inference writer's."""


class Encoder:
    """Turns batches into packets.

    Whatever a batch refers to is declared first, so a stream can begin at any batch.
    """

    def __init__(self, process: Process) -> None:
        self._process = process
        self._guids = itertools.count(FIRST_LINK_GUID)
        self._structure = StructureWriter(MessageWriter(self._guids), process.pid)
        self._inferences = InferenceWriter()
        self._compact: compact.Writer | None = None
        self._version_1: version_1.Writer | None = None

    def metadata(self) -> bytes:
        return encode_metadata(self._process)

    def use_compact(self, version: int = compact.VERSION) -> bytes:
        """Switch to a version of the compact encoding for good. Returns the packets that say so."""
        answer = Command(Kind.COMPACT_VERSION, version).encode()
        if version == 1:
            self._version_1 = version_1.Writer()
            return answer
        self._compact = compact.Writer(self._process)
        return answer + _declaration(PROCESS_ID, self._compact.process_declaration)

    def start_timeline(self) -> bytes:
        """The packets that open a timeline: its directory and the well-known labels.

        Its messages declare networks and plans afresh after this.
        """
        messages = MessageWriter(self._guids)
        self._structure.forget(messages)
        self._inferences.forget_all()
        messages.well_known()
        return timeline_directory() + messages.take()

    def encode(self, batch: Batch) -> Iterator[Piece]:
        """Yield a batch's packets, in pieces.

        They are made lazily, since standard packets are 30 times a batch's size.
        """
        if self._compact is not None:
            return _compact_pieces(self._compact, batch)
        return self._timeline_pieces(batch)

    def _timeline_pieces(self, batch: Batch) -> Iterator[Piece]:
        """Structure as timeline messages, and inferences likewise or in compact version 1."""
        if self._version_1 is not None:
            batch = self._version_1.without_symbols(batch)
        structure = self._structure
        now_ns = batch.anchor.stamp_ns if batch.anchor else 0
        for network in (*batch.networks, *batch.unloaded):
            structure.network(network, now_ns)
        for plan in (*batch.plans, *(block.plan for block in batch.inferences), *batch.retired):
            structure.plan(plan, now_ns)
        if declarations := structure.messages.take():
            yield Piece(declarations)
        if self._version_1 is not None:
            yield from self._version_1.encode(batch)
        else:
            for block in batch.inferences:
                yield from self._inferences.write(block, structure.messages)
        for plan in batch.retired:
            structure.end(plan, now_ns)
            self._inferences.forget(plan)
        for network in batch.unloaded:
            structure.end(network, now_ns)
        if endings := structure.messages.take():
            yield Piece(endings)


def _compact_pieces(writer: compact.Writer, batch: Batch) -> Iterator[Piece]:
    for part in compact.split(batch):
        encoded = writer.encode(part)
        packets = [_declaration(*each) for each in encoded.declarations.items()]
        packets.append(checked_packet(Kind.COMPACT_BATCH, encoded.batch))
        yield Piece(b"".join(packets), part.inference_count)


def _declaration(number: int, declaration: bytes) -> bytes:
    return checked_packet(Kind.COMPACT_DECLARATION, number.to_bytes(4, "little") + declaration)
