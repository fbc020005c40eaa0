"""Decodes one runtime's stream into batches, in either encoding, from layertap or Arm NN."""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from ...errors import ProtocolError
from ..model import Batch, Column, Counter, CounterSample
from . import compact
from .armnn.commands import decode_command
from .armnn.counters import decode_capture, decode_directory
from .armnn.metadata import Metadata, decode_metadata
from .armnn.timeline.armnn_structure_reader import ArmNNStructureReader
from .armnn.timeline.assembler import Assembler
from .armnn.timeline.layertap_structure_reader import LayertapStructureReader
from .armnn.timeline.reader import TimelineReader
from .compact import version_1
from .packets import (
    HEADER_BYTES,
    MAX_COMPACT_BODY,
    MAX_STANDARD_BODY,
    Kind,
    ParseGuard,
    byte_order,
    checked_content,
)

Scanner = Callable[[bytes, int, tuple[int, ...]], tuple[int, Column, Column, Column]]

SCANNER_THRESHOLD_BYTES = 8 << 20

_CAPTURES = (Kind.PERIODIC_CAPTURE, Kind.BEFORE_JOB, Kind.AFTER_JOB)
_SELECTIONS = (Kind.PERIODIC_SELECTION, Kind.JOB_SELECTION)
_COMPACT = (Kind.COMPACT_BATCH, Kind.COMPACT_DECLARATION)
_FROM_A_RUNTIME = {
    *_CAPTURES, *_SELECTIONS, Kind.METADATA, Kind.COUNTER_DIRECTORY, Kind.TIMELINE_DIRECTORY,
    Kind.TIMELINE, Kind.COMPACT_VERSION, *_COMPACT,
}  # fmt: skip


class Decoder:
    """An incremental parser: `feed` it bytes, split anywhere, and call `finish` at the end.

    After a ProtocolError only `finish` may be called. It gives what was whole until then.
    """

    def __init__(self, stream_id: str = "stream") -> None:
        self.scanner: Scanner | None = None
        """`scanner.scan`, for a stream that is busy enough to repay loading numba."""
        self.offset = 0
        """Bytes read as whole packets."""
        self._stream_id = stream_id
        self._unread: list[bytes] = []
        self._unread_bytes, self._needed = 0, 12
        self._stream: _Stream | None = None

    @property
    def metadata(self) -> Metadata | None:
        return self._stream.metadata if self._stream else None

    @property
    def counters(self) -> dict[int, Counter]:
        return self._stream.counters if self._stream else {}

    @property
    def is_compact(self) -> bool:
        return bool(self._stream and self._stream.compact)

    @property
    def lacks_structure(self) -> bool:
        structure = self._stream and self._stream.structure
        return isinstance(structure, ArmNNStructureReader) and structure.lacks_structure

    @property
    def armnn_workloads(self) -> int:
        """How many workloads real Arm NN has declared."""
        structure = self._stream and self._stream.structure
        return structure.workload_count if isinstance(structure, ArmNNStructureReader) else 0

    @property
    def has_timeline(self) -> bool:
        """Whether a timeline directory has come, as it does whenever the timeline starts."""
        return bool(self._stream and self._stream.has_timeline)

    @property
    def has_ended(self) -> bool:
        """Whether the runtime sent its last batch, which only the compact encoding marks."""
        return bool(self._stream and self._stream.ended)

    @property
    def inside_packet(self) -> bool:
        return self._unread_bytes > 0

    def feed(self, data: bytes) -> Iterator[Batch]:
        """Yield the batches that `data` completes. It is lazy: iterate the result to its end."""
        self._unread.append(data)
        self._unread_bytes += len(data)
        if self._unread_bytes < self._needed:
            return
        data, at = b"".join(self._unread), 0
        self._unread, self._unread_bytes = [], 0
        while len(data) - at >= self._needed:
            after, batch = self._step(data, at)
            self.offset, at = self.offset + after - at, after
            if batch is not None:
                yield batch
        self._unread, self._unread_bytes = [data[at:]], len(data) - at
        with ParseGuard("packet", self.offset):
            batch = self._stream.take_batch(last=False) if self._stream else None
        if batch is not None:
            yield batch

    def finish(self, salvage: bool = False) -> Iterator[Batch]:
        """Yield the final batches. With `salvage`, keep what is whole of a packet cut short."""
        if (stream := self._stream) is None:
            return
        rest = b"".join(self._unread)
        with suppress(ProtocolError):
            if salvage and (batch := stream.salvage(rest)) is not None:
                yield batch
        if not stream.ended:
            final = Batch(stream.metadata.process, last=True)
            with suppress(ProtocolError):
                final = stream.take_batch(last=True) or final
            yield final

    def _step(self, data: bytes, at: int) -> tuple[int, Batch | None]:
        """Read one packet or more, or learn how many bytes the next one needs."""
        stream = self._stream
        if self.scanner and stream and (after := self._scan(self.scanner, stream, data, at)) > at:
            self._needed = HEADER_BYTES
            return after, None
        with ParseGuard("packet", self.offset):
            order = stream.metadata.order if stream else byte_order(data[at : at + 12])
            word, size = struct.unpack_from(order + "II", data, at)
            if word not in _FROM_A_RUNTIME:
                raise ProtocolError(f"{word:#010x} is not a packet that a runtime sends")
            is_compact = word in _COMPACT and self.is_compact
            if size > (limit := MAX_COMPACT_BODY if is_compact else MAX_STANDARD_BODY):
                raise ProtocolError(f"a packet of {size} bytes is past the limit of {limit}")
            if at + HEADER_BYTES + size > len(data):
                self._needed = HEADER_BYTES + size
                return at, None
            self._needed, end = HEADER_BYTES, at + HEADER_BYTES + size
            body = data[at + HEADER_BYTES : end]
            if stream is None:
                self._stream = _Stream(decode_metadata(body, order, self._stream_id))
                return end, None
            return end, stream.read(Kind(word), body)

    def _scan(self, scanner: Scanner, stream: "_Stream", data: bytes, at: int) -> int:
        """Read timeline packets with the compiled scanner. Returns the offset that it reached."""
        if stream.compact or (guids := stream.timeline.pattern_guids()) is None:
            return at
        after, runs, rows, spans = scanner(data, at, guids)
        if after > at:
            stream.assembler.add_scanned(runs, rows)
        for packet, start, end in spans.tolist():
            with ParseGuard("packet", self.offset + packet - at):
                stream.timeline.read(data, start, end)
        return after


