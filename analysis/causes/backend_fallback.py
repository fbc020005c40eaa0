"""Detects `Cause.BACKEND_FALLBACK`: layers moved to another backend, and became slower there."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ...pipe.model.structure import UNAVAILABLE
from ...text import counted, duration, listed
from ..change import Change
from ..findings import Cause, Finding
from ..layer_comparison import LayerComparison
from ..row_matching import RowGroup, is_copy, unmatched
from ..statistics.intervals import beyond_noise

Move = tuple[RowGroup, RowGroup]
"""The same nodes before and after they changed backend."""


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report the layers that moved. The costliest is also charged with the new boundaries."""
    if change.layers is None:
        return
    moves = sorted(_slower_moves(change.layers), key=lambda finding: -finding.delta_ns)
    if moves:
        yield _with_boundary_costs(moves[0], change, change.layers)
        yield from moves[1:]


def bordering_layers(layers: LayerComparison) -> set[str]:
    """Return the names of the layers that moved, and of those that run just before or after."""
    moved = {new.main.name for _, new in layers.moved}
    order = [row.name for row in layers.rows[1] if not is_copy(row)]
    return {name for pair in pairwise(order) if moved.intersection(pair) for name in pair}


def advice_for(layer: str, backend: str, reason: str | None) -> str:
    if reason == UNAVAILABLE:
        return f"Install a build that has {backend}, or see its log for why that did not start."
    if reason:
        return f"Export the model so that {backend} accepts {layer}: {reason.rstrip('.')}."
    return f"Check with `layertap devices` that {backend} is there, and put it in the backends."


def _slower_moves(layers: LayerComparison) -> Iterator[Finding]:
    """Yield a finding for each declined layer, and one for each set that moved with no reason.

    Layers that moved between the same backends with no reason on record share a cause, such as
    another list of backends, so their gains offset their losses.
    """
    growth = layers.growth
    groups: dict[tuple[str, str, int | None], list[Move]] = defaultdict(list)
    for index, (old, new) in enumerate(layers.moved):
        own_group = index if _reason(old, new) else None
        groups[old.main.backend, new.main.backend, own_group].append((old, new))
    for group in groups.values():
        before_ns, after_ns = (
            np.sum([side.times_ns for side in sides], axis=0) for sides in zip(*group, strict=True)
        )
        if beyond_noise(before_ns * growth, after_ns):
            medians_ns = (float(np.median(ns)) * layers.to_mean for ns in (before_ns, after_ns))
            yield _finding(group, growth, *medians_ns)


def _with_boundary_costs(move: Finding, change: Change, layers: LayerComparison) -> Finding:
    """Return `move` with the cost of new copies between backends, and of slower neighbours."""
    added, removed = unmatched(layers.pairs, copies=True)
    copies_ns = sum(s.median_ns for s in added) - sum(s.median_ns for s in removed)
    costs = {"copies between backends": round(copies_ns * layers.to_mean)}
    neighbours = bordering_layers(layers)
    for slower in change.slower_layers.found:
        if (name := layers.stayed[slower.column][1].main.name) in neighbours:
            costs[f"{name}, which now borders on another backend"] = round(slower.loss_ns)
    costs = {where: ns for where, ns in costs.items() if ns > 0}
    facts = [f"Another {duration(ns)} goes into {where}." for where, ns in costs.items()]
    delta_ns = move.delta_ns + sum(costs.values())
    return replace(move, delta_ns=delta_ns, evidence=(*move.evidence, *facts))


def _reason(old: RowGroup, new: RowGroup) -> str | None:
    """Return why the old backend declined the layer, if that is on record."""
    return next((f.reason for f in new.main.fallbacks if f.backend == old.main.backend), None)


def _layer_count(move: Move) -> int:
    """Return how many layers moved. A precompiled row counts as all the rows that it replaces."""
    whole = any(side.main.op == "PreCompiled" for side in move)
    return max(len(side.rows) for side in move) if whole else 1


def _finding(group: list[Move], growth: float, before_ns: float, after_ns: float) -> Finding:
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
        advice=advice_for(new.name, old.backend, reason),
    )
