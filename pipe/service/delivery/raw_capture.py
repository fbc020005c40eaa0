"""Copies a connection's traffic to files, as Arm NN does, and provides its file-only mode."""

import itertools
import logging
from pathlib import Path

from ....errors import CaptureError
from ...capture.writer import AppendOnlyFile, sibling
from ...model import Batch
from ...wire.armnn.commands import Command
from ...wire.armnn.counters import encode_directory, fit_directory
from ...wire.encoder import Encoder
from ...wire.packets import Kind
from ..counters import CounterRegistry

log = logging.getLogger(__name__)


class RawCapture:
    """Writes Arm NN's capture files: the bare bytes of each direction of a connection."""

    def __init__(self, outgoing: Path | None = None, incoming: Path | None = None) -> None:
        self._paths = outgoing, incoming
        self._files = [AppendOnlyFile(path) if path else None for path in self._paths]
        self._connections = itertools.count()

    @property
    def outgoing_size(self) -> int:
        return self._files[0].size if self._files[0] else 0

    def start_connection(self) -> None:
        """Switch to new, numbered files, for every connection after the first."""
        if number := next(self._connections):
            self.close()
            try:
                self._files = [
                    AppendOnlyFile(sibling(path, number)) if path else None for path in self._paths
                ]
            except CaptureError as error:
                log.warning("%s", error)

    def add(
        self, data: bytes | memoryview, incoming: bool = False, keep: int | None = None
    ) -> bool:
        """Append bytes to one direction's file, and return whether that worked.

        A file ends at its first failure: with a piece missing, the rest would mislead. It is then
        truncated to `keep` bytes, if that is given.
        """
        if (file := self._files[incoming]) is None:
            return False
        try:
            file.append(data)
        except CaptureError as error:
            log.warning("%s", error)
            file.truncate(file.size if keep is None else keep)
            file.close()
            self._files[incoming] = None
        return self._files[incoming] is not None

    def close(self) -> None:
        files, self._files = self._files, [None, None]
        for file in filter(None, files):
            file.close()


class FileOnlySink:
    """Writes to the raw capture the standard packets that a profiler would have been sent."""

    symbolic_plans = True

    def __init__(self, raw_capture: RawCapture, counters: CounterRegistry) -> None:
        self._raw_capture, self._counters = raw_capture, counters
        self._encoder: Encoder | None = None

    def write(self, batch: Batch) -> None:
        if self._encoder is None:
            self._encoder = encoder = Encoder(batch.process)
            groups = fit_directory(handle.counters for handle in self._counters.handles())
            self._raw_capture.add(Command(Kind.ACKNOWLEDGE).encode(), incoming=True)
            self._raw_capture.add(
                encoder.metadata() + encode_directory(groups) + encoder.start_timeline()
            )
        start = self._raw_capture.outgoing_size
        for piece in self._encoder.encode(batch):
            if not self._raw_capture.add(piece.data, keep=start):
                raise CaptureError("the outgoing capture has ended")

    def close(self) -> None:
        self._raw_capture.close()
