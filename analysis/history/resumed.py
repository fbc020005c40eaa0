"""A history that begins with what an earlier collector recorded."""

import logging
import threading
from collections import deque
from itertools import accumulate
from pathlib import Path

from ...errors import CaptureError
from ...pipe.capture.folder import recorded_files
from ...pipe.capture.reader import read_merged
from ...pipe.model import Batch
from .recent import cells
from .sink import History

MAX_REPLAYED_BYTES = 256 << 20
MAX_HELD_CELLS = 1 << 22
"""Once the live batches that wait for the replay hold so many values, the replay ends early."""
_CELLS_PER_BATCH = 256

_log = logging.getLogger(__name__)


class ResumedHistory(History):
    """Replays a folder's newest captures on a thread, so that collecting can start at once.

    Live batches wait for the replay, as a process that outlived the restart must stay in order.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._held: deque[Batch] = deque()
        self._held_cells, self._holding = 0, threading.Lock()
        self.is_replaying = True
        files = _newest(folder)  # now, before this collector adds its own
        threading.Thread(target=self._replay, args=(files,), name="replay", daemon=True).start()

    def write(self, batch: Batch) -> None:
        with self._holding:
            if self.is_replaying:
                self._held.append(batch)
                self._held_cells += _CELLS_PER_BATCH + sum(map(cells, batch.inferences))
                if self._held_cells > MAX_HELD_CELLS:
                    _log.warning("too much is arriving: the history has a gap before this start")
                    self._go_live()
            else:
                super().write(batch)

    def _replay(self, files: list[Path]) -> None:
        try:
            for file in files:
                try:
                    for batch in read_merged(file):
                        with self._holding:
                            if not self.is_replaying:
                                return
                            super().write(batch)
                except CaptureError as error:
                    _log.warning("%s; the history goes without the rest of that file", error)
        finally:
            with self._holding:
                self._go_live()

    def _go_live(self) -> None:
        self.is_replaying = False
        while self._held:
            super().write(self._held.popleft())


def _newest(folder: Path) -> list[Path]:
    """Return the last files that fit in `MAX_REPLAYED_BYTES`, the oldest first."""
    try:
        sizes = recorded_files(folder)
    except OSError:  # there is no folder yet, or the collector is about to say what is wrong
        return []
    totals = zip(reversed(sizes), accumulate(reversed(sizes.values())), strict=True)
    return [file for file, total in totals if total <= MAX_REPLAYED_BYTES and sizes[file]][::-1]
