"""Detects `Cause.GPU_THROTTLED`: the GPU has lowered its clock, for heat or for power."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...pipe.model import Fact, facts
from ...text import duration
from ..change import Change
from ..findings import Cause, Finding
from ..window import Window
from .layer_slower import where_time_went

_KINDS = {
    "thermal": (
        facts.GPU_THERMAL_THROTTLED,
        "is too hot",
        "Check the card's cooling; `nvidia-smi -q -d TEMPERATURE` shows how hot it is.",
    ),
    "power": (
        facts.GPU_POWER_THROTTLED,
        "has reached its power limit",
        "Compare its limit with its default in `nvidia-smi -q -d POWER`, and look for other load.",
    ),
}
_LEAST_TENANT_BYTES = 256 << 20
"""A process takes about so much of a GPU's memory by opening it."""


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report a lower clock, if the card says that it throttles and the loss is of that size."""
    old_hz, new_hz = (_level(x, facts.GPU_CLOCK) for x in (change.before, change.after))
    if not (new_hz < old_hz and change.added(lambda window: window.latency_ns, change.growth)):
        return
    lost_ns = change.own_left_ns(found)
    added_ns = min(lost_ns, change.baseline_ns * (old_hz / max(new_hz, 1) - 1))
    kind = max(_KINDS, key=lambda kind: change.after.calls.mean(_KINDS[kind][0]))
    flag, why, advice = _KINDS[kind]
    old_share, new_share = (window.calls.mean(flag) for window in (change.before, change.after))
    if new_share < 0.5 or added_ns < lost_ns / 2 or not change.matters(added_ns):
        return
    yield Finding(
        Cause.GPU_THROTTLED,
        round(added_ns),
        f"The GPU {why}: its clock fell from {old_hz / 1e6:,.0f} to {new_hz / 1e6:,.0f} MHz, "
        f"which costs {duration(added_ns)} an inference.",
        (
            f"It says so after {new_share:.0%} of the inferences, against {old_share:.0%} before.",
            *other_tenants(change),
            *where_time_went(change),
        ),
        advice=advice,
        kind=kind,
    )


def other_tenants(change: Change) -> Iterator[str]:
    """Yield a sentence if the GPU's free memory fell by more than the runtime has taken."""
    old, new = (
        _level(window, facts.GPU_FREE_MEMORY) + _level(window, facts.GPU_MEMORY)
        for window in (change.before, change.after)
    )
    if old - new >= _LEAST_TENANT_BYTES:
        yield (
            f"Something else has taken {(old - new) / 2**30:.1f} GiB more of the GPU's memory, and "
            "may be running on it; `nvidia-smi` lists the processes."
        )


def _level(window: Window, fact: Fact) -> float:
    """Return a fact's median; NaN if it was not measured, or the network runs on no device."""
    known = (values := window.calls.fact(fact))[values >= 0]
    return float(np.median(known)) if len(known) and window.calls.setup.on_device else np.nan
