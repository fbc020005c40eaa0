"""Detects `Cause.LAYER_SLOWER`: one layer computes for longer, waits, or stalls now and then.

The test that tells a slower layer from a slower machine is in `statistics/layer_regression.py`.
"""

import math
from collections.abc import Iterator, Sequence

from ...text import counted, duration, listed
from ..change import Change, claimed_ns
from ..findings import Cause, Finding
from ..slower_layers import SlowerLayer
from .backend_fallback import bordering_layers

_EXPLAIN_LAYERS = (
    Cause.MEMORY_PRESSURE, Cause.GPU_THROTTLED, Cause.CONFIG_CHANGED, Cause.INPUT_VALUES,
)  # fmt: skip
MORE_WORK = 1.05
"""A layer with this many times the FLOPs is slower for that reason."""


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report each layer that lost time, unless an earlier finding says why it did."""
    if change.layers is None or claimed_ns(found, *_EXPLAIN_LAYERS):
        return
    if any(finding.kind == "affinity" for finding in found):
        return
    explained = bordering_layers(change.layers) if claimed_ns(found, Cause.BACKEND_FALLBACK) else ()
    for slower in change.slower_layers.found:
        row = change.layers.stayed[slower.column][1].main
        if row.name not in explained:
            yield _finding(change, slower)


def where_time_went(change: Change) -> Iterator[str]:
    """Yield a sentence that names the slower layers, for a cause that accounts for them."""
    if change.layers and (found := change.slower_layers.found):
        rows = (change.layers.stayed[slower.column][1].main for slower in found)
        names = [f"{row.name} ({duration(x.loss_ns)})" for row, x in zip(rows, found, strict=True)]
        yield f"Most is lost in {listed(names)}."


def _finding(change: Change, slower: SlowerLayer) -> Finding:
    layers, shifts = change.layers, change.slower_layers.shifts
    assert layers is not None and shifts is not None
    old, new = layers.stayed[slower.column]
    row, usual_ns = new.main, float(layers.usual_ns[slower.column])
    factor = math.exp(shifts.excess[slower.column])
    what = (
        f"became {factor - 1:.0%} slower" if factor < 10 else f"became {factor:.0f} times as slow"
    )
    # PyTorch numbers the items of a Sequential, and a bare number would not read as a name.
    name = row.name if any(map(str.isalpha, row.name)) else f"layer {row.name} ({row.op or '?'})"
    if slower.stalls or not shifts.regressed[slower.column]:
        what = "now stalls in some inferences" if slower.stalls else "is waiting"
    evidence = [
        f"At the same sizes it used to take {duration(usual_ns)}, going by "
        f"{len(layers.before):,} sampled inferences before and {len(layers.after):,} after.",
        f"The other {counted(len(layers.stayed) - 1, 'layer')} changed by "
        f"{math.expm1(shifts.machine):+.0%}, which has been allowed for.",
    ]
    kind, advice = None, f"Profile {name} alone, and look for what changed in it at the onset."
    old_calls, new_calls = layers.mean_calls(slower.column)
    if slower.waiting:
        evidence.append("The thread's CPU time did not rise with it: the layer is waiting.")
        kind, advice = "waiting", f"Check the disk, service or lock that {name} waits for."
    elif new_calls > 1.1 * old_calls:
        evidence.insert(0, f"It runs {new_calls:.1f} times an inference, up from {old_calls:.1f}.")
        kind, advice = "more_calls", f"Check the inputs that decide how often {name} runs."
    elif (more := layers.resizing[slower.column]) > MORE_WORK:
        evidence.insert(0, f"The model now gives it {more:.1f} times the arithmetic.")
        kind, advice = "more_work", f"Compare the shapes of {name} in the two models."
    elif change.after.calls.column("clocked_ns").any():
        evidence.append("The thread stayed on the CPU: the time went into computing.")
        kind = "computing"
    if len(old.rows) != len(new.rows):
        evidence.append(
            f"Its nodes ran as {counted(len(old.rows), 'layer')}, and now as {len(new.rows)}."
        )
    subject = name if name == row.name else f"The {name}"
    return Finding(
        Cause.LAYER_SLOWER,
        round(slower.loss_ns),
        f"{subject} on {row.backend} {what}, which costs {duration(slower.loss_ns)} an inference.",
        tuple(evidence),
        row.name,
        row.backend,
        advice=advice,
        kind=kind,
    )
