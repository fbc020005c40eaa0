"""Detects `Cause.INPUT_VALUES`: NaN, infinite or subnormal inputs take the slow path."""

from collections.abc import Iterator, Sequence

from ...pipe.model.facts import ABNORMAL_VALUES
from ...text import duration
from ..change import Change, claimed_ns
from ..findings import Cause, Finding
from .layer_slower import where_time_went


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Charge the rest of the slowdown to abnormal values, if they came with it."""
    before, after = (
        (values := window.calls.fact(ABNORMAL_VALUES))[values >= 0] > 0
        for window in (change.before, change.after)
    )
    if not len(before) or not after.any() or after.mean() < 3 * before.mean():
        return
    added_ns = max(change.own_left_ns(found), change.slower_layers.loss_ns)
    if change.matters(added_ns) and not claimed_ns(found, Cause.CONFIG_CHANGED):
        yield Finding(
            Cause.INPUT_VALUES,
            round(added_ns),
            f"The inputs of {after.mean():.0%} of calls hold NaN, infinite or subnormal values, "
            f"up from {before.mean():.0%}, which costs {duration(added_ns)} an inference.",
            (
                f"Of the calls, {len(before):,} were checked before and {len(after):,} after.",
                *where_time_went(change),
            ),
            advice="Clean the inputs: apply `np.nan_to_num`, and set values below 1e-30 to 0.",
        )
