"""Decides when an Arm NN program's timeline may be on.

Arm NN has 15 packet buffers. With the timeline on, a load or an inference that finds none free
throws. A burst can use them up in 0.2 ms, long before a command could stop it. So the timeline
starts only once the counters have shown a pace that is safe, and never starts twice.
"""

import logging
from enum import StrEnum

import numpy as np

from ..model import Batch, Inferences
from ..wire.armnn.timeline.inference_writer import EXECUTION_BYTES
from ..wire.packets import MAX_BODY

log = logging.getLogger(__name__)

WINDOW_NS = 10_000_000
"""Arm NN's shortest counter period, and about the longest that its sender waits for a core."""
MAX_PACKETS = 12
"""What a program may write in one window."""
BOUNDARY_PACKETS = 2
"""An inference's input and output each take a packet of their own."""
CALM_READINGS = 2
"""So many readings of the counters must show inferences, at a safe pace, before the start."""
MAX_UNLOADS = 3
"""Each unload with the timeline on loses a buffer for good."""


class ArmNNMode(StrEnum):
    """What a collector asks of programs on Arm NN."""

    AUTO = "auto"
    TIMELINE = "timeline"
    COUNTERS = "counters"


RISKS = {
    ArmNNMode.AUTO: (
        "Arm NN programs are counted, and their layers are timed only once their pace looks safe. "
        "A sudden burst, or a later load of over 100 layers, can still throw in the program"
    ),
    ArmNNMode.TIMELINE: (
        "Arm NN programs are timed from their start. A burst of fast inferences, or a load of "
        "over 100 layers, can throw in the program"
    ),
    ArmNNMode.COUNTERS: "Arm NN programs are only counted",
}


class Governor:
    """Watches one program's batches, and says in `timeline_on` what should be asked of it."""

    def __init__(self, mode: ArmNNMode, program: str) -> None:
        self.timeline_on = mode == ArmNNMode.TIMELINE
        self.watching = mode == ArmNNMode.AUTO
        """Its pace is being watched, and may yet turn the timeline on or off."""
        self._program = program
        self._calm_readings = self._unloads = 0
        self._read_at_ns: int | None = None
        self._recent = np.zeros((2, 0))
        """The start and the packets of each inference of the latest window."""

    def leave_on(self) -> None:
        """Stop governing a program that turned its timeline on by itself."""
        self.timeline_on, self.watching = True, False

    def observe(self, batch: Batch) -> None:
        if self.watching and batch.inferences and self._peak(batch.inferences) > MAX_PACKETS:
            self._stop("runs too fast")
        for sample in batch.counters:
            if self.watching and sample.counter.name == "Inferences run":
                self._observe_count(sample.value, sample.time_ns)
            elif self.watching and self.timeline_on and sample.counter.name == "Network unloads":
                self._unloads += sample.value
                if self._unloads >= MAX_UNLOADS:
                    self._stop("unloads too many networks")

    def observe_size(self, workloads: int) -> None:
        """Stop before the first timed inference, if that alone could use up the buffers."""
        if BOUNDARY_PACKETS + workloads * EXECUTION_BYTES / MAX_BODY > MAX_PACKETS:
            self._stop("has too many layers")

    def _observe_count(self, count: int, time_ns: int) -> None:
        earlier_ns, self._read_at_ns = self._read_at_ns, time_ns
        if earlier_ns is None:  # the first reading holds all that went before
            return
        windows = max((time_ns - earlier_ns) / WINDOW_NS, 1)
        if count * (BOUNDARY_PACKETS + 1) > MAX_PACKETS * windows:
            self._stop("runs too fast")
        elif count:
            # An inference has just begun, so the next is as far off as it will be. That matters,
            # since starting makes Arm NN describe its networks in a burst of its own.
            self._calm_readings += 1
            self.timeline_on = self._calm_readings >= CALM_READINGS

    def _peak(self, blocks: tuple[Inferences, ...]) -> float:
        """The most packets that were written in any one window, up to these inferences."""
        new = (np.stack([runs.start_ns, _packets_in_a_window(runs)]) for runs in blocks)
        known = np.hstack([self._recent, *new])
        starts, packets = known = known[:, known[0].argsort()]
        firsts = starts.searchsorted(starts - WINDOW_NS, "right").clip(max=len(starts) - 1)
        self._recent = known[:, firsts[-1] :]
        totals = packets.cumsum()
        return float((totals - (totals - packets)[firsts]).max())

    def _stop(self, reason: str) -> None:
        self.timeline_on = self.watching = False
        log.warning(
            "%s %s for Arm NN's timeline, so from now on its inferences are only counted; "
            "--armnn timeline takes the risk",
            *(self._program, reason),
        )


def _packets_in_a_window(runs: Inferences) -> np.ndarray:
    """The packets that each inference writes within one window. A long one spreads them out."""
    layers = np.ceil(len(runs.plan.workloads) * EXECUTION_BYTES / MAX_BODY)
    share = WINDOW_NS / np.maximum(runs.duration_ns, WINDOW_NS)
    return np.asarray(BOUNDARY_PACKETS + layers * share)