class _Stream:
    """The decoding state of a stream whose metadata has been read."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.structure = (
            LayertapStructureReader()
            if metadata.ours
            else ArmNNStructureReader(metadata.process.name)
        )
        self.assembler = Assembler(self.structure)
        self.timeline = TimelineReader(metadata.order, self.structure, self.assembler)
        self.counters: dict[int, Counter] = {}
        self.compact: compact.Reader | version_1.Reader | None = None
        self.ended = self.has_timeline = self._has_standard_packets = False
        self._samples: list[CounterSample] = []

    def read(self, kind: Kind, body: bytes) -> Batch | None:
        """Handle one packet. Only a compact one gives a batch; the rest await `take_batch`."""
        order = self.metadata.order
        self._has_standard_packets |= kind != Kind.COMPACT_BATCH
        if kind == Kind.TIMELINE:
            self.timeline.read(body, 0, len(body))
        elif kind == Kind.TIMELINE_DIRECTORY:
            self.timeline.directory(body)
            self.has_timeline = True
        elif kind == Kind.COUNTER_DIRECTORY:
            self.counters = decode_directory(body, order, self.metadata.ours)
        elif kind in _CAPTURES:
            samples = decode_capture(kind, body, order, self.counters)
            if kind == Kind.PERIODIC_CAPTURE:  # those of jobs would count the same events again
                self._samples += samples
        elif kind in _SELECTIONS:
            decode_command(kind, body, order)
        elif kind == Kind.COMPACT_VERSION:
            self._switch_to_compact(decode_command(kind, body, order).argument)
        elif kind == Kind.COMPACT_DECLARATION:
            self._declare(body)
        elif kind == Kind.COMPACT_BATCH:
            return self._compact_batch(body, cut_short=False)
        return None

    def salvage(self, rest: bytes) -> Batch | None:
        """Read what is whole of a packet that was cut short."""
        (word,) = struct.unpack_from(self.metadata.order + "I", rest.ljust(4, b"\xff"))
        if word == Kind.COMPACT_BATCH:
            return self._compact_batch(rest[HEADER_BYTES:], cut_short=True)
        if word == Kind.TIMELINE:
            with ParseGuard("packet"):
                self.timeline.read(rest, HEADER_BYTES, len(rest))
        return None

    def take_batch(self, last: bool) -> Batch | None:
        """A batch of what standard packets have carried since the last call; None if nothing."""
        if self.compact and not self._has_standard_packets:
            return None
        self._has_standard_packets = False
        blocks, lost = self.assembler.take(last)
        changes, samples, self._samples = self.structure.take_changes(last), self._samples, []
        lists = changes.networks, changes.plans, changes.retired, changes.unloaded
        if self.compact or not (blocks or lost or samples or last or any(lists)):
            return None
        return Batch(
            self.metadata.process,
            networks=tuple(changes.networks),
            plans=tuple(changes.plans),
            inferences=blocks,
            counters=tuple(samples),
            dropped={"incomplete": lost} if lost else {},
            retired=tuple(changes.retired),
            unloaded=tuple(changes.unloaded),
            last=last,
        )

    def _switch_to_compact(self, version: int) -> None:
        is_known = 1 <= version <= compact.VERSION
        if not is_known or not isinstance(self.structure, LayertapStructureReader):
            raise ProtocolError(f"version {version} of the compact encoding was never offered")
        if version == 1:
            self.compact = version_1.Reader(self.metadata.process, self.structure)
        else:
            self.compact = compact.Reader()

    def _declare(self, body: bytes) -> None:
        if not isinstance(self.compact, compact.Reader):
            raise ProtocolError("a declaration came unasked")
        content = checked_content(body)
        self.compact.declare(int.from_bytes(content[:4], "little"), content[4:])
        if process := self.compact.process:  # the whole of it, which the metadata may not hold
            self.metadata = replace(self.metadata, process=process)

    def _compact_batch(self, body: bytes, cut_short: bool) -> Batch:
        if self.compact is None:
            raise ProtocolError("a compact packet came unasked")
        if self.ended:
            raise ProtocolError("a batch follows the last")
        batch = self.compact.decode(checked_content(body, cut_short), cut_short)
        self.ended = batch.last
        return batch
