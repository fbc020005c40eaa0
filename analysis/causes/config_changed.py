"""Detects `Cause.CONFIG_CHANGED`: a restart with other settings or versions is slower."""

from collections.abc import Iterator, Sequence

from ...text import duration, listed
from ..change import Change
from ..findings import Cause, Finding
from .layer_slower import where_time_went


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Charge the rest of the slowdown, slower layers included, to the settings that differ."""
    if not change.configuration:
        return
    layers = change.slower_layers
    clear = change.added(lambda window: window.latency_ns, change.growth) > 0
    added_ns = max(change.left_ns(found) * clear, layers.loss_ns)
    if any(f.kind == "affinity" for f in found) or not (layers.found or change.matters(added_ns)):
        return
    # A new backend or model has its own finding, and often comes with a setting.
    if added_ns < sum(f.delta_ns for f in found if f.previous_backend) / 2:
        return
    changes = [f"{name} from {old} to {new}" for name, (old, new) in change.configuration.items()]
    name, (old, _) = next(iter(change.configuration.items()))
    yield Finding(
        Cause.CONFIG_CHANGED,
        round(added_ns),
        f"A restart changed {listed(changes)}, and an inference takes {duration(added_ns)} longer.",
        (
            f"The mean latency went from {duration(change.before.latency_ns.mean())} "
            f"to {duration(change.after.latency_ns.mean())}.",
            *where_time_went(change),
            *(f"It also changed {text}." for text in changes[3:]),
        ),
        advice=f"Set {name} back to {old}."
        if len(changes) == 1
        else "Undo these changes one at a time, and compare each run with `layertap diff`.",
    )
