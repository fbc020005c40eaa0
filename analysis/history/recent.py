"""The latest inferences of all networks, kept whole so that a query can still find them."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...pipe.model import Inferences, Network, Plan
from ...pipe.model.inferences import select
from .timelines import PositionedRuns

_MAX_BLOCKS = 1024
_MAX_CELLS = 1 << 20
_MAX_INFERENCES = 1 << 14
"""With `_MAX_CELLS` alone, a tiny network would replace them each second and fragment the heap."""
_BLOCK_CELLS = _MAX_CELLS // 8
"""Larger runs are cut up, since a block is evicted whole."""
_MAX_SETUP_ROWS = 1 << 16
"""The rows of the setups that they keep alive. A source may describe each shape as a new plan."""


class RecentRuns:
    """A bounded queue of runs, the oldest first."""

    def __init__(self) -> None:
        self._blocks: deque[PositionedRuns] = deque()
        self._uses: Counter[int] = Counter()
        self._cells = self._rows = 0

    def __iter__(self) -> Iterator[PositionedRuns]:
        return iter(self._blocks)

    def add(self, positioned: PositionedRuns) -> None:
        # The setup describes the rows, so a plan that has been retired need not stay alive.
        plan = positioned.runs.plan
        bare = Plan(
            plan.guid, Network(plan.network.guid, plan.network.name), (), symbols=plan.symbols
        )
        for block in _blocks_of(replace(positioned, runs=replace(positioned.runs, plan=bare))):
            self._blocks.append(block)
            self._charge(block, 1)
        while (
            self._cells > _MAX_CELLS
            or len(self._blocks) > _MAX_BLOCKS
            or (self._rows > _MAX_SETUP_ROWS and len(self._uses) > 1)
        ):
            self._charge(self._blocks.popleft(), -1)

    def _charge(self, positioned: PositionedRuns, sign: int) -> None:
        setup = positioned.setup
        self._cells += sign * _charged_cells(positioned.runs)
        if id(setup) not in self._uses:
            self._rows += len(setup.rows)
        self._uses[id(setup)] += sign
        if not self._uses[id(setup)]:
            del self._uses[id(setup)]
            self._rows -= len(setup.rows)


def _blocks_of(whole: PositionedRuns) -> Iterator[PositionedRuns]:
    """Yield the latest runs that can be kept, in blocks that share no memory."""
    count, size = len(whole.runs), _charged_cells(whole.runs)
    if size <= _BLOCK_CELLS:
        yield whole
        return
    length = max(count * _BLOCK_CELLS // size, 1)
    for start in range(max(count - count * _MAX_CELLS // size, 0), count, length):
        which = np.arange(start, min(start + length, count))
        runs = select(whole.runs, which)
        yield replace(whole, runs=runs, records=whole.records.take(which), timed=whole.timed[which])


def _charged_cells(runs: Inferences) -> int:
    return max(cells(runs), len(runs) * _MAX_CELLS // _MAX_INFERENCES)


def cells(runs: Inferences) -> int:
    """Return the size of runs, in layer times. The fixed columns count as 12 an inference."""
    return runs.layer_ns.size + (12 + len(runs.facts)) * len(runs)
