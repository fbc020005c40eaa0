"""Works out each row's own time and calls in an inference with control flow, on the pump."""

from collections.abc import Iterable, Mapping

import numpy as np

from ....pipe.model import RowTimes
from ....pipe.service.recording.records import Resolver, resolved
from ...planning.nested_rows import NestedPlan, RowKey
from .subgraph import Tally


def nested_times(
    nested: NestedPlan,
    outer: Resolver,
    tallies: Iterable[Tally],
    planning_ns: Mapping[RowKey, int],
) -> RowTimes:
    """The rows of one inference. `outer` gives those of the plan itself."""
    count, own = len(nested.parents), resolved(outer)
    starts = np.full(count, np.iinfo(np.int64).max)
    whole_ns, calls = np.zeros((2, count), np.int64)
    places = nested.outer_places
    starts[places], whole_ns[places], calls[places] = own.start_ns, own.own_ns, 1
    for tally in tallies:
        keys, at = tally.rows
        firsts, times_ns = tally.on_device or (tally.first[at], np.diff(tally.total)[at])
        rows = [row for row, key in enumerate(keys) if key]
        places = [nested.places[key] for key in keys if key]
        starts[places] = np.minimum(starts[places], firsts[rows])
        whole_ns[places] += times_ns[rows]
        calls[places] += tally.runs
    parents, own_ns = np.array(nested.parents), whole_ns.copy()
    np.subtract.at(own_ns, parents[parents >= 0], whole_ns[parents >= 0])
    for owner, time_ns in planning_ns.items():
        own_ns[nested.places[owner]] -= time_ns
    for row in np.flatnonzero(calls == 0).tolist():  # a parent comes before its rows
        starts[row] = starts[parents[row]]
    return RowTimes(starts, own_ns, calls)
