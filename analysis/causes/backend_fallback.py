"""Findings for layers that changed their backend."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ...text import counted, duration, listed
from ..findings import Cause, Finding
from ..row_matching import Side
from ..statistics.intervals import beyond_noise

Move = tuple[Side, Side]


def fallbacks(moves: Sequence[Move], growth: float) -> Iterator[Finding]:
    """One for each layer that was declined, and one for all that left a backend unasked.

    Those share a cause, such as another list of backends, so their gains offset their losses.
    `growth` is what a new input shape did to the layers that stayed.
    """
    groups: dict[tuple[str, str, int | None], list[Move]] = defaultdict(list)
    for index, (old, new) in enumerate(moves):
        apart = index if _reason(old, new) else None
        groups[old.main.backend, new.main.backend, apart].append((old, new))
    for group in groups.values():
        before_ns, after_ns = (
            np.sum([side.times_ns for side in sides], axis=0) for sides in zip(*group, strict=True)
        )
        if beyond_noise(before_ns * growth, after_ns):
            yield _finding(group, float(np.median(before_ns)), float(np.median(after_ns)), growth)


def _reason(old: Side, new: Side) -> str | None:
    return next((f.reason for f in new.main.fallbacks if f.backend == old.main.backend), None)


def _layer_count(move: Move) -> int:
    """A row that a backend compiled whole stands for all the rows of the other side."""
    whole = any(side.main.op == "PreCompiled" for side in move)
    return max(len(side.rows) for side in move) if whole else 1


def _finding(group: list[Move], before_ns: float, after_ns: float, growth: float) -> Finding:
    def loss_ns(move: Move) -> float:
        return move[1].median_ns - growth * move[0].median_ns

    group = sorted(group, key=loss_ns, reverse=True)
    old, new = (side.main for side in group[0])
    reason, others = _reason(*group[0]), sum(map(_layer_count, group)) - 1
    who = f"{new.name} and {counted(others, 'other layer')}" if others else new.name
    why = f"because {old.backend} declined it: {reason}" if reason else "with no reason on record"
    evidence = []
    worst = [f"{move[1].main.name} ({duration(ns)})" for move in group if (ns := loss_ns(move)) > 0]
    if len(group) > 1 and worst:
        evidence.append(f"Most is lost in {listed(worst)}.")
    if growth != 1:
        expected = duration(before_ns * growth)
        evidence.append(f"The new input shape would have made it {expected} in any case.")
    if not reason:
        evidence.append(f"{old.backend} may be unavailable, or missing from the list of backends.")
    return Finding(
        Cause.BACKEND_FALLBACK,
        round(after_ns - before_ns * growth),
        f"{who} moved from {old.backend} to {new.backend} and went from "
        f"{duration(before_ns)} to {duration(after_ns)}, {why.rstrip('.')}.",
        tuple(evidence),
        new.name,
        new.backend,
        previous_backend=old.backend,
        reason=reason,
    )
