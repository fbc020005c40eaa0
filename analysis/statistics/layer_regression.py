"""Tests whether a layer itself became slower, or only slowed down with the machine.

The other layers of the same inference are the control group. They ran on the same core at nearly
the same time, so whatever slowed the machine slowed them too, though not all by the same factor.
Shifts and machine factors are natural logarithms of a time over its baseline.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..history.comparable_ranges import NormalisedSamples
from ..history.samples import Floats, Samples
from ..history.setups import Row
from .change_points import lower_terciles, window_edges

MIN_RISE = 0.15
"""The threshold for a regression, as a logarithm (16%). Layers drift by less as memory moves."""
MIN_SHARE = 0.001
"""The smallest loss that is reported, as a share of an inference."""
MIN_LOSS_NS = 40
"""The smallest loss that is reported, because clocks tick in steps of tens of nanoseconds."""

_MIN_SAMPLES = 4
_MIN_CONTROLS = 7
_MACHINE_STATE_BAND = 0.08
"""Inferences whose machine factors are this close ran with the machine in the same state."""
_MAX_SENSITIVITY = 1.5
"""A change in the machine may move one layer by this many times more than it moves the rest."""
_MIN_SPREADS = 3
_MIN_STANDARD_ERRORS = 5
_MEMORY_BOUND_FLOPS_PER_BYTE = 4
"""A layer with a lower arithmetic intensity counts as memory-bound."""
_SMALL_LOSS = 0.02
_NOISY_FACTOR, _CONTENDED_FACTOR = 3, 1.5
"""What the threshold is multiplied by for a noisy layer, and on a contended core."""
_DISPATCH_NS, _COLD_DISPATCH_NS = 5_000, 30_000
"""How much the call from Python varies, with warm and cold caches. It is timed in the first row."""
_STEADY_SAMPLES = 30
_SHORTEST_STALL_NS = 100_000
_OFF_CPU_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class LayerChanges:
    """How each row's time changed between two sets of samples, and which rows regressed."""

    before: NormalisedSamples
    after: NormalisedSamples
    before_ns: Floats
    delta_ns: Floats
    """Each row's change, with the machine's own change taken out."""
    machine_shift: float
    """The logarithm of the factor by which the median control layer changed."""
    off_cpu_ns: float
    """The rise in an inference's time off the processor; NaN if unknown."""
    regressed: NDArray[np.bool_]


