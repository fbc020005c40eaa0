"""The collector's half of one connection: packets in, batches and commands out. It does no I/O."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import replace

from ..model import Batch, ClockAnchor, Process
from ..model.batch import accounted_for
from ..wire import compact
from ..wire.armnn.commands import Command
from ..wire.armnn.counters import MAX_CAPTURED
from ..wire.armnn.metadata import Metadata
from ..wire.decoder import Decoder
from ..wire.packets import Kind
from .armnn_governor import WINDOW_NS, ArmNNMode, Governor
from .counter_selection import CounterSelection

COUNTER_PERIOD_US = 100_000
LAST_ARMNN_ON_RAW_CLOCK = 26


class Conversation:
    """Decodes one runtime's stream, and queues the commands that answer it in `replies`.

    Send `replies` in one write: a split command aborts Arm NN.
    """

    def __init__(self, local: bool, armnn: ArmNNMode = ArmNNMode.AUTO) -> None:
        self.decoder = Decoder(stream_id=os.urandom(8).hex())
        self.replies = b""
        self._local, self._armnn = local, armnn
        self._governor: Governor | None = None
        self._acknowledged = self._timeline_on = self._structure_requested = False
        self._selection = CounterSelection()
        self._clock: int | None = None
        self._reported_inferences = self._received_inferences = 0
        self._counted_untimed = False
        self._ever_on = self._just_switched = self._timed_any = self._stopped = False

    @property
    def process(self) -> Process | None:
        return self.decoder.metadata.process if self.decoder.metadata else None

    @property
    def is_armnn(self) -> bool:
        return self.decoder.metadata is not None and not self.decoder.metadata.ours

    @property
    def lacks_end(self) -> bool:
        """Whether a last batch is due and has not come. Only the compact encoding has one."""
        return self.decoder.is_compact and not self.decoder.has_ended

    def feed(self, data: bytes) -> Iterator[Batch]:
        yield from map(self._count_and_anchor, self.decoder.feed(data))
        self.queue_replies()

    def finish(self, hung_up: bool) -> Iterator[Batch]:
        """Yield the final batches, with inferences that never arrived counted as dropped.

        Arm NN loses whole inferences silently; only its "Inferences run" counter shows them.
        """
        always_on = self._governor is None or (self._timeline_on and not self._governor.watching)
        for batch in map(self._count_and_anchor, self.decoder.finish()):
            drop_point = "connection" if always_on else "timeline_off"
            yield self._with_missing(batch, drop_point) if hung_up and batch.last else batch

    def stop_streaming(self) -> None:
        """Ask the runtime to stop sending its timeline and counters."""
        self._stopped = True
        self._queue_commands(Command(Kind.DEACTIVATE), Command(Kind.PERIODIC_SELECTION))

    def _queue_commands(self, *commands: Command) -> None:
        if (metadata := self.decoder.metadata) is not None:
            self.replies += b"".join(command.encode(metadata.order) for command in commands)

    def queue_replies(self) -> None:
        """Queue what is due. For Arm NN, call it a few times a second even if nothing arrives."""
        if (metadata := self.decoder.metadata) is None or self._stopped:
            return
        if not self._acknowledged:
            self._acknowledge(metadata)
        self._notice_own_timeline()
        governor = self._governor
        if governor and governor.watching and self._timeline_on and not self._timed_any:
            governor.observe_size(self.decoder.armnn_workloads)
        wanted = governor is None or governor.timeline_on
        watching = governor is not None and governor.watching
        switch = []
        if wanted != self._timeline_on:
            self._timeline_on, self._ever_on, self._just_switched = wanted, True, True
            self._counted_untimed = False
            switch = [Command(Kind.ACTIVATE if wanted else Kind.DEACTIVATE)]
            if watching:  # Arm NN now describes its networks, which may take every buffer
                self._selection.pause()
        if not self.decoder.is_compact:
            period_us = WINDOW_NS // 1000 if watching and not wanted else COUNTER_PERIOD_US
            uids = tuple(sorted(self.decoder.counters))[:MAX_CAPTURED]
            selection = self._selection.due(period_us, uids)
            switch = [*selection, *switch] if watching else [*switch, *selection]
        self._queue_commands(*switch)
        if self.decoder.lacks_structure and wanted and not (watching or self._structure_requested):
            self._structure_requested = True
            self._queue_commands(Command(Kind.DEACTIVATE), Command(Kind.ACTIVATE))

    def _acknowledge(self, metadata: Metadata) -> None:
        self._acknowledged = True
        if metadata.ours:  # before the acknowledgement, which may start the timeline
            self._queue_commands(Command(Kind.COMPACT_VERSION, compact.VERSION))
        else:
            program = f"{metadata.process.name!r} (pid {metadata.process.pid})"
            self._governor = Governor(self._armnn, program)
        self._queue_commands(Command(Kind.ACKNOWLEDGE))

    def _notice_own_timeline(self) -> None:
        """Note a program that turned its timeline on unasked. Only counters-only overrules it."""
        if self._governor and self.decoder.has_timeline and not self._ever_on:
            self._timeline_on = True
            if self._armnn != ArmNNMode.COUNTERS:
                self._governor.leave_on()
        self._ever_on |= self._timeline_on

    def _with_missing(self, batch: Batch, drop_point: str) -> Batch:
        """The batch, with what the counters show and the timeline does not counted as dropped."""
        if (missing := self._reported_inferences - self._received_inferences) <= 0:
            return batch
        self._received_inferences += missing
        return replace(batch, dropped={**batch.dropped, drop_point: missing})

    def _count_and_anchor(self, batch: Batch) -> Batch:
        """Count the inferences of a batch of standard packets, and give it a clock anchor.

        Those packets carry no wall time, but a peer on this machine shares our clocks.
        """
        if self.decoder.is_compact:
            return batch
        if self._counted_untimed and not self._timeline_on:  # any that never completed among them
            batch = replace(batch, dropped={})
        arrived = accounted_for(batch)
        self._received_inferences += arrived
        self._reported_inferences += sum(
            s.value for s in batch.counters if s.counter.name == "Inferences run"
        )
        if batch.counters:
            self._selection.note_capture()
        if self._governor is not None:
            self._notice_own_timeline()
            self._governor.observe(batch)
            self._timed_any |= bool(arrived)
            if not self._timeline_on and batch.counters and not arrived:
                if not self._just_switched:  # or else timed inferences may still be running
                    batch = self._with_missing(batch, "timeline_off")
                self._counted_untimed, self._just_switched = not self._just_switched, False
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
