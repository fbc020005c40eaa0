"""A small buffer that native code appends records to, and from which they move to the ring.

The writer holds the GIL, and does as little as it can, because a large model leaves the caches
cold: it calls no clock, and touches few pages. The pump makes ordinary records of what it wrote.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...model import Column
from .records import END, FACTS, OUTCOME, START, TIMED, WAIT, Layout
from .ring import PlanRecords, Ring

INPUTS, PLANNING, RESUME = range(FACTS, FACTS + 3)
"""The first facts of a whole call's record."""

USED, FIRST_RECORD = 0, 1
"""The buffer's words: how many bytes of records it holds, and then those."""

_BYTES, _RECORDS = 32 << 10, 8
"""A buffer has room for at least so much, and so many, unless the ring is tiny."""


class StagingBuffer:
    """Holds records of calls that waited for nothing, and whose rows were timed back to back.

    The writer fills in SEQUENCE, THREAD, CPU, the span and the words `sizes`. In ticks of its own
    clock it gives START, END, the moment at which it had the GIL back in RESUME, the first stamp,
    and each row's duration in place of its end. It calls `spill` when there is no room for another.
    """

    def __init__(
        self,
        ring: Ring,
        records: PlanRecords,
        facts: Sequence[int],
        sizes: slice,
        ticks_to_ns: Callable[[Column], Column],
    ) -> None:
        self.ring, self.records, self.first_size = ring, records, sizes.start
        self.record_bytes = size = 8 * records.layout.words
        room = min(max(_BYTES, _RECORDS * size), int(ring.capacity) // 8)
        self.capacity = max(room // size, 1) * size
        self.memory = bytearray(8 * FIRST_RECORD + self.capacity)
        self._words = memoryview(self.memory).cast("q")
        self._decode = partial(_decode, records.layout, tuple(facts), sizes, ticks_to_ns)
        ring.stagers[self] = None

    def spill(self, force: bool = False) -> None:
        """Move the records to the ring. If it is full, and unless `force`, they are dropped."""
        ring, size = self.ring, 8 * FIRST_RECORD + self.capacity
        if not self._words[USED]:
            return
        # No call from here to the append, so that no other thread can run in between.
        copy = self.memory + b""
        used, before = self._words[USED], ring.used
        self._words[USED] = 0
        if before and before + size > ring.capacity and not force:
            ring.lost += used // self.record_bytes
            return
        ring.used += size
        ring.filled[self.records] = None
        self.records.staged.append((copy, self._decode))
        if before <= ring.wake_at < ring.used and not force:
            ring.wake()

    def discard(self) -> None:
        """Forget the records, in a forked child."""
        self._words[USED] = 0

    def close(self) -> None:
        """Spill the last records. Nothing may write after this."""
        self.spill()
        self.ring.stagers.pop(self, None)


def _decode(
    layout: Layout,
    facts: tuple[int, ...],
    sizes: slice,
    ticks_to_ns: Callable[[Column], Column],
    memory: bytearray,
) -> Column:
    """Turn a copy of a buffer into a table of ordinary records, in place."""
    words = np.frombuffer(memory, np.int64)
    table = words[FIRST_RECORD : FIRST_RECORD + words[USED] // 8].reshape(-1, layout.words)
    stamps = table[:, layout.head_words :]
    ticks = np.column_stack([table[:, [START, END, RESUME]], np.cumsum(stamps, axis=1)])
    times_ns = ticks_to_ns(ticks)
    table[:, FACTS : sizes.start] = facts[: sizes.start - FACTS]
    table[:, sizes.stop : layout.head_words] = facts[sizes.stop - FACTS :]
    table[:, START], table[:, END], stamps[:] = times_ns[:, 0], times_ns[:, 1], times_ns[:, 3:]
    table[:, OUTCOME], table[:, WAIT], table[:, PLANNING] = TIMED, 0, 0
    table[:, INPUTS] = np.maximum(stamps[:, 0] - table[:, START], 0)
    table[:, RESUME] = np.maximum(times_ns[:, 2] - stamps[:, -1], 0)
    return table
