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
from .packets import Kind, Piece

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
        self._compact: compact.CompactWriter | None = None

    def metadata(self) -> bytes:
        return encode_metadata(self._process)

    def use_compact(self) -> bytes:
        """Switch encodings for good. Returns the packet that says so."""
        self._compact = compact.CompactWriter()
        return Command(Kind.COMPACT_VERSION, compact.VERSION).encode()

    def start_timeline(self) -> bytes:
        """The packets that open a timeline: its directory and the well-known labels.

        Networks and plans are declared afresh after this.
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
        structure = self._structure
        now_ns = batch.anchor.stamp_ns if batch.anchor else 0
        for network in (*batch.networks, *batch.unloaded):
            structure.network(network, now_ns)
        for plan in (*batch.plans, *(block.plan for block in batch.inferences), *batch.retired):
            structure.plan(plan, now_ns)
        if declarations := structure.messages.take():
            yield Piece(declarations)
        if self._compact is not None:
            for part in compact.split(batch):
                yield Piece(self._compact.encode(part), part.inference_count)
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
