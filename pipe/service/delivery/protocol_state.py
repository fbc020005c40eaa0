"""The runtime's half of one connection: commands in, packets out. It holds no socket."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from ...model import Counter, Process
from ...wire import compact
from ...wire.armnn.commands import Command, CommandReader
from ...wire.armnn.timeline.messages import timeline_directory
from ...wire.encoder import Encoder
from ...wire.packets import Kind, Piece
from ..counters import CounterReader, CounterRegistry
from ..recording.catalogue import Catalogue
from ..recording.pump import Pump
from ..recording.ring import Ring
from .counter_sampling import CounterSampler
from .destination_queue import DestinationQueue

log = logging.getLogger(__name__)

METADATA_EVERY_NS = 1_000_000_000
MAX_REPLIES = 256
"""With so many packets unsent, no more commands are read and no more counters captured."""
PUMP_TIMEOUT_S = 30.0


@dataclass(frozen=True, slots=True)
class ServiceParts:
    """The parts of one service that its destinations share."""

    process: Process
    ring: Ring
    catalogue: Catalogue
    pump: Pump
    counters: CounterRegistry
    inherited_totals: Mapping[Counter, int]
    """The counters' totals at the fork that made this process. The parent reports those."""
    timeline: bool
    request_structure: Callable[[], None]


class ProtocolState:
    """The protocol's state machine for one connection to a profiler.

    Pass received bytes to `receive`. Take bytes to send from `next_piece`, and report with `sent`
    how many went.
    """

    def __init__(self, parts: ServiceParts, queue: DestinationQueue, reader: CounterReader) -> None:
        self.acknowledged = self.timeline_on = False
        self._parts, self._queue = parts, queue
        self._commands, self._encoder = CommandReader(), Encoder(parts.process)
        self._replies: deque[bytes] = deque()
        self._sampler = CounterSampler(parts.counters, parts.ring, parts.catalogue, reader)
        self._compact_version = 0
        self._restart_timeline = False
        self._metadata_due_ns = 0
        self._pieces: Iterator[Piece] | None = None
        self._written = 0

    @property
    def wants_commands(self) -> bool:
        return len(self._replies) < MAX_REPLIES

    def receive(self, data: bytes) -> None:
        for command in self._commands.feed(data):
            if self.acknowledged:
                self._handle_command(command)
            elif command.kind == Kind.COMPACT_VERSION:
                self._compact_version = min(command.argument, compact.VERSION)
            elif command.kind == Kind.ACKNOWLEDGE:
                self._acknowledge()
            else:
                log.debug("%s came before the acknowledgement", command.kind.name)

    def tick(self, now_ns: int) -> int | None:
        """Queue the metadata or counter packets that are due.

        Returns when to call again, if ever.
        """
        if not self.acknowledged:
            if now_ns >= self._metadata_due_ns:
                self._metadata_due_ns = now_ns + METADATA_EVERY_NS
                if not self._replies:
                    self._replies.append(self._encoder.metadata())
            return self._metadata_due_ns
        if self.wants_commands:
            self._replies += self._sampler.packets(now_ns)
        return self._sampler.due_ns(now_ns) if self.wants_commands else None

    def queue_final_counters(self, now_ns: int) -> None:
        """Queue one last counter capture, so that the profiler's totals are complete."""
        if self.acknowledged:
            self._replies += self._sampler.packets(now_ns, final=True)

    def next_piece(self) -> Piece | None:
        """The next bytes to send, replies before batches; None if there are none."""
        if self._replies:
            replies = b"".join(self._replies)
            self._replies.clear()
            return Piece(replies)
        while True:
            if self._pieces is None:
                if self._restart_timeline:  # between batches, as the encoder forgets all
                    self._restart_timeline = False
                    return Piece(self._encoder.start_timeline())
                if (batch := self._queue.peek()) is None:
                    return None
                self._pieces, self._written = self._encoder.encode(batch), 0
            if (piece := next(self._pieces, None)) is not None:
                return piece
            self._pieces = None
            self._queue.complete(self._written)

    def sent(self, piece: Piece, size: int) -> None:
        """Count the inferences within the first `size` bytes of a piece as written."""
        self._written += piece.inferences_within(size)

    def end(self) -> None:
        """Clean up after the connection has closed. All that was not sent is counted as dropped."""
        self.timeline_on = False
        self._sampler.stop()
        if self._pieces is not None:
            self._queue.complete(self._written)
        self._queue.drop_all()

    def _acknowledge(self) -> None:
        self.acknowledged = True
        self._replies.append(self._sampler.directory())
        if self._compact_version:
            self._replies.append(self._encoder.use_compact(self._compact_version))
        if self._parts.timeline:
            self._activate()

    def _handle_command(self, command: Command) -> None:
        if command.kind == Kind.ACTIVATE and not self.timeline_on:
            self._activate()
        elif command.kind == Kind.DEACTIVATE and self.timeline_on:
            self._parts.pump.call(self._queue.unsubscribe, PUMP_TIMEOUT_S)
            self.timeline_on = False
        elif command.kind == Kind.REQUEST_DIRECTORY:
            self._replies += self._sampler.directory(), timeline_directory()
        elif command.kind in (Kind.PERIODIC_SELECTION, Kind.JOB_SELECTION):
            self._replies += self._sampler.select(command)

    def _activate(self) -> None:
        """Start the timeline: all structure is sent again, and then inferences."""
        self._parts.request_structure()
        self._restart_timeline = self.timeline_on = True
        ours = bool(self._compact_version)
        self._parts.pump.call(
            lambda: self._queue.subscribe(replay_backlog=ours, with_counters=ours),
            PUMP_TIMEOUT_S,
        )
