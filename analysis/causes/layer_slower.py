"""Detects `Cause.LAYER_SLOWER`: one layer became slower, or began to stall now and then.

The test that tells a slower layer from a slower machine is in `statistics/layer_regression.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...pipe.model.structure import ENQUEUE
from ...text import counted, duration
from ..findings import Cause, Finding
from ..history.comparable_ranges import NormalisedSamples, baseline_medians
from ..onsets import with_change_point
from ..row_matching import RowGroup
from ..statistics.change_points import find_rise, lower_terciles, window_edges
from ..statistics.layer_regression import (
    MIN_LOSS_NS,
    MIN_RISE,
    LayerChanges,
    added_contention_ns,
    control_layers,
    find_regressions,
    machine_factors,
    machine_sensitivity,
)

_MAX_SUSPECTS = 32
_SIDE_EFFECT_SHARE, _COLD_CACHE_SHARE = 0.03, 0.2
"""The share of the time lost to contention that any layer, and the first layer, may lose by it."""


def compare(
    before: NormalisedSamples, after: NormalisedSamples, stayed: Sequence[tuple[RowGroup, RowGroup]]
) -> Iterator[Finding]:
    """Yield a finding for each slower layer among those that `stayed` on their backend."""
    if _only_enqueued(before) or _only_enqueued(after):
        return
    old, new = (
        replace(
            whole,
            rows=tuple(side.main for side in sides),
            layer_ns=np.column_stack([side.times_ns for side in sides]),
        )
        for whole, sides in zip((before, after), zip(*stayed, strict=True), strict=True)
    )
    changes = find_regressions(old, new, added_contention_ns(old.samples, new.samples))
    for column in np.flatnonzero(changes.regressed).tolist():
        finding, (a, b) = _finding(changes, column), stayed[column]
        if len(a.rows) != len(b.rows):
            fact = f"Its nodes ran as {counted(len(a.rows), 'layer')}, and now as {len(b.rows)}."
            finding = replace(finding, evidence=(*finding.evidence, fact))
        elif a.flops and b.flops and b.flops > 1.05 * a.flops:
            fact = f"The model now gives it {b.flops / a.flops:.1f} times the arithmetic."
            finding = replace(finding, evidence=(fact, *finding.evidence))
        yield finding


def scan(part: NormalisedSamples) -> Iterator[Finding]:
    """Find each layer whose time rose relative to the control layers, and when it did."""
    if len(part.rows) < 2 or _only_enqueued(part):
        return
    usual_ns = baseline_medians(part.layer_ns)
    shifts = np.log(part.layer_ns / usual_ns)
    machine_factor = machine_factors(shifts, control_layers(usual_ns))
    relative = np.subtract(shifts, machine_factor[:, None], out=shifts)

    levels = lower_terciles(relative, window_edges(len(part)))
    rises = np.sort(levels - np.minimum.accumulate(levels), axis=0)[-min(3, len(levels))]
    loss_ns = usual_ns * np.expm1(rises) * (rises > MIN_RISE)
    suspects = np.argsort(-loss_ns)[:_MAX_SUSPECTS]
    for column in suspects[loss_ns[suspects] > MIN_LOSS_NS].tolist():
        series = relative[:, column] - machine_factor * machine_sensitivity(
            relative[:, column], machine_factor
        )
        if change := find_rise(len(series), partial(lower_terciles, series), MIN_RISE):
            onset, near = change.onset, len(part) // 8
            contention_ns = added_contention_ns(
                part.samples[max(onset - near, 0) : onset], part.samples[onset : onset + near]
            )
            before, after = part[change.before], part[change.after]
            changes = find_regressions(
                before, after, 0 if change.gradual else contention_ns, change.threshold_factor
            )
            if changes.regressed[column]:
                finding = _finding(changes, column, "gradually " * change.gradual)
                yield with_change_point(finding, part.samples, change, series)


def compare_stalls(before: NormalisedSamples, after: NormalisedSamples) -> Finding | None:
    """Report a layer that is slow only now and then, but takes nearly all of the stalls."""
    usual_ns = np.median(before.layer_ns, axis=0)
    stalls_ns = after.layer_ns - usual_ns
    stalled = stalls_ns.sum(axis=1) > usual_ns.sum() / 2
    if stalled.sum() < 12 or _only_enqueued(after):
        return None
    hits = np.bincount(stalls_ns[stalled].argmax(axis=1))
    column, row = hits.argmax(), after.rows[hits.argmax()]
    share, hit_share = usual_ns[column] / usual_ns.sum(), hits.max() / stalled.sum()
    stall_ns = stalls_ns[stalled, column].mean()
    if share > 0.3 or hit_share < 0.8 or stall_ns < 0.7 * stalls_ns[stalled].sum(axis=1).mean():
        return None
    return Finding(
        Cause.LAYER_SLOWER,
        round(stall_ns * stalled.mean()),
        f"{row.name} on {row.backend} now stalls in {stalled.mean():.0%} of inferences, "
        f"for {duration(stall_ns)} on average.",
        (f"It is {share:.0%} of the usual time, but takes {hit_share:.0%} of the stalls.",),
        row.name,
        row.backend,
    )


def without_side_effects(
    layers: list[Finding], contention_or_wait: list[Finding], first_layer: str
) -> list[Finding]:
    """Return the `layers` whose loss is too large to be a side effect of contention or waiting.

    Under contention, parallel layers lose their worker threads. The first layer also starts with
    cold caches after every wait.
    """
    lost_ns = sum(finding.delta_ns for finding in contention_or_wait)
    return [
        f
        for f in layers
        if f.delta_ns
        > lost_ns * (_COLD_CACHE_SHARE if f.layer == first_layer else _SIDE_EFFECT_SHARE)
    ]


def _only_enqueued(samples: NormalisedSamples) -> bool:
    """Whether any row was timed by its enqueueing. Its work then shows in whichever row waits."""
    return any(row.device == ENQUEUE for row in samples.rows)


def _finding(changes: LayerChanges, column: int, how: str = "") -> Finding:
    """Return the finding for the row at `column`. `how` is an adverb for the summary."""
    row, before_ns = changes.after.rows[column], changes.before_ns[column]
    delta_ns = changes.delta_ns[column]
    evidence = [
        f"Its median went from {duration(before_ns)} to {duration(before_ns + delta_ns)}, "
        f"over {len(changes.before):,} sampled inferences before and {len(changes.after):,} after.",
        f"Beside it, the usual one of the other {counted(len(changes.after.rows) - 1, 'layer')} "
        f"changed by {np.expm1(changes.machine_shift):+.0%}, which has been allowed for.",
    ]
    if changes.off_cpu_ns < delta_ns / 2:
        evidence.append("The thread stayed on the CPU: the time went into computing.")
    elif changes.off_cpu_ns < 2 * delta_ns:  # any more is not this layer's doing
        evidence.append("The thread's CPU time did not rise with it: the layer is waiting.")
    return Finding(
        Cause.LAYER_SLOWER,
        round(delta_ns),
        f"{row.name} on {row.backend} {how}became {delta_ns / before_ns:.0%} slower, "
        f"which costs {duration(delta_ns)} an inference.",
        tuple(evidence),
        row.name,
        row.backend,
    )
