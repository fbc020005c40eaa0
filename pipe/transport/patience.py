"""Bounds how long a whole process waits for a receiver that does not answer.

Each session closes its own connection. Fifty of them must not each wait for the same silence.
"""

import functools
import time

SILENCE_S = 30.0
"""How long a receiver that let one wait run out is not waited for, unless it answers."""


class Patience:
    """What this process has learnt of the receiver at one address."""

    def __init__(self) -> None:
        self.has_answered = False
        self.has_warned = False
        """The user has been told of a problem with it."""
        self._silent_until = 0.0

    @property
    def is_spent(self) -> bool:
        return time.monotonic() < self._silent_until

    def limit(self, timeout_s: float) -> float:
        """How long to wait for the receiver: `timeout_s`, or not at all."""
        return 0.0 if self.is_spent else timeout_s

    def note_timeout(self) -> None:
        if not self.is_spent:
            self._silent_until = time.monotonic() + SILENCE_S

    def note_answer(self) -> None:
        self.has_answered, self._silent_until = True, 0.0


@functools.lru_cache(maxsize=1024)
def patience_with(address: str) -> Patience:
    """The one `Patience` that every connection to this address shares."""
    return Patience()
