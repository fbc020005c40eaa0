"""Detects `Cause.BACKEND_FALLBACK`: layers moved to another backend, and became slower there."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ...text import counted, duration, listed
from ..findings import Cause, Finding
from ..history.setups import Row
from ..row_matching import RowGroup, RowPair, is_copy, unmatched
from ..statistics.intervals import beyond_noise

Move = tuple[RowGroup, RowGroup]
"""The same nodes before and after they changed backend."""


def compare(moves: Sequence[Move], growth: float) -> Iterator[Finding]:
    """Yield a finding for each declined layer, and one for each set that moved with no reason.

    Layers that moved between the same backends with no reason on record share a cause, such as
    another list of backends, so their gains offset their losses. `growth` is the factor by which a
    new input shape slowed the layers that did not move.
    """
    groups: dict[tuple[str, str, int | None], list[Move]] = defaultdict(list)
    for index, (old, new) in enumerate(moves):
        own_group = index if _reason(old, new) else None
        groups[old.main.backend, new.main.backend, own_group].append((old, new))
    for group in groups.values():
        before_ns, after_ns = (
            np.sum([side.times_ns for side in sides], axis=0) for sides in zip(*group, strict=True)
        )
        if beyond_noise(before_ns * growth, after_ns):
            yield _finding(group, float(np.median(before_ns)), float(np.median(after_ns)), growth)


def with_boundary_costs(
    move: Finding, neighbours: list[Finding], pairs: Sequence[RowPair]
) -> Finding:
    """Return `move` with the cost of new copies between backends and of slower `neighbours`."""
    added, removed = unmatched(pairs, copies=True)
    copies_ns = round(sum(s.median_ns for s in added) - sum(s.median_ns for s in removed))
    costs = {"copies between backends": copies_ns}
    for neighbour in neighbours:
        costs[f"{neighbour.layer}, which now borders on another backend"] = neighbour.delta_ns
    costs = {where: ns for where, ns in costs.items() if ns > 0}
    facts = [f"Another {duration(ns)} goes into {where}." for where, ns in costs.items()]
    delta_ns = move.delta_ns + sum(costs.values())
    return replace(move, delta_ns=delta_ns, evidence=(*move.evidence, *facts))


def adjacent_layers(rows: Sequence[Row], names: set[str]) -> set[str]:
    """Return the named layers and those that run just before or after them."""
    order = [row.name for row in rows if not is_copy(row)]
    return {name for pair in pairwise(order) if names.intersection(pair) for name in pair}


def _reason(old: RowGroup, new: RowGroup) -> str | None:
    """Return why the old backend declined the layer, if that is on record."""
    return next((f.reason for f in new.main.fallbacks if f.backend == old.main.backend), None)


def _layer_count(move: Move) -> int:
    """Return how many layers moved. A precompiled row counts as all the rows that it replaces."""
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
