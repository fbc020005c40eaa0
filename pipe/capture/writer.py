"""Sinks that record batches: into one file, or into a folder of files under a size cap."""

import itertools
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...errors import CaptureError, ConfigurationError
from ..model import Batch
from ..wire.compact import split
from ..wire.encoder import Encoder
from .format import FRAME, OPENING, SIGNATURE, SUFFIX, VERSION

MIN_FOLDER_BYTES = 64 << 10
MAX_FILE_BYTES = 64 << 20
FILES_PER_FOLDER = 8
_NUMBERED = re.compile(rf"capture-(\d+){re.escape(SUFFIX)}")


def sibling(path: Path, mark: object) -> Path:
    """`run.ltap` becomes `run.MARK.ltap`."""
    return path.with_name(f"{path.stem}.{mark}{path.suffix}")


class AppendOnlyFile:
    """A file that is written unbuffered, so that a kill loses no bytes and a fork repeats none."""

    def __init__(self, path: Path, mode: str = "wb") -> None:
        self.path, self.size = path, 0
        try:
            self._file = path.open(mode, buffering=0)
        except OSError as error:
            raise CaptureError(f"cannot write {path}: {error.strerror}") from error

    def append(self, data: bytes | memoryview) -> None:
        """Write all of `data` or none of it, so that a full disk leaves the file whole."""
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self.truncate(self.size)
            raise CaptureError(f"cannot write {self.path}: {error.strerror}") from error
        self.size += len(data)

    def truncate(self, size: int) -> None:
        self.size = size
        with suppress(OSError):
            self._file.seek(size)
            self._file.truncate()

    def close(self) -> None:
        self._file.close()


@dataclass(slots=True)
class _Stream:
    """One process's encoder within a file, and the networks and plans declared there so far."""

    number: int
    encoder: Encoder
    networks: set[int] = field(default_factory=set)
    plans: set[int] = field(default_factory=set)

    def with_structure(self, batch: Batch) -> Batch:
        """The batch, plus any plans and networks that it uses and this file has not declared."""
        ran = [block.plan for block in batch.inferences if block.plan.guid not in self.plans]
        plans = {plan.guid: plan for plan in (*batch.plans, *ran)}
        owners = [plan.network for plan in plans.values() if plan.network.guid not in self.networks]
        networks = {network.guid: network for network in (*batch.networks, *owners)}
        self.plans.update(plans)
        self.plans.difference_update(plan.guid for plan in batch.retired)
        self.networks.update(networks)
        self.networks.difference_update(network.guid for network in batch.unloaded)
        return replace(batch, networks=tuple(networks.values()), plans=tuple(plans.values()))


class CaptureFile:
    """A sink that writes the batches of any number of processes to one capture file.

    A forked child writes a sibling file, named with its pid.
    """

    symbolic_plans = True

    def __init__(self, path: Path, mode: str = "wb") -> None:
        self.path, self._pid = path, os.getpid()
        self._file: AppendOnlyFile | None = AppendOnlyFile(path, mode)
        self._numbers = itertools.count(1)
        self._streams: dict[str, _Stream] = {}

    @property
    def size(self) -> int:
        return self._file.size if self._file else 0

    def write(self, batch: Batch) -> None:
        if self._pid != os.getpid():
            self.close()
            self._pid, self._streams = os.getpid(), {}
        if self._file is None and batch.inferences:  # a child that runs nothing leaves no file
            self._file = AppendOnlyFile(sibling(self.path, self._pid))
        if self._file is not None:
            self.append(self.encode(batch))

    def encode(self, batch: Batch) -> bytes:
        """The batch as a frame, which must be passed to `append` before the next is encoded."""
        key, pieces = batch.process.runtime_id, []
        if (stream := self._streams.pop(key, None)) is None:
            stream = _Stream(next(self._numbers), encoder := Encoder(batch.process))
            pieces = [encoder.metadata(), encoder.use_compact(), encoder.start_timeline()]
        encoded = stream.encoder.encode(stream.with_structure(batch))
        payload = b"".join([*pieces, *(piece.data for piece in encoded)])
        if not batch.last:
            self._streams[key] = stream
        opening = b"" if self.size else OPENING.pack(SIGNATURE, VERSION)
        return opening + FRAME.pack(stream.number, len(payload)) + payload

    def append(self, frame: bytes) -> None:
        assert self._file is not None
        try:
            self._file.append(frame)
        except CaptureError:
            self._streams.clear()  # the frame may have held declarations, so each starts afresh
            raise

    def close(self) -> None:
        if (file := self._file) is not None:
            self._file = None
            with suppress(CaptureError):
                if not file.size and self._pid == os.getpid():
                    file.append(OPENING.pack(SIGNATURE, VERSION))
            file.close()


def new_capture_in(folder: Path) -> CaptureFile:
    """A capture in a folder that many processes share, named so that it sorts by its start."""
    started = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
    return CaptureFile(folder / f"{started}-{os.getpid()}-{os.urandom(3).hex()}{SUFFIX}", "xb")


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
        self._first_frame_bytes = 0
        self._current = self._next_file()

    def write(self, batch: Batch) -> None:
        for part in split(batch, most=self._file_bytes // 16):
            # The first frame holds the structure. Were it counted, a large network would leave
            # no room for its inferences.
            grown = self._current.size - min(self._first_frame_bytes, 2 * self._file_bytes)
            if grown >= self._file_bytes:
                finished, self._current = self._current, self._next_file()
                finished.close()
            frame = self._current.encode(part)
            self._make_room(len(frame))
            self._current.append(frame)
            self._first_frame_bytes = self._first_frame_bytes or len(frame)

    def close(self) -> None:
        unused = not self._current.size
        self._current.close()
        if unused and self._older:
            self._current.path.unlink(missing_ok=True)

    def _next_file(self) -> CaptureFile:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            matches = ((_NUMBERED.fullmatch(path.name), path) for path in self._folder.iterdir())
            numbered = sorted((int(match[1]), path) for match, path in matches if match)
            self._older = {path: path.stat().st_size for _, path in numbered}
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise CaptureError(f"cannot record in {self._folder}: {cause}") from error
        self._first_frame_bytes = 0
        number = numbered[-1][0] + 1 if numbered else 1
        return CaptureFile(self._folder / f"capture-{number:08}{SUFFIX}", "xb")

    def _make_room(self, size: int) -> None:
        while (
            self._older and sum(self._older.values()) + self._current.size + size > self._cap_bytes
        ):
            oldest = next(iter(self._older))
            del self._older[oldest]
            with suppress(OSError):
                oldest.unlink()
