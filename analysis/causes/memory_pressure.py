"""Detects `Cause.MEMORY_PRESSURE`: inferences stop for page faults."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...pipe.model.facts import MAJOR_FAULTS, MINOR_FAULTS, Fact
from ...text import duration
from ..change import Change, claimed_ns
from ..findings import Cause, Finding
from ..statistics.intervals import has_risen
from .layer_slower import MORE_WORK, where_time_went

_MINOR_FAULT_NS, _MAJOR_FAULT_NS = 8_000, 5_000_000
"""The most that one fault is taken to cost, with the cold caches that it leaves."""


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report page faults if they have at least doubled, and are enough to explain the loss."""
    if claimed_ns(found, Cause.BACKEND_FALLBACK):
        return  # another backend touches fresh memory, and is the real cause
    minor, major = _more(change, MINOR_FAULTS), _more(change, MAJOR_FAULTS)
    most_ns = minor * _MINOR_FAULT_NS + major * _MAJOR_FAULT_NS
    if not most_ns or change.configuration:
        return
    layers, slower = change.layers, change.slower_layers.found
    if layers and any(layers.resizing[x.column] > MORE_WORK for x in slower):
        return  # larger tensors touch more memory, and are the real cause
    layers_ns = change.slower_layers.loss_ns
    lost_ns = max(change.own_left_ns(found), layers_ns)
    if claimed_ns(found, Cause.INPUT_CONVERSION, Cause.REPLANNING):
        lost_ns = layers_ns  # these touch fresh memory too, and its layers must not be blamed
    added_ns = min(lost_ns, most_ns * change.after.stretch)
    in_layers = 0 < layers_ns < 2 * added_ns
    if not in_layers and (added_ns < lost_ns / 2 or not change.matters(added_ns)):
        return
    from_disk = major * _MAJOR_FAULT_NS > most_ns / 2
    fact, kind = (MAJOR_FAULTS, "major") if from_disk else (MINOR_FAULTS, "minor")
    yield Finding(
        Cause.MEMORY_PRESSURE,
        round(added_ns),
        f"An inference has {change.after.calls.mean(fact):,.1f} {kind} page faults, up from "
        f"{change.before.calls.mean(fact):,.1f}, which costs {duration(added_ns)}.",
        (
            "Its pages are read from disk."
            if from_disk
            else "Its memory is mapped anew each time.",
            *where_time_went(change),
        ),
        advice="Raise the process's memory limit, so that the model stays in memory."
        if from_disk
        else "Keep freed memory mapped: set MALLOC_MMAP_THRESHOLD_ and MALLOC_TRIM_THRESHOLD_ to "
        "1073741824, and look for code that trims or unmaps memory between calls.",
        kind=kind,
    )


def _more(change: Change, fact: Fact) -> float:
    """Return the rise in an inference's faults if they have doubled, and otherwise 0."""
    old, new = change.before.mean(fact) * max(change.growth, 1), change.after.mean(fact)
    # A count is shared among the calls since the last reading, so some leaks into the baseline.
    old = np.minimum(old, np.median(old))
    return float(new.mean() - old.mean()) if has_risen(2 * old, new) else 0.0
