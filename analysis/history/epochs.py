"""Splits a history into replicas, and each replica into epochs of one model and configuration."""

from itertools import pairwise

import numpy as np

from .samples import Samples

_MAX_REPLICAS = 256


def split_by_replica(samples: Samples) -> list[Samples]:
    """Split samples into replicas, so that each worker of a pool is compared with its own past.

    Sources that follow one another, as across a restart, are one replica. Concurrent ones are not.
    """
    if not len(samples):
        return []
    time_ns = samples.column("time_ns")
    firsts = np.flatnonzero(np.diff(samples.column("source"), prepend=-1))
    stops = np.append(firsts[1:], len(samples))
    spans = sorted(np.column_stack([time_ns[firsts], time_ns[stops - 1], firsts, stops]).tolist())
    members: list[list[np.ndarray]] = []
    latest: list[tuple[int, int]] = []
    for start_ns, end_ns, first, stop in spans:
        # A rolling restart overlaps a little.
        free = [
            replica
            for replica, (began_ns, ended_ns) in enumerate(latest)
            if ended_ns - start_ns <= min(ended_ns - began_ns, end_ns - start_ns) / 4
        ]
        if free:
            replica = max(free, key=lambda replica: latest[replica][1])
            members[replica].append(np.arange(first, stop))
            latest[replica] = start_ns, end_ns
        elif len(members) < _MAX_REPLICAS:
            members.append([np.arange(first, stop)])
            latest.append((start_ns, end_ns))
    return [samples[np.concatenate(parts)] for parts in members]


def split_by_epoch(replica: Samples) -> list[Samples]:
    """Split a replica wherever its model, its backends or its configuration were replaced.

    A plain restart begins no epoch. Neither do plans with other rows that take turns with the old.
    """
    starts = np.flatnonzero(np.diff(replica.column("source"), prepend=-1)).tolist()
    cuts: list[int] = []
    previous: Samples | None = None
    for first, stop in pairwise([*starts, len(replica)]):
        source = replica[first:stop]
        (timed,) = np.nonzero(~source.column("untimed"))
        runs = np.split(timed, _replacements(source.builds()[timed]))
        if previous is None or not _continues(previous, source[runs[0]] or source):
            cuts.append(first)
        cuts += [first + int(run[0]) for run in runs[1:]]
        previous = source[runs[-1]] or source
    return [replica[first:stop] for first, stop in pairwise([*cuts, len(replica)])]


def _continues(old: Samples, new: Samples) -> bool:
    """Whether a restart kept the configuration, the build, and the work for the same input."""
    if old.source_at(0).configuration != new.source_at(0).configuration:
        return False
    before, after = ([side.setups[i] for i in side.setup_ids()] for side in (old, new))
    known = {(setup.build, setup.input_shapes): setup for setup in before}
    same_work = all(known.get((x.build, x.input_shapes), x) == x for x in after)
    return same_work and not {x.build for x in before}.isdisjoint(x.build for x in after)


def _replacements(values: np.ndarray) -> np.ndarray:
    """Return each index from which no earlier value occurs again."""
    _, which = np.unique(values, return_inverse=True)
    last = np.zeros(len(values), np.int64)
    np.maximum.at(last, which, np.arange(len(values)))
    return np.flatnonzero(np.maximum.accumulate(last[which]) == np.arange(len(values)))[:-1] + 1
