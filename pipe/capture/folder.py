"""The sink that records batches in a folder of files, under a size cap."""

import re
from contextlib import suppress
from pathlib import Path

from ...errors import CaptureError, ConfigurationError
from ..model import Batch
from ..sink import CountedLossError
from ..wire.compact import split
from .format import SUFFIX
from .writer import CaptureFile

MIN_FOLDER_BYTES = 64 << 10
MAX_FILE_BYTES = 64 << 20
FILES_PER_FOLDER = 8
_NUMBERED = re.compile(rf"capture-\d+{re.escape(SUFFIX)}")


class CaptureFolder:
    """A sink that writes numbered capture files, and deletes the oldest to stay under a cap.

    Each file can be read by itself.
    """

    symbolic_plans = True

    def __init__(self, folder: Path, cap_bytes: int) -> None:
        if cap_bytes < MIN_FOLDER_BYTES:
            raise ConfigurationError(
                f"the cap on recordings must be {MIN_FOLDER_BYTES} bytes or more"
            )
        self._folder, self._cap_bytes = folder, cap_bytes
        self._file_bytes = min(cap_bytes // FILES_PER_FOLDER, MAX_FILE_BYTES)
        self._older: dict[Path, int] = {}
        self._current = self._next_file()
        self._first_write_bytes = 0

    def write(self, batch: Batch) -> None:
        failures: list[CountedLossError] = []
        for part in split(batch, most=self._file_bytes // 16):
            # The first write holds the structure. Were it counted, a large network would leave
            # no room for its inferences.
            grown = self._current.size - min(self._first_write_bytes, 2 * self._file_bytes)
            if grown >= self._file_bytes:
                self._rotate()
            try:
                self._current.write(part)
            except CountedLossError as error:
                failures.append(error)  # the other parts must be counted too
            else:
                self._first_write_bytes = self._first_write_bytes or self._current.size
        if failures:
            raise CountedLossError(str(failures[0]), sum(each.inferences for each in failures))

    def close(self) -> None:
        self._current.close()
        if not self._first_write_bytes and self._older and not self._current.unwritten:
            self._current.path.unlink(missing_ok=True)

    def _rotate(self) -> None:
        """Go on in a new file, unless the disk is too full to start one."""
        try:
            following = self._next_file()
        except CaptureError:
            self._older.pop(self._current.path, None)
            return
        self._older.pop(self._current.path, None)
        if following.size:
            self._current.close()
            self._older[self._current.path] = self._current.size
            self._current, self._first_write_bytes = following, 0
        else:
            following.close()
            following.path.unlink(missing_ok=True)

    def _next_file(self) -> CaptureFile:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._older = recorded_files(self._folder)
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise CaptureError(f"cannot record in {self._folder}: {cause}") from error
        number = max(map(_number, self._older), default=0) + 1
        return CaptureFile(self._folder / f"capture-{number:08}{SUFFIX}", "xb", self._make_room)

    def _make_room(self, size: int) -> None:
        while (
            self._older and sum(self._older.values()) + self._current.size + size > self._cap_bytes
        ):
            oldest = next(iter(self._older))
            del self._older[oldest]
            with suppress(OSError):
                oldest.unlink()


def recorded_files(folder: Path) -> dict[Path, int]:
    """Return the size of each file that a `CaptureFolder` wrote there, the oldest first."""
    files = (path for path in folder.iterdir() if _NUMBERED.fullmatch(path.name))
    return {path: path.stat().st_size for path in sorted(files, key=_number)}


def _number(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])
