"""Detects `Cause.LOCK_WAIT`: callers queue for their turn at the network."""

from collections.abc import Iterator
from functools import partial

from ...pipe.model.facts import WAIT
from ...text import duration
from ..findings import Cause, Finding
from ..history.samples import Samples
from ..onsets import with_change_point
from ..statistics.change_points import find_rise, log_means

MIN_WAIT = 0.1
"""The smallest rise in waiting that is reported, as a share of an inference's time."""


def compare(before: Samples, after: Samples) -> Finding | None:
    """Report queueing if the mean wait rose by half, and by `MIN_WAIT` of an inference."""
    old_ns, new_ns = (side.mean(WAIT) for side in (before, after))
    if new_ns - old_ns < max(MIN_WAIT * before.typical_ns(), old_ns / 2):
        return None
    return Finding(
        Cause.LOCK_WAIT,
        round(new_ns - old_ns),
        f"Callers wait for their turn at the network, {duration(new_ns)} on average, "
        f"up from {duration(old_ns)}.",
        (
            f"Once started, an inference takes {duration(after.typical_ns())}; "
            f"it took {duration(before.typical_ns())} before.",
            "Threads that each have a working-memory handle do not wait for one another.",
        ),
    )


def scan(samples: Samples) -> Iterator[Finding]:
    """Find when callers began to wait longer."""
    waited_ns, busy_ns = samples.total(WAIT), samples.total_run_ns()
    levels = partial(log_means, 1 + waited_ns / busy_ns.clip(1))
    change = find_rise(len(samples), levels, MIN_WAIT)
    if change and (found := compare(samples[change.before], samples[change.after])):
        yield with_change_point(found, samples, change, waited_ns / busy_ns.clip(1))
