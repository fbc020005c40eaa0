"""The sink that records batches in one file."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...errors import CaptureError
from ..model import Batch
from ..model.batch import accounted_for, with_earlier_loss
from ..sink import CountedLossError
from .format import OPENING, SIGNATURE, SUFFIX, UNWRITTEN, VERSION, pack_frame
from .stream_writer import StreamWriter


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

    def overwrite(self, offset: int, data: bytes) -> None:
        """Replace bytes in place, which takes no more room. A pipe is left as it is."""
        with suppress(OSError):
            os.pwrite(self._file.fileno(), data, offset)

    def truncate(self, size: int) -> None:
        self.size = size
        with suppress(OSError):
            self._file.seek(size)
            self._file.truncate()

    def close(self) -> None:
        self._file.close()


class CaptureFile:
    """A sink that writes the batches of any number of processes to one capture file.

    What a full disk refuses is counted in the file's first frame, which is rewritten in place, and
    from there moves to the process's next batch that fits. A forked child writes a sibling file,
    named with its pid. `make_room` is told the size of each write before it is made.
    """

    symbolic_plans = True

    def __init__(
        self, path: Path, mode: str = "wb", make_room: Callable[[int], object] = lambda size: None
    ) -> None:
        self.path, self._pid, self._make_room = path, os.getpid(), make_room
        self._file: AppendOnlyFile | None = AppendOnlyFile(path, mode)
        self._start()

    def write(self, batch: Batch) -> None:
        if self._pid != os.getpid():
            self.close()
            self._pid = os.getpid()
        if self._file is None:
            if not batch.inferences:  # a child that runs nothing leaves no file
                return
            self._file = AppendOnlyFile(sibling(self.path, self._pid))
            self._start()
        key = batch.process.runtime_id
        owed = self._unwritten_by_process.pop(key, 0)
        batch = with_earlier_loss(batch, "write", owed)
        # A failed write may have held declarations, so the stream is kept only after a good one.
        stream = self._streams.pop(key, None) or self._new_stream(batch)
        try:
            self._append(stream.encode(batch) + (stream.end() if batch.last else b""))
        except CaptureError as error:
            lost = accounted_for(batch)
            if not batch.last:
                self._unwritten_by_process[key] = lost
            self._count_unwritten(lost - owed)
            raise CountedLossError(str(error), batch.inference_count) from error
        self._count_unwritten(-owed)
        if not batch.last:
            self._streams[key] = stream

    def close(self) -> None:
        if self._file is not None:
            if self._pid == os.getpid():
                with suppress(CaptureError):
                    self._append(b"".join(stream.end() for stream in self._streams.values()))
            self._file.close()
            self._file = None

    def _start(self) -> None:
        self._streams: dict[str, StreamWriter] = {}
        self._unwritten_by_process: dict[str, int] = {}
        self.size = self.unwritten = 0
        # Random, so that the streams of files that were joined stay apart.
        self._last_number = int.from_bytes(os.urandom(4))
        with suppress(CaptureError):
            self._append(b"")

    def _new_stream(self, batch: Batch) -> StreamWriter:
        self._last_number = (self._last_number + 1) % 2**32
        return StreamWriter(self._last_number, batch.process)

    def _append(self, frames: bytes) -> None:
        assert self._file is not None
        if not self._file.size:
            opening = OPENING.pack(SIGNATURE, VERSION)
            self._file.append(opening + pack_frame(0, UNWRITTEN, self.unwritten))
        if frames:
            self._make_room(len(frames))
            self._file.append(frames)
        self.size = self._file.size

    def _count_unwritten(self, change: int) -> None:
        self.unwritten += change
        if change and self._file is not None and self._file.size:
            self._file.overwrite(OPENING.size, pack_frame(0, UNWRITTEN, self.unwritten))


def new_capture_in(folder: Path) -> CaptureFile:
    """A capture in a folder that many processes share, named so that it sorts by its start."""
    started = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
    return CaptureFile(folder / f"{started}-{os.getpid()}-{os.urandom(3).hex()}{SUFFIX}", "xb")
