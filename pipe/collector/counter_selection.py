"""Keeps a runtime's counters selected, at the period that is wanted."""

import time

from ..wire.armnn.commands import Command
from ..wire.packets import Kind

PAUSE_S = 0.05
SILENCE_S = 0.5
MAX_REPEATS = 3
"""A program that is suspended reads no commands, so they must not pile up."""


class CounterSelection:
    """Says when a selection must be sent: when it changes, and when no capture follows it.

    Arm NN drops a selection if it has no buffer for the echo.
    """

    def __init__(self) -> None:
        self._sent = Command(Kind.PERIODIC_SELECTION)
        self._paused_until = self._heard_at = 0.0
        self._repeats = 0

    def pause(self) -> None:
        """Select nothing for a moment. Arm NN aborts if a capture finds no buffer free."""
        self._paused_until = time.monotonic() + PAUSE_S

    def note_capture(self) -> None:
        self._heard_at, self._repeats = time.monotonic(), 0

    def due(self, period_us: int, uids: tuple[int, ...]) -> list[Command]:
        """The command that is to be sent now, if any."""
        now, wanted = time.monotonic(), Command(Kind.PERIODIC_SELECTION)
        if uids and now >= self._paused_until:
            wanted = Command(Kind.PERIODIC_SELECTION, period_us, uids)
        silent = wanted.uids and now > self._heard_at + SILENCE_S and self._repeats < MAX_REPEATS
        if wanted == self._sent and not silent:
            return []
        self._repeats = self._repeats + 1 if wanted == self._sent else 0
        self._sent, self._heard_at = wanted, now
        return [wanted]
