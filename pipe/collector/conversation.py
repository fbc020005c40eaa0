"""The collector's half of one connection: packets in, batches and commands out. It does no I/O."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace

from ..model import Batch, ClockAnchor, Process
from ..wire import compact
from ..wire.armnn.commands import Command
from ..wire.armnn.counters import MAX_CAPTURED
from ..wire.armnn.metadata import Metadata
from ..wire.decoder import Decoder
from ..wire.packets import Kind

COUNTER_PERIOD_US = 100_000
LAST_ARMNN_ON_RAW_CLOCK = 26


class Conversation:
    """Decodes one runtime's stream, and queues the commands that answer it in `replies`.

    Send `replies` in one write: a split command aborts Arm NN.
    """

    def __init__(self, local: bool) -> None:
        self.decoder = Decoder(stream_id=os.urandom(8).hex())
        self.replies = b""
        self._local = local
        self._acknowledged = self._structure_requested = False
        self._selected: tuple[int, ...] = ()
        self._clock: int | None = None
        self._reported_inferences = self._received_inferences = 0

    @property
    def process(self) -> Process | None:
        return self.decoder.metadata.process if self.decoder.metadata else None

    @property
    def is_armnn(self) -> bool:
        return self.decoder.metadata is not None and not self.decoder.metadata.ours

    def feed(self, data: bytes) -> Iterator[Batch]:
        yield from map(self._count_and_anchor, self.decoder.feed(data))
        if self.decoder.metadata is not None:
            self._reply(self.decoder.metadata)

    def finish(self, hung_up: bool) -> Iterator[Batch]:
        """Yield the final batches, with inferences that never arrived counted as dropped.

        Arm NN loses whole inferences silently; only its "Inferences run" counter shows them.
        """
        for batch in map(self._count_and_anchor, self.decoder.finish()):
            missing = (
                self._reported_inferences - self._received_inferences
                if hung_up and batch.last
                else 0
            )
            lost = {**batch.dropped, "connection": missing} if missing > 0 else batch.dropped
            yield replace(batch, dropped=lost)

    def stop_streaming(self) -> None:
        """Ask the runtime to stop sending its timeline and counters."""
        self._queue_commands(Command(Kind.DEACTIVATE), Command(Kind.PERIODIC_SELECTION))

    def _queue_commands(self, *commands: Command) -> None:
        if (metadata := self.decoder.metadata) is not None:
            self.replies += b"".join(command.encode(metadata.order) for command in commands)

    def _reply(self, metadata: Metadata) -> None:
        """Queue what is due: the acknowledgement, a counter selection, a request for structure."""
        if not self._acknowledged:
            self._acknowledged = True
            if metadata.ours:  # before the acknowledgement, which may start the timeline
                self._queue_commands(Command(Kind.COMPACT_VERSION, compact.VERSION))
            self._queue_commands(Command(Kind.ACKNOWLEDGE), Command(Kind.ACTIVATE))
        uids = tuple(sorted(self.decoder.counters))[:MAX_CAPTURED]
        if uids != self._selected and not self.decoder.is_compact:
            self._selected = uids
            self._queue_commands(Command(Kind.PERIODIC_SELECTION, COUNTER_PERIOD_US, uids))
        if self.decoder.lacks_structure and not self._structure_requested:
            self._structure_requested = True
            self._queue_commands(Command(Kind.DEACTIVATE), Command(Kind.ACTIVATE))

    def _count_and_anchor(self, batch: Batch) -> Batch:
        """Count the inferences of a batch of standard packets, and give it a clock anchor.

        Those packets carry no wall time, but a peer on this machine shares our clocks.
        """
        if self.decoder.is_compact:
            return batch
        self._received_inferences += batch.inference_count + sum(batch.dropped.values())
        self._reported_inferences += sum(
            s.value for s in batch.counters if s.counter.name == "Inferences run"
        )
        if self._clock is None and self._local and (batch.inferences or batch.counters):
            self._clock = _clock_of(batch)
        return batch if self._clock is None else replace(batch, anchor=ClockAnchor.now(self._clock))


def _clock_of(batch: Batch) -> int:
    """The id of the clock that a batch's stamps were taken on.

    Arm NN left the raw clock in an unknown release after 21.08, so for later ones the stamps are
    compared with both clocks.
    """
    version = re.fullmatch(r"Armnn (\d{1,4})\.\d+", batch.process.software)
    if version is None or int(version[1]) <= LAST_ARMNN_ON_RAW_CLOCK:
        return time.CLOCK_MONOTONIC_RAW
    ends = [int(block.end_ns.max()) for block in batch.inferences]
    newest = max(ends + [sample.time_ns for sample in batch.counters])
    ages = {
        clock: time.clock_gettime_ns(clock) - newest
        for clock in (time.CLOCK_MONOTONIC, time.CLOCK_MONOTONIC_RAW)
    }
    return min(ages, key=lambda clock: (ages[clock] < 0, abs(ages[clock])))
