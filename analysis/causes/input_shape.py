"""Detects `Cause.INPUT_SHAPE`: the input grew, or large inputs became more frequent."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...text import duration, size_text
from ..change import MIN_SHARE, Change
from ..findings import Cause, Finding, from_to
from ..history.samples import Samples
from ..statistics.change_points import ratios, window_edges
from ..statistics.intervals import p_of_rise
from ..window import BLOCKS

_SIGNIFICANCE = 0.005
_MAX_SHAPES_NAMED = 3
_MANY = 128
"""The calls that it takes to show how large a run's inputs get."""


def find(change: Change, found: Sequence[Finding]) -> Iterator[Finding]:
    """Report what the cost model expects the later sizes to add."""
    if change.size_cost_ns < MIN_SHARE * change.before.latency_ns.mean():
        return
    blocks = [
        ratios(ns, np.ones(len(ns)), window_edges(len(ns), BLOCKS)) for ns in change.expected_ns
    ]
    before, after = change.before.modelled, change.after.modelled
    largest_ns = change.expected_ns[0].max()
    apart = change.expected_ns[1].min() > largest_ns
    # Another run's inputs may have grown for only part of it. Within one run, the search for change
    # points would pick out any long generation.
    if change.before.source is not change.after.source and min(len(before), len(after)) >= _MANY:
        apart |= (blocks[1] > (1 + MIN_SHARE) * largest_ns).sum() >= BLOCKS // 4
    # Among all the short ranges of a random mix, some are heavier by chance.
    if not apart and p_of_rise(*blocks) > _SIGNIFICANCE / change.caution**4:
        return
    old, new = (
        _middle(side, ns) for side, ns in zip((before, after), change.expected_ns, strict=True)
    )
    what = "The mix of input shapes became heavier"
    if changed := [name for name in old | new if old.get(name) != new.get(name)]:
        what = (
            f"The input changed from {_text(before, old, changed)} to {_text(after, new, changed)}"
        )
    old_ns = change.before.latency_ns.mean()
    yield Finding(
        Cause.INPUT_SHAPE,
        round(change.size_cost_ns),
        f"{what}, which takes an inference {from_to(old_ns, change.baseline_ns)}.",
        (
            f"Going by sizes alone, an inference has "
            f"{change.after.work.mean() / change.before.work.mean():.1f} times as much to do.",
            f"The mean latency is now {duration(change.after.latency_ns.mean())}.",
        ),
        advice="Find the caller that sends the larger inputs, and cap or split them.",
    )


def _middle(samples: Samples, expected_ns: np.ndarray) -> dict[str, tuple[int, ...]]:
    """Return the input shapes of the sample whose expected time is the median."""
    return dict(samples.shape_at(int(np.argsort(expected_ns)[len(samples) // 2])).input_shapes)


def _text(samples: Samples, shapes: dict[str, tuple[int, ...]], names: list[str]) -> str:
    """Format the shapes of the named inputs, such as `typically 1x128`."""
    sizes = list(dict.fromkeys(size_text(shapes[name]) for name in names if name in shapes))
    return "typically " * (len(samples.shape_ids()) > 1) + (
        ", ".join(sizes[:_MAX_SHAPES_NAMED]) or "none"
    )
