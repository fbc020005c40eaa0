"""Packs a stage's buffers into one block, reusing the memory of those that are dead."""

import bisect
import heapq
from collections.abc import Iterable
from functools import reduce
from typing import Protocol, TypeVar

from ..graph.sizes import example, is_symbolic, larger
from .interface import ALIGNMENT


class Lifetime(Protocol):
    """A hashable buffer of `size` bytes, live from `first_step` to `last_step` inclusive."""

    size: int
    first_step: int
    last_step: int


B = TypeVar("B", bound=Lifetime)


def rounded_up(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def plan_arena(buffers: Iterable[B], alignment: int = ALIGNMENT) -> tuple[dict[B, int], int]:
    """Lay out buffers by best fit. Return each one's offset, and the arena's size.

    Symbolic sizes are laid out as their examples are, and the offsets are then expressions.
    """
    by_start = sorted(buffers, key=lambda buffer: buffer.first_step)
    offsets, total = _best_fit(by_start, alignment)
    if is_symbolic(buffer.size for buffer in by_start):
        return _stacked(offsets, alignment)
    return offsets, total


def _stacked(examples: dict[B, int], alignment: int) -> tuple[dict[B, int], int]:
    """Put each buffer just above those that lie below it in `examples` while it is live."""
    below: dict[B, list[B]] = {}
    live: list[B] = []
    for buffer, offset in examples.items():
        live = [other for other in live if other.last_step >= buffer.first_step]
        at = bisect.bisect(live, offset, key=examples.__getitem__)
        below[buffer] = live[at - 1 : at]
        if at < len(live):
            below[live[at]].append(buffer)
        live.insert(at, buffer)
    offsets: dict[B, int] = {}
    ends: dict[B, int] = {}
    for buffer in sorted(examples, key=examples.__getitem__):
        offsets[buffer] = _highest(ends[other] for other in below[buffer])
        ends[buffer] = offsets[buffer] + rounded_up(buffer.size, alignment)
    covered = {other for others in below.values() for other in others}
    return offsets, _highest(end for buffer, end in ends.items() if buffer not in covered)


def _highest(ends: Iterable[int]) -> int:
    return reduce(larger, sorted(dict.fromkeys(ends), key=example, reverse=True) or [0])


def _best_fit(buffers: list[B], alignment: int) -> tuple[dict[B, int], int]:
    offsets: dict[B, int] = {}
    gaps: list[tuple[int, int]] = []
    live: list[tuple[int, int, int]] = []
    total = 0
    for buffer in buffers:
        while live and live[0][0] < buffer.first_step:
            _release(gaps, *heapq.heappop(live)[1:])
        size = rounded_up(max(1, example(buffer.size)), alignment)
        fitting = [(end - start, start, end) for start, end in gaps if end - start >= size]
        if fitting:
            _, start, end = min(fitting)
            gaps.remove((start, end))
            if start + size < end:
                bisect.insort(gaps, (start + size, end))
        else:
            start = gaps.pop()[0] if gaps and gaps[-1][1] == total else total
            total = start + size
        offsets[buffer] = start
        heapq.heappush(live, (buffer.last_step, start, start + size))
    return offsets, total


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    """Add a range to the sorted free list, merging it with its neighbours."""
    at = bisect.bisect(gaps, (start, end))
    if at < len(gaps) and gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, end))
