"""Places blocks of working memory in as few buffers as the device allows."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...graph.sizes import is_symbolic
from ..arena import plan_arena
from .memory import ALIGNMENT
from .views import Block


@dataclass(eq=False)
class _Lifetime:
    size: int
    first_step: int
    last_step: int


def place_blocks(
    uses: Iterable[tuple[Block, int]], most_bytes: int
) -> tuple[dict[Block, tuple[int, int]], list[int]]:
    """Return each block's arena and offset, and the arenas' sizes.

    `uses` pairs blocks with the commands that use them. Blocks whose lifetimes do not overlap share
    memory. Lasting ones of a fixed size have an arena apart, in which new sizes move nothing.
    """
    lives: dict[Block, _Lifetime] = {}
    for block, step in uses:
        if block.allocation is None:
            first, last = (-1, sys.maxsize) if block.lasting else (step, step)
            life = lives.setdefault(block, _Lifetime(block.nbytes, first, last))
            life.first_step, life.last_step = min(life.first_step, first), max(life.last_step, last)
    settled = {x: lives.pop(x) for x in list(lives) if x.lasting and not is_symbolic([x.nbytes])}
    arenas = [*_arenas(settled, most_bytes), *_arenas(lives, most_bytes)]
    places = {x: (i, at) for i, (offsets, _) in enumerate(arenas) for x, at in offsets.items()}
    return places, [size for _, size in arenas]


def _arenas(
    lives: dict[Block, _Lifetime], most_bytes: int
) -> Iterator[tuple[dict[Block, int], int]]:
    """Yield the offsets and size of each arena. What would end beyond one goes into the next."""
    while lives:
        offsets, total = plan_arena(lives.values(), ALIGNMENT)
        inside = lives
        if total > most_bytes:
            ends = {block: offsets[life] + life.size for block, life in lives.items()}
            inside = {x: lives[x] for x in lives if ends[x] <= most_bytes or not offsets[lives[x]]}
            total = max(ends[block] for block in inside)
        yield {block: offsets[life] for block, life in inside.items()}, total
        lives = {block: life for block, life in lives.items() if block not in inside}
