"""Splits a history into ranges of comparable inferences, and normalises their input shapes."""

from dataclasses import dataclass

import numpy as np

from .samples import Floats, Samples
from .setups import Row

_MAX_REPLICAS = 256


@dataclass(frozen=True, slots=True)
class NormalisedSamples:
    """Samples of one build, with times scaled as if all had the commonest input shape."""

    samples: Samples
    rows: tuple[Row, ...]
    layer_ns: Floats
    run_ns: Floats

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, which: slice | np.ndarray) -> "NormalisedSamples":
        return NormalisedSamples(
            self.samples[which], self.rows, self.layer_ns[which], self.run_ns[which]
        )


def normalise(samples: Samples) -> NormalisedSamples:
    """Scale each shape's times so that its baseline equals that of the commonest shape."""
    whole_ns = samples.run_ns().astype(np.float32)
    times_ns = np.column_stack([samples.layer_ns(), whole_ns])
    times_ns.clip(1, out=times_ns)
    main, *others = samples.groups("shape").values()
    main_ns = baseline_medians(times_ns[main])
    for mine in others:
        times_ns[mine] *= main_ns / baseline_medians(times_ns[mine])
    return NormalisedSamples(samples, samples.shape.rows(), times_ns[:, :-1], times_ns[:, -1])


def with_repeated_shapes(samples: Samples) -> Samples:
    """Return the samples that have another of their shape. A lone one is its own baseline."""
    _, shape, counts = np.unique(samples.column("shape"), return_inverse=True, return_counts=True)
    return samples[counts[shape] > 1]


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


def split_by_shapes(samples: Samples) -> list[Samples]:
    """Split samples at each point after which no earlier shape occurs again."""
    _, shape = np.unique(samples.column("shape"), return_inverse=True)
    last = np.zeros(shape.max() + 1, np.int64)
    np.maximum.at(last, shape, np.arange(len(samples)))
    (ends,) = np.nonzero(np.maximum.accumulate(last[shape]) == np.arange(len(samples)))
    stops = (ends + 1).tolist()
    return [samples[first:stop] for first, stop in zip([0, *stops], stops, strict=False)]


def baseline_medians(times_ns: Floats) -> Floats:
    """Return each column's median over its earliest third, which a later change does not affect."""
    typical_ns: Floats = np.median(times_ns[: max(len(times_ns) // 3, 3)], axis=0)
    return typical_ns
