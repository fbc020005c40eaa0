"""Lays out inferences in time, for spans and for Perfetto: their rows, and the parts outside them.

A source measures when a row's first call began, its own time over all calls, and the total of each
part. The rest is placed:

- A row lasts its own time plus that of the rows inside it, and all its calls are one interval.
- Rows inside another, and rows beside a repeated one, are moved as little as is needed for them
  to follow each other and to stay within their parent.
- `inputs` and then `planning` open the call. `resume` is shared among the gaps after the host's
  outermost rows, in proportion to their lengths.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..pipe.model import NOT_MEASURED, Column, Inferences, Plan, facts

Mask = NDArray[np.bool_]

INFERENCE = -1
"""The parent of a slot that is inside no other."""
_NEVER = np.iinfo(np.int64).max // 2


class RowTree:
    """How a plan's rows nest, by their indices."""

    def __init__(self, plan: Plan) -> None:
        self.devices = [row.device for row in plan.workloads]
        self.parents: list[int] = []
        indices: dict[int | None, int] = {}
        siblings: dict[tuple[int, str | None], list[int]] = {}
        children: dict[int, list[int]] = {}
        for index, row in enumerate(plan.workloads):
            self.parents.append(parent := indices.get(row.parent, INFERENCE))
            siblings.setdefault((parent, row.device), []).append(index)
            children.setdefault(parent, []).append(index)
            indices[row.guid] = index
        self.siblings = {key: np.array(rows) for key, rows in siblings.items()}
        """The rows of each parent and device. A parent's group comes before its children's."""
        self.depth_first: list[int] = []
        pending = children.get(INFERENCE, [])[::-1]
        while pending:
            self.depth_first.append(index := pending.pop())
            pending += children.get(index, [])[::-1]


@dataclass(frozen=True, slots=True)
class Part:
    """One interval of `inputs`, `planning` or `resume`."""

    name: str
    after: int
    """The outermost row that it follows; INFERENCE if it comes before them all."""
    number: int
    """Tells it from a plan's rows and other parts, whichever inferences are laid out with it."""


@dataclass(frozen=True, slots=True)
class Timeline:
    """Matrices of [inferences, slots]. The slots are the plan's rows, and then `parts`."""

    start_ns: Column
    end_ns: Column
    shown: Mask
    """False for a row that did not run or was not timed, and for a part that took no time."""
    parents: Column
    """The nearest slot that is shown around each one, or INFERENCE."""
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, tree: RowTree, runs: Inferences) -> "Timeline":
        shown = runs.layer_ns >= 0
        if runs.layer_calls is not None:
            shown &= runs.layer_calls > 0
        start_ns = np.where(shown, runs.layer_start_ns, _NEVER)
        length_ns = np.where(shown, runs.layer_ns, 0)
        parents = _nest(tree, runs, shown, start_ns, length_ns)
        end_ns = start_ns + length_ns
        outermost = tree.siblings.get((INFERENCE, None), np.zeros(0, np.int64))
        placed = _place_parts(runs, outermost, start_ns, end_ns)
        if not placed:
            return cls(start_ns, end_ns, shown, parents, ())
        starts, lengths = np.array(list(placed.values())).transpose(1, 2, 0)
        return cls(
            np.hstack([start_ns, starts]),
            np.hstack([end_ns, starts + lengths]),
            np.hstack([shown, lengths > 0]),
            np.hstack([parents, np.full_like(starts, INFERENCE)]),
            tuple(placed),
        )


def other_ns(runs: Inferences) -> Column:
    """Each call's time in no row and no named part. It is known of timed, successful calls."""
    left_ns = runs.duration_ns - np.maximum(runs.layer_ns, 0).sum(axis=1)
    for fact in facts.OVERHEAD.values():
        left_ns -= np.maximum(runs.fact(fact), 0)
    known = np.asarray(runs.layer_ns.max(axis=1, initial=NOT_MEASURED) >= 0)
    known[list(runs.errors)] = False
    return np.where(known, np.maximum(left_ns, 0), NOT_MEASURED)


