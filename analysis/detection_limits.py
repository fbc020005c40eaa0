"""Says what `explain` could have seen, so that finding nothing means something."""

import math

from .causes.unexplained import MIN_ALONE
from .change import Change
from .history.samples import Samples
from .statistics.change_points import MIN_SERIES
from .statistics.layer_regression import NOTABLE_SHARE


def detection_limits(change: Change) -> dict[str, float | None]:
    """Return the smallest slowdowns that a comparison would have shown, as fractions.

    `layer` is of any one notable layer, and None if layers cannot be compared. `network` is of all
    layers alike, with no evidence of a cause.
    """
    layer = None
    if change.layers and (shifts := change.slower_layers.shifts):
        usual_ns = change.layers.usual_ns
        limits = shifts.detectable[usual_ns >= NOTABLE_SHARE * usual_ns.sum()]
        layer = round(math.expm1(min(limits.max(), 10)), 2) if len(limits) else None
    blocks = change.before.latency_ns, change.after.latency_ns
    error_ns = math.sqrt(sum(side.var() / max(len(side) - 1, 1) for side in blocks))
    network = max(MIN_ALONE * change.caution, 2.5 * error_ns / change.baseline_ns)
    return {"layer": layer, "network": round(network, 2)}


def limits_within(samples: Samples) -> dict[str, float | None] | None:
    """Return the limits for a change in the middle of some samples; None if they are too few."""
    if len(samples) < MIN_SERIES:
        return None
    return detection_limits(Change(samples[: len(samples) // 2], samples[len(samples) // 2 :]))
