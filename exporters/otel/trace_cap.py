"""Caps the spans of a caller's trace, and summarises the inferences that do not fit.

One span around a batch job or a long generation can hold any number of inferences, and a store
refuses a trace that is too large: Tempo, by default, one over 5 MB.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...pipe.model import NOT_MEASURED, Column, Fact, Inferences
from ...pipe.model.inferences import select
from .sampling import REASONS, SampledInferences

MAX_SPANS = 4000
PRIORITY_SPANS = 1000
"""Further room for failed and slow inferences."""
MAX_SUMMARIES = 1000
MAX_TRACES = 16_384
"""The traces whose size is remembered. The longest idle is forgotten."""

INFERENCES = Fact("summary_inferences", "{inference}")
TOTAL = Fact("summary_total_ns", "ns")
LONGEST = Fact("summary_longest_ns", "ns", "max")
FAILED = Fact("summary_errors", "{inference}")


@dataclass(slots=True)
class _TraceSize:
    spans: int = 0
    summaries: int = 0


class TraceCap:
    """Remembers how large recent traces are, over all processes and networks."""

    def __init__(self) -> None:
        self._sizes: dict[bytes, _TraceSize] = {}

    def admit(self, runs: Inferences, sampled: SampledInferences, counts: Column) -> np.ndarray:
        """Mask of the sampled inferences, of `counts` spans each, that their traces have room for.

        The last may exceed the room, so that an inference is never cut in two.
        """
        fits = np.ones(len(sampled), bool)
        traces, limits = runs.trace_id[sampled.indices], sampled.failed_or_slow * PRIORITY_SPANS
        for place in np.flatnonzero(traces.any(axis=1)).tolist():
            size = self._size_of(traces[place].tobytes())
            if size.spans < MAX_SPANS + limits.item(place):
                size.spans += counts.item(place)
            else:
                fits[place] = False
        return fits

    def summaries(self, runs: Inferences) -> Iterator[tuple[Inferences, SampledInferences]]:
        """One untimed inference for each caller's span, that stands for all of `runs` under it."""
        callers = np.hstack([runs.trace_id, runs.parent_span_id])
        _, groups = np.unique(callers, axis=0, return_inverse=True)
        order = np.argsort(groups.ravel(), kind="stable")
        only = SampledInferences(np.array([0]), np.array([REASONS.index("summary")]))
        for members in np.split(order, np.flatnonzero(np.diff(groups.ravel()[order])) + 1):
            size = self._size_of(runs.trace_id[members[0]].tobytes())
            if size.summaries < MAX_SUMMARIES:
                size.summaries += 1
                yield _summary(select(runs, members)), only

    def _size_of(self, trace_id: bytes) -> _TraceSize:
        size = self._sizes[trace_id] = self._sizes.pop(trace_id, _TraceSize())
        if len(self._sizes) > MAX_TRACES:
            del self._sizes[next(iter(self._sizes))]
        return size


def _summary(runs: Inferences) -> Inferences:
    """The first of these inferences, stretched to the end of the last, with their totals."""
    first, unmeasured = select(runs, np.array([runs.start_ns.argmin()])), np.array([NOT_MEASURED])
    untimed = np.full_like(first.layer_ns, NOT_MEASURED)
    totals = {
        INFERENCES: len(runs),
        TOTAL: runs.duration_ns.sum(),
        LONGEST: runs.duration_ns.max(),
        FAILED: len(runs.errors),
    }
    return replace(
        first, end_ns=runs.end_ns.max(keepdims=True), wait_ns=unmeasured, cpu_ns=unmeasured,
        layer_start_ns=untimed, layer_ns=untimed, layer_calls=None, errors={},
        facts={fact: np.array([value], np.int64) for fact, value in totals.items()},
    )  # fmt: skip