def _nest(
    tree: RowTree, runs: Inferences, shown: Mask, start_ns: Column, length_ns: Column
) -> Column:
    """Lengthen parents and move their children, in place. Returns each row's shown parent."""
    for (parent, _), rows in reversed(tree.siblings.items()):
        if parent != INFERENCE:
            length_ns[:, parent] += length_ns[:, rows].sum(axis=1)
            # A container that is never called itself begins with the first row inside it.
            first_ns = np.minimum(start_ns[:, parent], start_ns[:, rows].min(axis=1))
            start_ns[:, parent] = np.where(shown[:, parent], start_ns[:, parent], first_ns)

    parents = np.full(shown.shape, INFERENCE)
    for (parent, device), rows in tree.siblings.items():
        if parent != INFERENCE:
            parents[:, rows] = np.where(shown[:, parent], parent, parents[:, parent])[:, None]
        within = parent != INFERENCE and device == tree.devices[parent]
        if within:
            from_ns = start_ns[:, parent, None]
            until_ns = from_ns + length_ns[:, parent, None]
            start_ns[:, rows] = _in_turn(start_ns[:, rows], length_ns[:, rows], from_ns, until_ns)
        elif runs.layer_calls is not None:
            moved_ns = _in_turn(start_ns[:, rows], length_ns[:, rows], -_NEVER, _NEVER)
            repeats = (runs.layer_calls[:, rows] > 1).any(axis=1, keepdims=True)
            start_ns[:, rows] = np.where(repeats, moved_ns, start_ns[:, rows])
    return parents


def _in_turn(
    start_ns: Column, length_ns: Column, from_ns: Column | int, until_ns: Column | int
) -> Column:
    """The starts nearest to these at which the intervals follow each other within the bounds."""
    absent = start_ns == _NEVER
    before_ns = length_ns.cumsum(axis=1) - length_ns
    # Where the first would begin if all ran back to back up to this one.
    origin_ns = np.maximum(np.where(absent, -_NEVER, start_ns - before_ns), from_ns)
    origin_ns = np.maximum.accumulate(origin_ns, axis=1)
    origin_ns = np.minimum(origin_ns, until_ns - length_ns.sum(axis=1, keepdims=True))
    return np.where(absent, _NEVER, origin_ns + before_ns)


def _place_parts(
    runs: Inferences, outermost: Column, start_ns: Column, end_ns: Column
) -> dict[Part, tuple[Column, Column]]:
    """The start and length of each part that takes time in any of the inferences."""
    times_ns = {name: np.maximum(runs.fact(fact), 0) for name, fact in facts.OVERHEAD.items()}
    if not any(time_ns.any() for time_ns in times_ns.values()):
        return {}
    rows, placed = start_ns.shape[1], {}
    start_ns, end_ns = start_ns[:, outermost], end_ns[:, outermost]
    ran = start_ns != _NEVER
    # Gap 0 lies before the first row, and gap i after row i - 1.
    gap_ends_ns = np.column_stack([start_ns, runs.end_ns])
    gap_ends_ns = np.minimum.accumulate(gap_ends_ns[:, ::-1], axis=1)[:, ::-1]
    free_ns = runs.start_ns
    for number, name in enumerate(("inputs", "planning"), rows):
        length_ns = np.maximum(np.minimum(times_ns[name], gap_ends_ns[:, 0] - free_ns), 0)
        placed[Part(name, INFERENCE, number)] = free_ns, length_ns
        free_ns = free_ns + length_ns

    # With no row on the host, all that is known is that it came after the work.
    last_ns = np.maximum(free_ns, runs.end_ns - times_ns["resume"])
    ended_ns = np.maximum.accumulate(np.where(ran, end_ns, free_ns[:, None]), axis=1)
    gap_starts_ns = np.column_stack([last_ns, ended_ns])
    usable = np.column_stack([~ran.any(axis=1), ran])
    gaps_ns = np.where(usable, np.maximum(gap_ends_ns - gap_starts_ns, 0), 0)
    gaps = np.flatnonzero(gaps_ns.any(axis=0))
    reached_ns = gaps_ns[:, gaps].cumsum(axis=1)
    share = np.minimum(times_ns["resume"][:, None] / np.maximum(reached_ns[:, -1:], 1), 1)
    lengths_ns = np.diff(np.rint(reached_ns * share).astype(np.int64), prepend=0)
    for gap, length_ns in zip(gaps.tolist(), lengths_ns.T, strict=True):
        after = int(outermost[gap - 1]) if gap else INFERENCE
        placed[Part("resume", after, rows + 2 + gap)] = gap_starts_ns[:, gap], length_ns
    return {part: interval for part, interval in placed.items() if interval[1].any()}
