"""The causes of a slowdown. Each file is named for the `Cause` that it reports.

A cause's `find` takes a `Change` and the findings of the causes before it in `CAUSES`. It yields
findings only for what it has evidence of, and only for time that no earlier one has claimed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...text import duration
from ..change import Change
from ..findings import Finding
from . import (
    backend_fallback,
    config_changed,
    cpu_contention,
    gc_pause,
    gpu_throttled,
    input_conversion,
    input_shape,
    input_values,
    layer_slower,
    lock_wait,
    memory_pressure,
    model_changed,
    replanning,
    unexplained,
)

CAUSES: Sequence[Callable[[Change, Sequence[Finding]], Iterator[Finding]]] = (
    input_shape.find,
    # Time that is measured under its own name.
    lock_wait.find,
    replanning.find,
    input_conversion.find,
    gc_pause.find,
    # Layers that are not the same as before.
    backend_fallback.find,
    model_changed.find,
    # What slows layers from outside, and so must be ruled out before one is blamed.
    memory_pressure.find,
    cpu_contention.find,
    gpu_throttled.find,
    config_changed.find,
    input_values.find,
    layer_slower.find,
    unexplained.find,
)


def diagnose(change: Change) -> list[Finding]:
    """Return the findings that split a change in latency among themselves."""
    found: list[Finding] = []
    for cause in CAUSES:
        found += list(cause(change, found))
    return [_with_tail(finding, change) for finding in found]


def _with_tail(finding: Finding, change: Change) -> Finding:
    """Return the finding with a sentence on the tail, if its cost is about that of the tail."""
    tail = change.tail
    if tail is None or not tail.added_ns / 2 <= finding.delta_ns <= 2 * tail.added_ns:
        return finding
    sentence = (
        f"The p99 went from {duration(tail.p99_ns[0])} to {duration(tail.p99_ns[1])}: "
        f"{tail.shares[1]:.1%} of calls take over twice the usual time, "
        f"up from {tail.shares[0]:.1%}."
    )
    return replace(finding, evidence=(*finding.evidence, sentence))
