"""What a collector says of itself: its counts, and its warnings."""

import logging
import time
from dataclasses import dataclass

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Health:
    """A collector's own counts. `peers` is those connected now; the others are totals."""

    peers: int
    accepted: int
    refused: int
    cut_off: int
    bytes_received: int
    inferences: int
    replayed: int
    """Inferences that came a second time, and were left out."""
    sink_errors: int
    unfinished: int = 0
    """Processes that went without sending their end, and so perhaps their last inferences."""
    unrecorded: int = 0
    """Inferences that the recording could not take."""
    recording_error: str | None = None
    """Why the recording is failing, while it is."""


class RateLimitedWarnings:
    """Logs each distinct warning once a minute. A refused peer retries four times a second."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        self._until = {text: until for text, until in self._until.items() if until > now}
        if message not in self._until and len(self._until) < 100:
            self._until[message] = now + 60
            log.warning("%s", message)
