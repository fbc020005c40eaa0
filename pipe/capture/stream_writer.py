"""Encodes one process's batches as frames.

Every inference depends on a few declarations, so those are written several times, ever further
apart. Damage to one copy then costs nothing.
"""

from collections.abc import Iterable

from ..model import Batch, Process
from ..model.batch import accounted_for
from ..wire import compact
from ..wire.compact.layout import PROCESS_ID
from .format import BATCH, END, pack_frame

FIRST_GAP_BYTES = 8 << 10
"""The batches between the first two copies: more than a disk block."""
GAP_GROWTH = 16
MAX_GAP_BYTES = 16 << 20
MIN_GAP_IN_COPIES = 8
"""A gap is also this many times the size of the copies, so that they add little to a file."""


class StreamWriter:
    """The frames of one process within one file."""

    def __init__(self, number: int, process: Process) -> None:
        self._number, self._writer = number, compact.Writer(process)
        self._tally = 0
        self._declarations: dict[int, bytes] = {}
        self._written_once: set[int] = set()
        self._declared_bytes = self._bytes_since_copies = 0
        self._gap_bytes = FIRST_GAP_BYTES

    def encode(self, batch: Batch) -> bytes:
        frames = []
        if not self._declarations:
            frames += self._declare({PROCESS_ID: self._writer.process_declaration})
        for part in compact.split(batch):
            encoded = self._writer.encode(part)
            frames += self._due_copies()
            frames += self._declare(encoded.declarations)
            frames += self._copies(self._written_once.intersection(encoded.forgotten))
            for number in encoded.forgotten:
                self._declared_bytes -= len(self._declarations.pop(number))
            self._tally += accounted_for(part)
            self._bytes_since_copies += len(encoded.batch)
            frames.append(pack_frame(self._number, BATCH, self._tally, encoded.batch))
        return b"".join(frames)

    def end(self) -> bytes:
        """The stream's last frames. The tally comes again, in case the last batch is damaged."""
        copies = self._copies(self._written_once.copy())
        return b"".join([*copies, pack_frame(self._number, END, self._tally)])

    def _declare(self, new: dict[int, bytes]) -> list[bytes]:
        if new:
            self._declarations |= new
            self._written_once.update(new)
            self._declared_bytes += sum(map(len, new.values()))
            self._gap_bytes = FIRST_GAP_BYTES
        return [pack_frame(self._number, number, self._tally, new[number]) for number in new]

    def _due_copies(self) -> list[bytes]:
        gap_bytes = max(self._gap_bytes, MIN_GAP_IN_COPIES * self._declared_bytes)
        if self._bytes_since_copies < gap_bytes:
            return []
        self._gap_bytes, self._bytes_since_copies = min(gap_bytes * GAP_GROWTH, MAX_GAP_BYTES), 0
        return self._copies(self._declarations)

    def _copies(self, numbers: Iterable[int]) -> list[bytes]:
        """These declarations again, in their first order: a network goes before its plans."""
        ordered = sorted(numbers)
        self._written_once.difference_update(ordered)
        return [pack_frame(self._number, n, self._tally, self._declarations[n]) for n in ordered]
