"""How far each process has been heard, across connections: it finds both gaps and replays."""

from dataclasses import dataclass, field, replace

from ..model import Batch

REMEMBERED_PROCESSES = 4096


@dataclass(slots=True)
class _Heard:
    position: int
    counters_ns: int = -1
    counters_from: object = None
    connections: dict[object, bool] = field(default_factory=dict)
    """Those that are open, and whether each has carried counters."""


class Deduplicator:
    """A process may be connected twice: on two addresses, or before one is seen to be dead."""

    def __init__(self) -> None:
        self.replayed = 0
        self._processes: dict[str, _Heard] = {}

    def admit(self, connection: object, batch: Batch) -> Batch:
        """The batch without what was already heard, and with any gap counted as a loss."""
        key = batch.process.runtime_id
        if batch.position is None and key not in self._processes:
            return batch  # standard packets say nothing of their place
        heard = self._processes.pop(key, _Heard(batch.position or 0))
        self._processes[key] = heard  # now the most recent
        if len(self._processes) > REMEMBERED_PROCESSES:
            del self._processes[next(iter(self._processes))]
        heard.connections.setdefault(connection, False)
        batch = self._new_inferences(heard, _new_counters(heard, connection, batch))
        if batch.last:
            del heard.connections[connection]
            heard.counters_from = None
        return replace(batch, last=False) if batch.last and heard.connections else batch

    def _new_inferences(self, heard: _Heard, batch: Batch) -> Batch:
        if (start := batch.position) is None:
            return batch
        expected, first = heard.position, start + sum(batch.dropped.values())
        heard.position = max(expected, first + batch.inference_count)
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


def _new_counters(heard: _Heard, connection: object, batch: Batch) -> Batch:
    """Connections carry the same readings, except that each one's first holds all so far."""
    if not batch.counters:
        return batch
    joining = not heard.connections[connection] and any(heard.connections.values())
    heard.connections[connection] = True
    time_ns = batch.counters[0].time_ns
    if joining or (time_ns <= heard.counters_ns and heard.counters_from is not connection):
        return replace(batch, counters=())
    heard.counters_ns, heard.counters_from = time_ns, connection
    return batch
