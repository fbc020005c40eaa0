"""What the collector says to one runtime, and what it makes of the replies. It holds no socket."""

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
    """`replies` holds whole commands. Send them in one write: a split one aborts Arm NN."""

    def __init__(self, local: bool) -> None:
        self.decoder = Decoder(origin=os.urandom(8).hex())
        self.replies = b""
        self._local = local
        self._greeted = self._asked_again = False
        self._selected: tuple[int, ...] = ()
        self._clock: int | None = None
        self._counted = self._seen = 0

    @property
    def process(self) -> Process | None:
        return self.decoder.metadata.process if self.decoder.metadata else None

    @property
    def is_armnn(self) -> bool:
        return self.decoder.metadata is not None and not self.decoder.metadata.ours

    def feed(self, data: bytes) -> Iterator[Batch]:
        yield from map(self._complete, self.decoder.feed(data))
        if self.decoder.metadata is not None:
            self._reply(self.decoder.metadata)

    def finish(self, hung_up: bool) -> Iterator[Batch]:
        """Arm NN loses whole inferences without a trace, except in its own count of them."""
        for batch in map(self._complete, self.decoder.finish()):
            vanished = self._counted - self._seen if hung_up and batch.last else 0
            lost = {**batch.dropped, "connection": vanished} if vanished > 0 else batch.dropped
            yield replace(batch, dropped=lost)

    def take_leave(self) -> None:
        self._say(Command(Kind.DEACTIVATE), Command(Kind.PERIODIC_SELECTION))

    def _say(self, *commands: Command) -> None:
        if (metadata := self.decoder.metadata) is not None:
            self.replies += b"".join(command.encode(metadata.order) for command in commands)

    def _reply(self, metadata: Metadata) -> None:
        if not self._greeted:
            self._greeted = True
            if metadata.ours:  # before the acknowledgement, which may start the timeline
                self._say(Command(Kind.COMPACT_VERSION, compact.VERSION))
            self._say(Command(Kind.ACKNOWLEDGE), Command(Kind.ACTIVATE))
        uids = tuple(sorted(self.decoder.counters))[:MAX_CAPTURED]
        if uids != self._selected and not self.decoder.is_compact:
            self._selected = uids
            self._say(Command(Kind.PERIODIC_SELECTION, COUNTER_PERIOD_US, uids))
        if self.decoder.lacks_structure and not self._asked_again:
            self._asked_again = True
            self._say(Command(Kind.DEACTIVATE), Command(Kind.ACTIVATE))

    def _complete(self, batch: Batch) -> Batch:
        """Standard packets carry no wall time, but a peer on this machine shares our clocks."""
        if self.decoder.is_compact:
            return batch
        self._seen += batch.inference_count + sum(batch.dropped.values())
        self._counted += sum(s.value for s in batch.counters if s.counter.name == "Inferences run")
        if self._clock is None and self._local and (batch.inferences or batch.counters):
            self._clock = _clock_of(batch)
        return batch if self._clock is None else replace(batch, anchor=ClockAnchor.now(self._clock))


def _clock_of(batch: Batch) -> int:
    """Arm NN left the raw clock after 21.08, in an unknown release: so go by the stamps."""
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
