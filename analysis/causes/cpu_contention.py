"""Detects `Cause.CPU_CONTENTION`: the thread is preempted, or all layers slowed down alike."""

import math
from collections.abc import Iterable, Iterator
from functools import partial

from ...text import duration
from ..findings import Cause, Finding
from ..history.comparable_ranges import NormalisedSamples, normalise
from ..history.samples import Floats, Samples
from ..onsets import with_change_point
from ..statistics.change_points import (
    find_rise,
    log_means,
    ratios,
)
from . import layer_slower

MIN_OFF_CPU = 0.15
"""The smallest rise that is reported in the share of its time that the thread is off the CPU."""
MIN_SLOWDOWN = 0.35
"""The smallest slowdown of all layers that is reported, as a natural logarithm (42%).

It is high because no other evidence tells such a slowdown from ordinary drift.
"""


def compare_off_cpu(before: Samples, after: Samples, explained_ns: float) -> Finding | None:
    """Report contention if the thread spends a larger share of its time off the CPU.

    `explained_ns` is the loss an inference that other findings already account for.
    """
    if not before.column("clocked_ns").any():
        return None
    old, new = (side.ratio("off_cpu_ns", "clocked_ns") for side in (before, after))
    mean_ns = after.mean_run_ns()
    delta_ns = mean_ns * (new - old) / max(1 - old, 0.01) - explained_ns
    if new - old < MIN_OFF_CPU or delta_ns < MIN_OFF_CPU * (mean_ns - explained_ns):
        return None
    return Finding(
        Cause.CPU_CONTENTION,
        round(delta_ns),
        f"Something else is using the CPU: the thread is kept off it for {new:.0%} of the time, "
        f"up from {old:.0%}, which costs {duration(delta_ns)} an inference.",
        (
            f"Of {duration(mean_ns)} of wall time in a mean inference, "
            f"{duration(mean_ns * (1 - new))} is CPU time.",
            "Look for a busy process on the same core, a CPU quota, or a busy Python thread.",
        ),
    )


def compare_wall_time(
    before: NormalisedSamples, after: NormalisedSamples, explained_ns: float
) -> Finding | None:
    """Report contention if the network slowed down by far more than `explained_ns`."""
    old_ns, new_ns = _mean_durations(before).mean(), _mean_durations(after).mean()
    if new_ns < (old_ns + explained_ns) * math.exp(MIN_SLOWDOWN):
        return None
    delta_ns = new_ns - old_ns - explained_ns
    evidence = [f"A mean inference went from {duration(old_ns)} to {duration(new_ns)}."]
    if not after.samples.column("clocked_ns").any():
        evidence.append("This source gives no CPU time, so contention is inferred, not measured.")
    else:
        old, new = (side.samples.ratio("off_cpu_ns", "clocked_ns") for side in (before, after))
        evidence += [
            f"The thread was off the CPU for {new:.0%} of the time, against {old:.0%} before.",
            "Look for a shared core or cache, a lower clock speed, or other cores that are busy.",
        ]
    if len(after.rows) < 2:
        evidence.append("With one layer alone, a slower layer would look just the same.")
    return Finding(
        Cause.CPU_CONTENTION,
        round(delta_ns),
        f"The whole network became {delta_ns / (old_ns + explained_ns):.0%} slower and no layer "
        "stands out, which points to the machine.",
        tuple(evidence),
    )


def scan(
    samples: Samples, normalised: Iterable[NormalisedSamples], layers: list[Finding]
) -> Iterator[Finding]:
    """Find when contention began: by CPU time if that shows it, and otherwise by wall time.

    The loss of the slower `layers` is left out. If one layer takes nearly all of the stalls, the
    finding is a `Cause.LAYER_SLOWER` instead.
    """
    explained_ns = sum(finding.delta_ns for finding in layers)
    off_ns, clocked_ns = samples.column("off_cpu_ns"), samples.column("clocked_ns")
    off_cpu = partial(ratios, off_ns, clocked_ns)
    if change := find_rise(len(samples), off_cpu, MIN_OFF_CPU, overlap=0.25):
        before, after = samples[change.before], samples[change.after]
        if found := compare_off_cpu(before, after, explained_ns):
            if not layers and before.shape == after.shape:
                found = layer_slower.compare_stalls(normalise(before), normalise(after)) or found
            yield with_change_point(found, samples, change, off_ns / clocked_ns.clip(1))
            return
    for part in normalised:
        yield from _scan_wall_time(part, explained_ns)


def _scan_wall_time(part: NormalisedSamples, explained_ns: float) -> Iterator[Finding]:
    means_ns = _mean_durations(part)
    levels = partial(log_means, means_ns)
    if change := find_rise(len(part), levels, MIN_SLOWDOWN):
        before, after = part[change.before], part[change.after]
        if found := compare_wall_time(before, after, explained_ns):
            if not explained_ns:
                found = layer_slower.compare_stalls(before, after) or found
            yield with_change_point(found, part.samples, change, means_ns)


def _mean_durations(part: NormalisedSamples) -> Floats:
    """Return, for each sample, the mean run time of the inferences since the sample before.

    Those means would mix input shapes, so with several shapes each sample's own time is returned.
    """
    samples = part.samples
    if len(samples.shape_ids()) > 1:
        return part.run_ns
    means_ns: Floats = samples.total_run_ns().clip(1) / samples.column("count").clip(1)
    return means_ns
