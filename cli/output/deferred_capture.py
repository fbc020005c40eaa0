"""Opens a capture file only after the first successful inference, sparing an earlier one."""

from pathlib import Path

from ...pipe import Batch
from ...pipe.capture import CaptureFile


class DeferredCaptureFile:
    """A sink that writes a capture, but opens the file only at the first successful inference.

    A run that fails or is killed before then leaves the earlier file intact.
    """

    symbolic_plans = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: CaptureFile | None = None
        self._held: list[Batch] = []

    def write(self, batch: Batch) -> None:
        if self._file is None:
            if all(len(runs.errors) == len(runs) for runs in batch.inferences):
                self._held.append(batch)
                return
            self._file = CaptureFile(self._path)
        while self._held:
            self._file.write(self._held[0])
            del self._held[0]
        self._file.write(batch)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
