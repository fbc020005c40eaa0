"""Finds the layers that lost time in a change: in every inference, or in stalls now and then."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ..pipe.model import facts
from .history.samples import Floats
from .layer_comparison import LayerComparison
from .statistics.change_points import ratios, window_edges
from .statistics.intervals import has_risen
from .statistics.layer_regression import MIN_RISE, NOTABLE_SHARE, SLICE_NS, LayerShifts
from .window import BLOCKS, Window

if TYPE_CHECKING:
    from .change import Change

MIN_LOSS_SHARE = 0.002
"""The smallest loss that is reported, as a share of an inference."""
_MOST = 0.7
"""A few rows are blamed for waits or stalls only if they hold this share of them."""
_MAX_USEFUL_LIMIT = math.log(4)
"""If only a larger rise than this would show, the layers count as not judged."""
_MAX_WAITING_ROWS = 3
SIDE_EFFECT = 0.35
"""Whatever interrupts inferences also empties the caches. If it doubles their latency, a layer may
slow down by this power of two."""
_COLD_SHARE, _MAX_COLD_NS = 0.25, 250_000
"""After a pause in every call, the next rows start cold, and may lose so much of the pause."""
_COLD_ROWS, _MAX_COLD_RISE = 3, math.log(2.5)
"""A row that computes for longer cools the caches of so many rows after it, and less so."""
_PAUSES = facts.WAIT, facts.INPUTS, facts.PLANNING, facts.RESUME, facts.GC


@dataclass(frozen=True, slots=True)
class SlowerLayer:
    """A row that lost time, by its place in `LayerComparison.stayed`."""

    column: int
    loss_ns: float
    """In a mean inference."""
    waiting: bool
    """Whether the thread was blocked for that time."""
    stalls: bool
    """Whether only some inferences lost it."""


@dataclass(frozen=True, slots=True)
class SlowerLayers:
    """The rows that lost time, the most first, and the test's figures for all rows."""

    found: list[SlowerLayer] = field(default_factory=list)
    shifts: LayerShifts | None = None
    limit: float | None = None
    """The rise, as a fraction, that would show in any row with 1% of the time; None if none."""

    @property
    def loss_ns(self) -> float:
        return sum(layer.loss_ns for layer in self.found)

    @property
    def waiting_ns(self) -> float:
        return sum(layer.loss_ns for layer in self.found if layer.waiting)


def find_slower_layers(change: "Change") -> SlowerLayers:
    """Return the layers that lost time by themselves, whatever else happened to the process."""
    layers = change.layers
    if layers is None or not layers.testable:
        return SlowerLayers()
    blocked_ns = change.added_blocking(_blocked_in_layers_ns)
    waiting = _waiting_rows(change, layers, blocked_ns)
    everywhere = change.matters(blocked_ns) and not waiting
    shares = [0 if everywhere else _blocked_share(w) for w in (change.before, change.after)]
    own_ns = layers.own_ns(shares)

    old_ns, new_ns = (_interruptions_ns(w, everywhere) for w in (change.before, change.after))
    at_onset_ns = min(new_ns.mean() - old_ns.mean(), new_ns[:2].mean() - old_ns[-2:].mean())
    side_effect = SIDE_EFFECT * math.log1p(np.clip(at_onset_ns / change.baseline_ns, 0, 3))
    shifts = layers.shifts(own_ns, side_effect + MIN_RISE * (change.caution - 1))
    # Cost the rise at the faster of the machine's two speeds. Any more is due to the machine.
    loss_ns = layers.usual_ns * np.expm1(shifts.excess) * math.exp(min(shifts.machine, 0))
    notable = loss_ns > MIN_LOSS_SHARE * layers.usual_ns.sum()

    unmeasured = not change.after.calls.column("clocked_ns").any()
    beyond_ns = _beyond_share_ns(layers, own_ns, any_row=False)
    found = {}
    for column in np.flatnonzero(shifts.regressed & notable).tolist():
        waits = column in waiting or loss_ns[column] / 2 < blocked_ns < 2 * loss_ns[column]
        if (
            unmeasured
            and layers.usual_ns[column] > SLICE_NS / 4
            and beyond_ns[column] < loss_ns[column] / 2
        ):
            continue  # preemption raises a long row's median, but only the means of short rows
        stretch = 1 if waits else change.before.stretch
        found[column] = SlowerLayer(column, float(loss_ns[column]) * stretch, waits, stalls=False)
    for column, ns in (_stalling_row(change, layers, own_ns) | waiting).items():
        if column not in found or found[column].loss_ns < ns / 2:
            found[column] = SlowerLayer(column, ns, column in waiting, _is_rare(layers, column))
    kept = _beyond_cold_caches(change, list(found.values()), shifts)
    return SlowerLayers(
        sorted(kept, key=lambda layer: -layer.loss_ns), shifts, _limit(layers, shifts)
    )


