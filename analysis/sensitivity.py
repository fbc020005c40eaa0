"""Estimates the smallest slowdown that would have been found, to report when none was."""

import math
from typing import Any

from .causes.unexplained import MIN_ALONE
from .change import Change
from .history.samples import Samples
from .statistics.change_points import MIN_SERIES


def sensitivity(change: Change) -> dict[str, Any]:
    """Return the smallest slowdowns that a comparison would have shown, as fractions and in words.

    `layer` is of any one layer with 1% of the time, and None if the layers cannot be judged.
    `network` is of all layers alike, with no evidence of a cause.
    """
    blocks = change.before.latency_ns, change.after.latency_ns
    error_ns = math.sqrt(sum(side.var() / max(len(side) - 1, 1) for side in blocks))
    network = round(max(MIN_ALONE * change.caution, 2.5 * error_ns / change.baseline_ns), 2)
    whole = f"the whole network by more than {network:.0%}"
    if (layer := change.slower_layers.limit) is not None:
        summary = f"No layer with 1% of the time slowed by more than {layer:.0%}, nor {whole}."
    else:
        summary = f"Nothing slowed {whole}. A slower layer would not show: {_why_blind(change)}."
    return {"layer": layer, "network": network, "summary": summary}


def sensitivity_within(samples: Samples) -> dict[str, Any] | None:
    """Return the limits for a change in the middle of some samples; None if they are too few."""
    if len(samples) < MIN_SERIES:
        return None
    # A tap times the layers of few calls, and most of those early on.
    (timed,) = (~samples.column("untimed")).nonzero()
    middle = int(timed[len(timed) // 2]) if len(timed) >= MIN_SERIES else len(samples) // 2
    return sensitivity(Change(samples[:middle], samples[middle:]))


def _why_blind(change: Change) -> str:
    layers = change.layers
    if layers is not None and len(layers.stayed) < 2:
        return "there are no others to compare it with"
    if layers is not None and not layers.comparable:
        return "the later inputs have sizes that the earlier ones did not"
    return "the layers were timed too seldom or too noisily"
