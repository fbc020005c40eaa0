"""Causes that lie outside any layer: the input, the processor, the queue.

Each function compares two sets of samples, and gives a finding only if the loss is worth one.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ...text import duration, size_text
from ..findings import Cause, Finding
from ..history.comparable_ranges import Stretch
from ..history.samples import Floats, Samples, Setup, Source

LEAST_GROWTH = 0.1
LEAST_WAIT = 0.1
"""Both as shares of an inference's time."""
LEAST_OFF_CPU = 0.15
"""The rise in the share of its time that the thread spends off the processor."""
LEAST_SLOWDOWN = 0.35
"""Of all layers alike, as a logarithm. With nothing else to go by, it takes more than drift."""
_SIDE_EFFECT, _COLD_START = 0.03, 0.2


def per_sample(samples: Samples, measure: Callable[[Setup], int]) -> Floats:
    ids, which = np.unique(samples.column("setup"), return_inverse=True)
    return np.array([measure(samples.setups[i]) for i in ids.tolist()], float)[which]


def input_elements(setup: Setup) -> int:
    return sum(math.prod(shape) for _, shape in setup.input_shapes)


def work(samples: Samples) -> Floats:
    """A measure of each inference's size that owes nothing to the clock."""
    return per_sample(samples, _size)


def input_shape(before: Samples, after: Samples) -> Finding:
    old_ns, new_ns = _typical_ns(before), _typical_ns(after)
    old, new = (dict(side.setup.input_shapes) for side in (before, after))
    growth = work(after).mean() / work(before).mean()
    change = "The mix of input shapes changed"
    if old != new:
        changed = [name for name in old | new if old.get(name) != new.get(name)]
        change = f"The input changed from {_sizes(before, changed)} to {_sizes(after, changed)}"
    return Finding(
        Cause.INPUT_SHAPE,
        round(new_ns - old_ns),
        f"{change}, and an inference went from {duration(old_ns)} to {duration(new_ns)}.",
        (
            f"The commonest input is now {after.setup.shape_text}.",
            f"Going by shapes alone, an inference has {growth:.1f} times as much to do.",
        ),
    )


def lock_wait(before: Samples, after: Samples) -> Finding | None:
    old_ns, new_ns = (side.ratio("waited_ns", "count") for side in (before, after))
    if new_ns - old_ns < max(LEAST_WAIT * _typical_ns(before), old_ns / 2):
        return None
    return Finding(
        Cause.LOCK_WAIT,
        round(new_ns - old_ns),
        f"Callers wait for their turn at the network, {duration(new_ns)} on average, "
        f"up from {duration(old_ns)}.",
        (
            f"Once started, an inference takes {duration(_typical_ns(after))}; "
            f"it took {duration(_typical_ns(before))} before.",
            "Threads that each have a working-memory handle do not wait for one another.",
        ),
    )


def preemption(before: Samples, after: Samples, explained_ns: float) -> Finding | None:
    """`explained_ns` of each inference has been laid to layers already."""
    if not before.column("clocked_ns").any():
        return None
    old, new = (side.ratio("off_cpu_ns", "clocked_ns") for side in (before, after))
    mean_ns = after.ratio("busy_ns", "count")
    delta_ns = mean_ns * (new - old) / max(1 - old, 0.01) - explained_ns
    if new - old < LEAST_OFF_CPU or delta_ns < LEAST_OFF_CPU * (mean_ns - explained_ns):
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


def slowdown(before: Stretch, after: Stretch, explained_ns: float) -> Finding | None:
    """Time lost that nothing in particular accounts for."""
    old_ns, new_ns = mean_durations(before).mean(), mean_durations(after).mean()
    if new_ns < (old_ns + explained_ns) * math.exp(LEAST_SLOWDOWN):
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


def stalling_layer(before: Stretch, after: Stretch) -> Finding | None:
    """A layer that is slow only now and then, yet takes nearly all of the stalls."""
    usual_ns = np.median(before.layer_ns, axis=0)
    stalls_ns = after.layer_ns - usual_ns
    stalled = stalls_ns.sum(axis=1) > usual_ns.sum() / 2
    if stalled.sum() < 12:
        return None
    hits = np.bincount(stalls_ns[stalled].argmax(axis=1))
    column, row = hits.argmax(), after.rows[hits.argmax()]
    share, blame = usual_ns[column] / usual_ns.sum(), hits.max() / stalled.sum()
    stall_ns = stalls_ns[stalled, column].mean()
    if share > 0.3 or blame < 0.8 or stall_ns < 0.7 * stalls_ns[stalled].sum(axis=1).mean():
        return None
    return Finding(
        Cause.LAYER_SLOWER,
        round(stall_ns * stalled.mean()),
        f"{row.name} on {row.backend} now stalls in {stalled.mean():.0%} of inferences, "
        f"for {duration(stall_ns)} on average.",
        (f"It is {share:.0%} of the usual time, but takes {blame:.0%} of the stalls.",),
        row.name,
        row.backend,
    )


def without_side_effects(
    layers: list[Finding], crowding: list[Finding], first: str
) -> list[Finding]:
    """Crowding has small, uneven effects of its own, which are no layer's fault.

    Parallel layers lose their helpers, and the `first` row meets cold caches after every wait.
    """
    lost_ns = sum(finding.delta_ns for finding in crowding)
    return [
        f
        for f in layers
        if f.delta_ns > lost_ns * (_COLD_START if f.layer == first else _SIDE_EFFECT)
    ]


def mean_durations(stretch: Stretch) -> Floats:
    """For each sample, the mean of all that it stands for, if their shapes are known to agree."""
    samples = stretch.samples
    if len(samples.setup_ids()) > 1:
        return stretch.duration_ns
    means_ns: Floats = samples.column("busy_ns").clip(1) / samples.column("count").clip(1)
    return means_ns


def new_versions(before: Source, after: Source) -> Iterator[str]:
    """What else differs between two processes."""
    old, new = (
        {"host": s.process.host, "software": s.process.software, **dict(s.process.versions)}
        for s in (before, after)
    )
    for name in old:
        if name in new and old[name] != new[name]:
            yield f"The {name} changed as well, from {old[name]} to {new[name]}."


def _size(setup: Setup) -> int:
    cost = sum((row.flops or 0) + (row.bytes or 0) for row in setup.rows)
    return cost or input_elements(setup) or 1


def _typical_ns(samples: Samples) -> float:
    """The mean over shapes of each one's median."""
    parts = [samples.having("setup", i) for i in samples.setup_ids()]
    return sum(part.median_ns() * len(part) for part in parts) / len(samples)


def _sizes(samples: Samples, names: list[str]) -> str:
    sizes = (size_text(shape) for name, shape in samples.setup.input_shapes if name in names)
    return "mostly " * (len(samples.setup_ids()) > 1) + (", ".join(dict.fromkeys(sizes)) or "none")