def _beyond_cold_caches(
    change: "Change", found: list[SlowerLayer], shifts: LayerShifts
) -> Iterator[SlowerLayer]:
    """Yield the layers whose loss is too large to be a cold start after a pause or a long row."""
    old_ns, new_ns = (
        float(np.median(sum(window.calls.fact(part).clip(0) for part in _PAUSES)))
        for window in (change.before, change.after)
    )
    pause_ns = (new_ns - 2 * old_ns) * change.before.stretch
    for layer in found:
        reach = _COLD_ROWS if shifts.excess[layer.column] < _MAX_COLD_RISE else 0
        earlier = (x for x in found if x.waiting or 0 < layer.column - x.column <= reach)
        longest_ns = max([pause_ns, *(x.loss_ns for x in earlier)])
        if layer.loss_ns > min(_COLD_SHARE * longest_ns, _MAX_COLD_NS * change.before.stretch):
            yield layer


def _limit(layers: LayerComparison, shifts: LayerShifts) -> float | None:
    usual_ns = layers.usual_ns
    limits = shifts.detectable[usual_ns >= min(NOTABLE_SHARE * usual_ns.sum(), usual_ns.max())]
    return round(math.expm1(limits.max()), 2) if limits.max() <= _MAX_USEFUL_LIMIT else None


def _waiting_rows(change: "Change", layers: LayerComparison, blocked_ns: float) -> dict[int, float]:
    """Return the loss of the few rows that hold most of the added `blocked_ns`, if a few do."""
    if not change.matters(blocked_ns):
        return {}
    measured = change.after.has(facts.RUN_QUEUE)
    own_ns = _beyond_share_ns(layers, layers.times_ns, any_row=measured)
    # Time slices can keep step with inferences, and so interrupt the same few rows for a while.
    few = np.argsort(-own_ns)[: min(_MAX_WAITING_ROWS if measured else 1, len(own_ns) // 2)]
    few = few[own_ns[few] > blocked_ns / 5]
    if own_ns[few].sum() < _MOST * blocked_ns:
        return {}
    return {column: min(float(own_ns[column]), blocked_ns) for column in few.tolist()}


def _stalling_row(
    change: "Change", layers: LayerComparison, own_ns: list[Floats]
) -> dict[int, float]:
    """Return the loss of a row that, on the processor, holds most of a rise in slow calls."""
    before, after = change.before, change.after
    # A worker thread that is preempted stalls a layer too, and that is not measured.
    all_measured = after.threads == 1 and after.has(facts.RUN_QUEUE)
    added_ns = change.tail.added_ns / after.stretch if change.tail else 0
    if all_measured:
        working_ns = change.added(lambda window: window.working_ns, change.growth)
        added_ns = max(added_ns, working_ns * change.matters(working_ns * before.stretch))
    if not added_ns:
        return {}
    loss_ns = _beyond_share_ns(layers, own_ns, any_row=all_measured)
    column = int(loss_ns.argmax())
    overruns = [
        ratios(own[:, column], expected[:, column], window_edges(len(own), BLOCKS))
        for own, expected in zip(own_ns, layers.expected_ns, strict=True)
    ]
    if loss_ns[column] < _MOST * added_ns or not has_risen(*overruns):
        return {}
    return {column: float(loss_ns[column]) * before.stretch} if _is_rare(layers, column) else {}


def _beyond_share_ns(layers: LayerComparison, times_ns: list[Floats], any_row: bool) -> Floats:
    """Return each row's added mean time, less what it would have lost at the other rows' rate.

    If the others are too brief to have met with a few stalls, the row gets 0, unless `any_row`.
    """
    old, new = (
        t.mean(axis=0) / e.mean(axis=0) for t, e in zip(times_ns, layers.expected_ns, strict=True)
    )
    usual_ns = layers.usual_ns
    added_ns, others_ns = (new - old) * usual_ns, usual_ns.sum() - usual_ns
    own_ns = added_ns - usual_ns * ((added_ns.sum() - added_ns) / others_ns).clip(0)
    can_tell = others_ns * len(layers.after) * added_ns / usual_ns > 8 * SLICE_NS
    return np.where(any_row | can_tell, own_ns, 0)


def _is_rare(layers: LayerComparison, column: int) -> bool:
    """Whether a row's median overrun is far below its mean."""
    overruns_ns = layers.times_ns[1][:, column] - layers.expected_ns[1][:, column]
    return bool(np.median(overruns_ns) < overruns_ns.mean() / 3)


def _blocked_in_layers_ns(window: Window) -> Floats:
    elsewhere_ns = np.maximum(window.mean(facts.RESUME), window.mean(facts.GC))
    return np.asarray((window.blocked_ns - elsewhere_ns).clip(0))


def _interruptions_ns(window: Window, blocked: bool) -> Floats:
    blocked_ns = blocked * _blocked_in_layers_ns(window)
    return np.asarray(sum(map(window.mean, _PAUSES)) + window.preempted_ns + blocked_ns)


def _blocked_share(window: Window) -> float:
    """Return the share of the time off the processor in which the thread is known to be blocked."""
    off_cpu_ns = window.off_cpu_ns.mean()
    if not window.has(facts.RUN_QUEUE):  # past a quarter, it may be preemption in every run
        return float(off_cpu_ns < window.run_ns.mean() / 4)
    return min(float(window.blocked_ns.mean() / max(off_cpu_ns, 1)), 1)
