"""Splits a batch into parts that each fit a packet."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ...model import Batch, Column, Inferences
from .tables import PACKET_FIGURES, figures, timed_mask

PACKET_SAMPLES = 4096


def _figures_of(runs: Inferences) -> Column:
    rows, facts = len(runs.plan.workloads), len(runs.facts)
    return np.where(timed_mask(runs), figures(1, 1, rows, facts), figures(1, 0, rows, facts))


def split(
    batch: Batch, most: int = PACKET_FIGURES, weigh: Callable[[Inferences], Column] = _figures_of
) -> Iterator[Batch]:
    """Yield parts of at most `most` figures, or of one inference. `weigh` gives each one's figures.

    New structure and drops go with the first part, and endings with the last.
    """
    room = most = min(most, PACKET_FIGURES)
    largest = sum(
        figures(len(runs), len(runs), len(runs.plan.workloads), len(runs.facts))
        for runs in batch.inferences
    )
    if largest <= most and len(batch.counters) <= PACKET_SAMPLES:
        yield batch
        return
    parts: list[list[Inferences]] = [[]]
    for runs in batch.inferences:
        before, start = np.concatenate([[0], np.cumsum(weigh(runs))]), 0
        while start < len(runs):
            stop = int(before.searchsorted(before[start] + room, "right")) - 1
            if stop <= start and parts[-1]:
                parts.append([])
                room = most
                continue
            stop = max(stop, start + 1)
            parts[-1].append(runs.between(start, stop))
            room, start = room - int(before[stop] - before[start]), stop
    parts += [[] for _ in range(len(parts) * PACKET_SAMPLES, len(batch.counters), PACKET_SAMPLES)]
    position = batch.position
    for index, blocks in enumerate(parts):
        counters = batch.counters[index * PACKET_SAMPLES : (index + 1) * PACKET_SAMPLES]
        part = replace(batch, inferences=tuple(blocks), counters=counters, position=position)
        if index > 0:
            part = replace(part, networks=(), plans=(), dropped={}, telemetry_cpu_ns=None)
        if index < len(parts) - 1:
            part = replace(part, retired=(), unloaded=(), last=False)
        if position is not None:
            position += part.inference_count + sum(part.dropped.values())
        yield part
