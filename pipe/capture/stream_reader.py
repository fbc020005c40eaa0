"""Turns a capture's frames into batches, and counts the inferences that damage took.

A frame that needs a lost declaration waits for the next copy of it, as do those after it.
"""

from collections import deque
from collections.abc import Iterator

from ...errors import ProtocolError
from ..model import Batch, Process
from ..model.batch import accounted_for, with_earlier_loss
from ..wire import compact
from ..wire.compact.merging import Merger
from ..wire.packets import ParseGuard
from .format import BATCH, END, UNWRITTEN
from .frames import Damage, Frame, FrameFinder
from .source import Source

MAX_STREAMS = 4096
"""Processes that one file may have running at once."""
MAX_WAITING_BYTES = 64 << 20
"""The frames that wait for a declaration, together. Past this, they count as damaged."""

_FRAME_COST = 256
_MAX_HELD = 1 << 19
_NOBODY = Process("unknown", 0, "unknown")


def read_streams(source: Source, damage: Damage, merged: bool = False) -> Iterator[Batch]:
    """The batches of a file in version 2, with its losses as `dropped`.

    If `merged`, small batches that follow one another come as one: see `compact.merging`.
    """
    source.end_at_damage = True
    reader = _FileReader(damage, merged)
    for frame in FrameFinder(source, damage):
        if not reader.hold(frame):
            yield from reader.release()
            yield from reader.read(frame)
    yield from reader.release()
    yield from reader.finish()


class _FileReader:
    """Gives each frame to its stream, within the bounds for the whole file."""

    def __init__(self, damage: Damage, merged: bool) -> None:
        self._damage, self._merged = damage, merged
        self._holding: dict[int, _Stream] = {}
        self._held_figures = 0
        self._streams: dict[int, _Stream] = {}
        self._waiting_bytes = self._unwritten = self._ownerless = 0
        self._latest = _NOBODY

    def hold(self, frame: Frame) -> bool:
        """Hold a frame back for `release`, if it can be merged and there is room."""
        stream = self._streams.get(frame.stream)
        if stream is None or (merger := stream.merger) is None or self._held_figures > _MAX_HELD:
            return False
        before = merger.figures
        if held := stream.hold(frame, merger):
            self._holding[frame.stream] = stream
            self._held_figures += merger.figures - before
        return held

    def release(self) -> Iterator[Batch]:
        holding, self._holding, self._held_figures = self._holding, {}, 0
        for stream in holding.values():
            assert stream.merger and stream.process
            yield from stream.merger.release(stream.process)

    def read(self, frame: Frame) -> Iterator[Batch]:
        if frame.content == UNWRITTEN:
            self._unwritten += frame.tally
            return
        stream = self._streams.pop(frame.stream, None) or _Stream(self._merged)
        before = stream.waiting_bytes
        yield from stream.read(frame, MAX_WAITING_BYTES - self._waiting_bytes + before)
        self._waiting_bytes += stream.waiting_bytes - before
        if frame.content == END:
            yield from self._end(stream)
            return
        self._streams[frame.stream] = stream  # now the most recent
        if len(self._streams) > MAX_STREAMS:
            yield from self._end(self._streams.pop(next(iter(self._streams))))

    def finish(self) -> Iterator[Batch]:
        """Yield what still waits, then the losses that the file does not tie to a process."""
        for stream in self._streams.values():
            yield from self._end(stream)
        lost = {"write": self._unwritten, "damaged": self._ownerless}
        if dropped := {point: count for point, count in lost.items() if count}:
            yield Batch(self._latest, dropped=dropped)

    def _end(self, stream: "_Stream") -> Iterator[Batch]:
        self._waiting_bytes -= stream.waiting_bytes
        yield from stream.decode_waiting(room=0)
        missing = max(stream.tally - stream.counted, 0)
        self._damage.inferences += stream.damaged + missing
        if stream.process is None:
            self._ownerless += missing
            return
        self._latest = stream.process
        if missing:
            yield Batch(stream.process, dropped={"damaged": missing})


class _Stream:
    """One process within a file."""

    def __init__(self, merged: bool) -> None:
        self.merger = Merger() if merged else None
        self.tally = self.counted = self.damaged = self.waiting_bytes = 0
        self._reader = compact.Reader()
        self._waiting: deque[Frame] = deque()
        self._awaited: int | None = None

    @property
    def process(self) -> Process | None:
        return self._reader.process

    def hold(self, frame: Frame, merger: Merger) -> bool:
        """Give the merger a whole batch that follows the last one with nothing lost between."""
        if frame.content != BATCH or frame.body is None or frame.cut_short or self._waiting:
            return False
        if held := self.counted > 0 and merger.hold(frame.body, frame.tally - self.counted):
            self.counted, self.tally = frame.tally, max(self.tally, frame.tally)
        return held

    def read(self, frame: Frame, room: int) -> Iterator[Batch]:
        """Yield the batches that this frame makes readable. `room` bounds those that wait."""
        self.tally = max(self.tally, frame.tally)
        if frame.body is None or frame.content == END:
            return
        if frame.content == BATCH:
            self._waiting.append(frame)
            self.waiting_bytes += len(frame.body) + _FRAME_COST
        elif not frame.cut_short:
            self._declare(frame.content, frame.body, frame.offset)
        yield from self.decode_waiting(room)

    def decode_waiting(self, room: int) -> Iterator[Batch]:
        """Decode batches in order, up to one that lacks a declaration and has room to wait."""
        while self._waiting and (self._awaited is None or self.waiting_bytes > room):
            frame, self._awaited = self._waiting[0], None
            assert frame.body is not None
            batch = None
            try:
                batch = self._reader.decode(frame.body, frame.cut_short)
            except compact.UndeclaredError as error:
                if self.waiting_bytes <= room:
                    self._awaited = error.number
                    return
            except ProtocolError as error:
                if not frame.cut_short:
                    raise ProtocolError(f"at byte {frame.offset}: {error}") from None
            self._waiting.popleft()
            self.waiting_bytes -= len(frame.body) + _FRAME_COST
            if batch is not None:
                if self.merger and not frame.cut_short:
                    self.merger.learn(frame.body, batch)
                yield from self._count(batch, frame.tally)

    def _declare(self, number: int, body: bytes, offset: int) -> None:
        with ParseGuard("declaration", offset):
            try:
                self._reader.declare(number, body)
            except compact.UndeclaredError:
                return  # a plan whose network was lost: the two are repeated together
        if number == self._awaited:
            self._awaited = None

    def _count(self, batch: Batch, tally: int) -> Iterator[Batch]:
        """Yield the batch with any gap before it as dropped, unless it was read already."""
        gap = tally - self.counted - accounted_for(batch)
        if gap < 0:
            return
        self.counted, self.damaged = tally, self.damaged + gap
        yield with_earlier_loss(batch, "damaged", gap)