def control_layers(typical_ns: Floats) -> NDArray[np.intp]:
    """Return the indices of the control layers: the more expensive half, and at least seven.

    Very short layers are left out because they hardly respond to the state of the machine.
    """
    return np.argsort(-typical_ns)[: max(len(typical_ns) // 2, _MIN_CONTROLS)]


def machine_factors(shifts: Floats, controls: NDArray[np.intp]) -> Floats:
    """Return how much slower the machine ran: the control layers' median shift, on the last axis.

    With an even number of control layers, it is the lower of the two in the middle.
    """
    middle = (len(controls) - 1) // 2
    return np.partition(shifts[..., controls], middle, axis=-1)[..., middle]


def machine_sensitivity(relative: Floats, machine_factor: Floats) -> float:
    """Return the slope of a row's relative time against the machine factor.

    It is the median over the steps of the machine factor between windows. A lasting change in the
    row distorts at most one of those steps.
    """
    edges = window_edges(len(machine_factor))
    steps, responses = (
        np.diff(lower_terciles(machine_factor, edges)),
        np.diff(lower_terciles(relative, edges)),
    )
    marked = np.abs(steps) > _MACHINE_STATE_BAND / 2
    if marked.sum() < 2:
        return 0.0
    slopes = np.append(responses[marked] / steps[marked], 0)
    return float(np.clip(np.median(slopes), -1, _MAX_SENSITIVITY))


def added_contention_ns(before: Samples, after: Samples) -> float:
    """Return the rise in a mean inference's time off the CPU, or 0 if the rise is small."""
    old, new = (side.ratio("off_cpu_ns", "clocked_ns") for side in (before, after))
    return (new - old) * after.mean_run_ns() if new - old > _OFF_CPU_SHARE else 0


def find_regressions(
    before: NormalisedSamples,
    after: NormalisedSamples,
    contention_ns: float,
    threshold_factor: float = 1,
) -> LayerChanges:
    """Test each row for a regression between two sets of samples that have the same rows.

    `contention_ns` is the time off the CPU that began together with the change. `threshold_factor`
    multiplies `MIN_RISE`.
    """
    on_cpu = [side[~_preempted(side)] for side in (before, after)]
    enough = all(len(a) >= _samples_needed(b) for a, b in zip(on_cpu, (before, after), strict=True))
    first, second = on_cpu if enough else (before, after)

    usual_ns = np.median(first.layer_ns, axis=0)
    controls = control_layers(usual_ns)
    shifts = [np.log(side.layer_ns / usual_ns) for side in (first, second)]
    machine_factor = [machine_factors(side, controls) for side in shifts]
    comparable = _same_machine_state(*machine_factor)
    old, new = (
        np.median(side[mine], axis=0) for side, mine in zip(shifts, comparable, strict=True)
    )
    machine_shift = float(machine_factors(new - old, controls))
    excess = new - old - machine_shift
    before_ns = usual_ns * np.exp(old)
    delta_ns = before_ns * np.expm1(excess)

    # Order statistics, so that up to a quarter of the control layers may have regressed too.
    spread = np.sort(np.abs(excess[controls]))[(len(controls) - 1) * 3 // 4]
    loss = delta_ns / before_ns.sum()
    noisy = memory_bound(after.rows, controls) & (loss < _SMALL_LOSS)
    noisy |= delta_ns < contention_ns / 2  # contention evicts some layers' caches more
    noisy[0] |= delta_ns[0] < _COLD_DISPATCH_NS
    if after.samples.ratio("off_cpu_ns", "clocked_ns") > 2 * _OFF_CPU_SHARE:
        threshold_factor = max(threshold_factor, _CONTENDED_FACTOR)
    threshold = MIN_RISE * np.maximum(threshold_factor, _NOISY_FACTOR * noisy)
    regressed = excess > np.maximum(
        np.hypot(threshold, _MAX_SENSITIVITY * machine_shift), _MIN_SPREADS * spread
    )
    regressed &= (loss > MIN_SHARE * np.where(noisy, _NOISY_FACTOR, 1)) & (delta_ns > MIN_LOSS_NS)
    regressed[0] &= delta_ns[0] > _DISPATCH_NS
    regressed &= min(len(before), len(after)) >= _MIN_SAMPLES
    relative = [
        (shifts[i][:, regressed] - machine_factor[i][:, None])[comparable[i]] for i in (0, 1)
    ]
    regressed[regressed] = _significant(relative[0], relative[1], excess[regressed])

    off_cpu_ns = _off_cpu_rise_ns(first.samples[comparable[0]], second.samples[comparable[1]])
    # A layer longer than a time slice is interrupted in every run, and a short one in few.
    stalled = regressed & (delta_ns > _SHORTEST_STALL_NS)
    stalled &= not off_cpu_ns < delta_ns.sum(where=regressed) / 2
    if stalled.any() and _scheduler_may_explain(before, after, stalled):
        regressed &= ~stalled
    return LayerChanges(before, after, before_ns, delta_ns, machine_shift, off_cpu_ns, regressed)


def memory_bound(rows: tuple[Row, ...], controls: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return a mask of the memory-bound layers, which need a higher threshold.

    They are noisier on a shared host. The mask is empty if half or more of the control layers are
    memory-bound, because the machine factor then includes that noise.
    """
    on_memory = np.array(
        [(row.flops or 0) < _MEMORY_BOUND_FLOPS_PER_BYTE * (row.bytes or 0) for row in rows]
    )
    return np.where(on_memory[controls].mean() < 0.5, on_memory, False)


def _significant(old: Floats, new: Floats, excess: Floats) -> NDArray[np.bool_]:
    """Return a mask of the columns that are higher throughout `new`, by far more than chance."""
    if not len(excess):
        return np.zeros(0, bool)
    old_levels, new_levels = (
        lower_terciles(side, window_edges(len(side), 8)) for side in (old, new)
    )
    gap = np.quantile(new_levels, 0.15, axis=0) - np.quantile(old_levels, 0.85, axis=0)
    # A median's standard error, judged by the lower half, which stalls leave alone.
    errors = [
        np.ptp(np.quantile(s, [0.1, 0.5], axis=0), axis=0) / len(s) ** 0.5 for s in (old, new)
    ]
    # Noise only adds time, and comes and goes. A slower layer has lost even its best runs.
    floors = np.quantile(new, 0.1, axis=0) - np.quantile(old, 0.1, axis=0)
    clear: NDArray[np.bool_] = (gap > excess / 3) & (floors > excess / 2)
    clear &= excess > _MIN_STANDARD_ERRORS * np.hypot(errors[0], errors[1])
    return clear


def _samples_needed(side: NormalisedSamples | Floats) -> int:
    """Return how many samples a subset must have to represent `side`."""
    return min(max(2 * _MIN_SAMPLES, len(side) // 20), len(side))


def _preempted(side: NormalisedSamples) -> NDArray[np.bool_]:
    """Return a mask of the inferences that were off the CPU for more than `_OFF_CPU_SHARE`."""
    limit_ns: Floats = _OFF_CPU_SHARE * side.samples.column("duration_ns")
    return side.samples.off_cpu_ns() > limit_ns


def _same_machine_state(first: Floats, second: Floats) -> list[NDArray[np.bool_]]:
    """Return a mask for each side of the inferences that have comparable machine factors.

    It selects the fastest state that both sides saw, or the inferences nearest to that state.
    """
    floors = [np.sort(side)[_samples_needed(side) // 2] for side in (first, second)]
    distances = [np.abs(side - max(floors)) for side in (first, second)]
    return [d <= max(_MACHINE_STATE_BAND, np.sort(d)[_samples_needed(d) - 1]) for d in distances]


def _off_cpu_rise_ns(before: Samples, after: Samples) -> float:
    """Return the rise in the median time off the CPU, or NaN if CPU time was not measured."""
    known = [off[~np.isnan(off)] for off in (s.off_cpu_ns() for s in (before, after))]
    return float(np.median(known[1]) - np.median(known[0])) if all(map(len, known)) else np.nan


def _scheduler_may_explain(
    before: NormalisedSamples, after: NormalisedSamples, suspects: NDArray[np.bool_]
) -> bool:
    """Whether the suspects' loss could be preemptions that happened to land on them."""
    usual_ns = np.median(before.layer_ns, axis=0)
    old_ns, new_ns = before.layer_ns.mean(axis=0), after.layer_ns.mean(axis=0)
    later_ns = np.median(after.layer_ns, axis=0)
    others_ns = usual_ns[~suspects].sum()
    as_long = usual_ns > 0.7 * usual_ns[suspects].max()
    if not (as_long & (later_ns - usual_ns < (later_ns - usual_ns)[suspects].min() / 3)).any():
        # No row of their length was spared, so the short ones must tell, by their means.
        rate = new_ns[suspects].sum() / usual_ns[suspects].sum() - 1
        too_brief_to_tell = others_ns * len(after) * rate < 200 * _SHORTEST_STALL_NS
        if too_brief_to_tell or (new_ns - old_ns)[~suspects].sum() > others_ns * rate / 3:
            return True
    # Time slices can keep step with inferences, and strike one place for a while, but they slip.
    contended = new_ns[~suspects].sum() > 1.2 * others_ns
    midway_ns = (usual_ns + later_ns) / 2
    struck = (after.layer_ns > midway_ns)[:, suspects].all(axis=1)
    return bool(contended and (len(after) < _STEADY_SAMPLES or struck.mean() < 0.95))
