"""Detects `Cause.INPUT_CONVERSION`: the inputs have to be converted or copied before a run."""

from collections.abc import Iterator, Sequence

from ...pipe.model.facts import INPUTS
from ...text import duration
from ..change import Change
from ..findings import Cause, Finding
from ..history.sizes import ELEMENTS

_MIN_SHARE = 0.05

ADVICE = "Pass C-contiguous numpy arrays of the model's own type: `np.ascontiguousarray(x, dtype)`."


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report a rise in the time spent on inputs, beyond what their size and preemption explain."""
    before, after = change.before, change.after
    if not before.has(INPUTS):
        return
    old_size, new_size = (max(window.sizes[ELEMENTS].mean(), 1) for window in (before, after))
    scale = max(new_size / old_size, 1) * max(after.stretch / before.stretch, 1)
    # Whatever slows the whole call slows its inputs too, so they must have doubled.
    doubled = after.calls.mean(INPUTS) > 2 * scale * before.calls.mean(INPUTS)
    added_ns = change.added(lambda window: window.mean(INPUTS), scale)
    if doubled and change.matters(added_ns, _MIN_SHARE):
        yield Finding(
            Cause.INPUT_CONVERSION,
            round(added_ns),
            f"Converting and copying the inputs takes {duration(after.calls.mean(INPUTS))} a call, "
            f"up from {duration(before.calls.mean(INPUTS))}.",
            (f"A mean call has {new_size:,.0f} input elements, and had {old_size:,.0f}.",),
            advice=ADVICE,
        )
