"""Detects `Cause.INPUT_SHAPE`: the input grew, or large inputs became more frequent."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from ...text import duration, size_text
from ..findings import Cause, Finding
from ..history.samples import Floats, Samples
from ..history.setups import SizedSetup
from ..onsets import with_change_point, with_onset
from ..statistics.change_points import find_rise, log_means

MIN_GROWTH = 0.1
"""The smallest relative growth that is reported, in the inputs' size and in an inference's time."""


def compare(before: Samples, after: Samples) -> Finding:
    """Report the change of input shapes and its cost. The caller decides whether it matters."""
    old_ns, new_ns = before.typical_ns(), after.typical_ns()
    old, new = (dict(side.shape.input_shapes) for side in (before, after))
    growth = _work(after).mean() / _work(before).mean()
    change = "The mix of input shapes changed"
    if old != new:
        changed = [name for name in old | new if old.get(name) != new.get(name)]
        old_text, new_text = _shapes_text(before, changed), _shapes_text(after, changed)
        change = f"The input changed from {old_text} to {new_text}"
    return Finding(
        Cause.INPUT_SHAPE,
        round(new_ns - old_ns),
        f"{change}, and an inference went from {duration(old_ns)} to {duration(new_ns)}.",
        (
            f"The commonest input is now {after.shape.shape_text}.",
            f"Going by shapes alone, an inference has {growth:.1f} times as much to do.",
        ),
    )


def scan_new_shapes(parts: list[Samples]) -> Iterator[Finding]:
    """Find where larger shapes replaced smaller ones. Consecutive rises are one finding."""
    sizes = [_work(part).mean() for part in parts]
    first = 0
    for index, (size, next_size) in enumerate(pairwise([*sizes, 0.0])):
        if next_size > size:
            continue
        if index > first:
            grown = compare(parts[first].steady(), parts[index].steady())
            yield from (with_onset(f, parts[first + 1], 0) for f in if_costly(grown, parts[first]))
        first = index + 1


def scan_mix(samples: Samples) -> Iterator[Finding]:
    """Find when the larger of several interleaved shapes became more frequent."""
    work = _work(samples)
    if change := find_rise(len(work), partial(log_means, work), MIN_GROWTH):
        before = samples[change.before]
        for finding in if_costly(compare(before, samples[change.after]), before):
            yield with_change_point(finding, samples, change, work)


def if_costly(grown: Finding, before: Samples) -> list[Finding]:
    """Return `[grown]` if it costs more than `MIN_GROWTH` of an inference, and otherwise `[]`."""
    return [grown] if grown.delta_ns > MIN_GROWTH * before.median_ns() else []


def mix_grew(old: Samples, new: Samples) -> bool:
    """Whether the mean input size rose significantly.

    It counts input elements, not FLOPs, so that a larger model does not pass for a larger input.
    """
    sizes = [side.per_shape(_input_elements) for side in (old, new)]
    chance = 3 * np.sqrt(sum(size.var() / len(size) for size in sizes))
    growth = sizes[1].mean() - sizes[0].mean()
    return bool(growth > max(chance, MIN_GROWTH * sizes[0].mean()))


def _work(samples: Samples) -> Floats:
    """Return each inference's amount of work, which follows from shapes and not from timing.

    It is the FLOPs plus the bytes of all rows, or the input elements if those are unknown.
    """
    work = np.empty(len(samples))
    for setup_id, mine in samples.groups("setup").items():
        setup, runs = samples.setups[setup_id], samples[mine]
        work[mine] = setup.flops.total(runs) + setup.bytes.total(runs)
    unknown = work <= 0
    work[unknown] = samples[unknown].per_shape(_input_elements).clip(1)
    return work


def _input_elements(sized: SizedSetup) -> int:
    return sum(math.prod(shape) for _, shape in sized.input_shapes)


def _shapes_text(samples: Samples, names: list[str]) -> str:
    """Format the commonest shapes of the named inputs, such as `mostly 1x128`."""
    sizes = (size_text(shape) for name, shape in samples.shape.input_shapes if name in names)
    return "mostly " * (len(samples.shape_ids()) > 1) + (", ".join(dict.fromkeys(sizes)) or "none")
