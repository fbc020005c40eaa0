"""Detects `Cause.MODEL_CHANGED`: other weights, or layers that were added, removed or resized."""

from collections.abc import Iterator, Sequence

from ...pipe.model.structure import FILE_HASH
from ...text import counted, duration, listed
from ..change import Change
from ..findings import Cause, Finding
from ..row_matching import unmatched


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report how the model differs, at the cost of the layers that came, went or were resized."""
    layers = change.layers
    if layers is None or change.before.source is change.after.source:
        return  # one loaded network may have other rows for other sizes, but it is the same model
    old, new = (shape.setup.weights_hash for shape in layers.shapes)
    hashed = _what_is_hashed(old)
    differs = hashed is not None and hashed == _what_is_hashed(new) and old != new
    if change.configuration and not (change.is_another_model or differs):
        return  # another optimisation level or version gives other rows for the same model
    added, removed = unmatched(layers.pairs, copies=False)
    slower = {slower.column for slower in change.slower_layers.found}
    resized = [
        (a, b)
        for column, (a, b) in enumerate(layers.stayed)
        if layers.resizing[column] != 1 and column not in slower
        if a.main.sources == b.main.sources
    ]
    retrained = [
        b
        for a, b in (*layers.stayed, *layers.moved)
        if a.main.sources == b.main.sources and a.main.weights_hash and b.main.weights_hash
        if a.main.weights_hash != b.main.weights_hash
    ]
    groups = {
        "added": added,
        "removed": removed,
        "resized": [b for _, b in resized],
        "with other weights": retrained,
    }
    facts = [f"{hashed} hash went from {_short(old)} to {_short(new)}"] if differs else []
    for verb, sides in groups.items():
        if names := [side.main.name for side in sides]:
            facts.append(f"{counted(len(names), 'layer')} {verb} ({listed(names)})")
    if not facts:
        return
    delta_ns = sum(s.median_ns for s in added) - layers.growth * sum(s.median_ns for s in removed)
    delta_ns += sum(b.median_ns - a.median_ns for a, b in resized)
    old_ns, new_ns = (window.calls.median_ns() for window in (change.before, change.after))
    yield Finding(
        Cause.MODEL_CHANGED,
        round(delta_ns * layers.to_mean * change.before.stretch),
        f"The model changed: {'; '.join(facts)}.",
        (f"A median inference went from {duration(old_ns)} to {duration(new_ns)}.",),
        advice="If it was not meant to, roll the model back. "
        "`layertap diff OLD NEW --fail-above 5%` catches a slower one in CI.",
    )


def _what_is_hashed(digest: str | None) -> str | None:
    if not digest:
        return None
    return "the file's" if digest.startswith(FILE_HASH) else "the weights'"


def _short(digest: str | None) -> str:
    return (digest or "").removeprefix(FILE_HASH)[:12]
