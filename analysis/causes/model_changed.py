"""Detects `Cause.MODEL_CHANGED`: other weights, or layers that were added, removed or resized."""

from collections.abc import Sequence

from ...text import counted, duration, listed
from ..findings import Cause, Finding
from ..history.samples import Samples
from ..row_matching import RowGroup, RowPair, unmatched


def compare(
    before: Samples,
    after: Samples,
    pairs: Sequence[RowPair],
    resized: list[tuple[RowGroup, RowGroup]],
    growth: float,
) -> Finding | None:
    """Report how the model differs between two runs, if it does.

    `resized` are the layers whose FLOPs changed. `growth` is the factor by which a new input shape
    slowed the layers that both runs have.
    """
    old, new = (side.setup.weights_hash for side in (before, after))
    added, removed = unmatched(pairs, copies=False)
    facts = []
    if old and new and old != new:
        facts.append(f"the weights' hash went from {old[:12]} to {new[:12]}")
    for verb, sides in (("added", added), ("removed", removed)):
        if names := [s.main.name for s in sides]:
            facts.append(f"{counted(len(names), 'layer')} {verb} ({listed(names)})")
    # Rows that are fused otherwise differ in their arithmetic without any change of model.
    resized = [(a, b) for a, b in resized if a.main.sources == b.main.sources]
    if resized:
        names = [b.main.name for _, b in resized]
        facts.append(f"{counted(len(names), 'layer')} resized ({listed(names)})")
    if not facts:
        return None
    delta_ns = sum(s.median_ns for s in added) - growth * sum(s.median_ns for s in removed)
    delta_ns += sum(b.median_ns - a.median_ns for a, b in resized)
    old_ns, new_ns = (side.median_ns() for side in (before, after))
    return Finding(
        Cause.MODEL_CHANGED,
        round(delta_ns),
        f"The model changed: {'; '.join(facts)}.",
        (f"A median inference went from {duration(old_ns)} to {duration(new_ns)}.",),
    )
