"""Removes replayed inferences and counts gaps, across all the connections of a process."""

from dataclasses import dataclass, field, replace

from ..model import Batch

MAX_TRACKED_PROCESSES = 4096


@dataclass(slots=True)
class _Progress:
    """How much of one process's inferences and counters has been delivered."""

    position: int
    counters_ns: int = -1
    counters_from: object = None
    connections: dict[object, bool] = field(default_factory=dict)
    """Those that are open, and whether each has carried counters."""


class Deduplicator:
    """Tracks each process's position in its stream, so that every inference counts once.

    A process may be connected twice: on two addresses, or before one connection is seen to be dead.
    """

    def __init__(self) -> None:
        self.replayed = 0
        self._processes: dict[str, _Progress] = {}

    def deduplicate(self, connection: object, batch: Batch) -> Batch:
        """The batch without what was already delivered, and with any gap counted as dropped."""
        key = batch.process.runtime_id
        if batch.position is None and key not in self._processes:
            return batch  # standard packets carry no position
        progress = self._processes.pop(key, _Progress(batch.position or 0))
        self._processes[key] = progress  # now the most recent
        if len(self._processes) > MAX_TRACKED_PROCESSES:
            del self._processes[next(iter(self._processes))]
        progress.connections.setdefault(connection, False)
        batch = self._new_inferences(progress, _new_counters(progress, connection, batch))
        if batch.last:
            del progress.connections[connection]
            progress.counters_from = None
        return replace(batch, last=False) if batch.last and progress.connections else batch

    def _new_inferences(self, progress: _Progress, batch: Batch) -> Batch:
        if (start := batch.position) is None:
            return batch
        expected, first = progress.position, start + sum(batch.dropped.values())
        progress.position = max(expected, first + batch.inference_count)
        if expected == start:
            return batch
        if expected < start:
            dropped = {**batch.dropped, "connection": start - expected}
            return replace(batch, dropped=dropped, position=expected)
        fresh, known = [], max(expected - first, 0)
        self.replayed += min(known, batch.inference_count)
        for block in batch.inferences:
            if known < len(block):
                fresh.append(block.between(known, len(block)))
            known = max(known - len(block), 0)
        dropped = {"connection": first - expected} if first > expected else {}
        return replace(batch, inferences=tuple(fresh), dropped=dropped, position=expected)


def _new_counters(progress: _Progress, connection: object, batch: Batch) -> Batch:
    """The batch, without its counter samples if another connection has delivered them.

    Connections carry the same readings, except that each one's first holds the totals so far.
    """
    if not batch.counters:
        return batch
    joining = not progress.connections[connection] and any(progress.connections.values())
    progress.connections[connection] = True
    time_ns = batch.counters[0].time_ns
    if joining or (time_ns <= progress.counters_ns and progress.counters_from is not connection):
        return replace(batch, counters=())
    progress.counters_ns, progress.counters_from = time_ns, connection
    return batch
