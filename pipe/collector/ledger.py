"""How far each process has been heard, across connections: it finds both gaps and replays."""

from dataclasses import replace

from ..model import Batch

REMEMBERED_PROCESSES = 4096


class Ledger:
    def __init__(self) -> None:
        self.replayed = 0
        self._positions: dict[str, int] = {}

    def admit(self, batch: Batch) -> Batch:
        """The batch without the inferences already heard, and with any gap counted as a loss."""
        if batch.position is None:
            return batch
        key, start = batch.process.runtime_id, batch.position
        first = start + sum(batch.dropped.values())
        heard = self._positions.pop(key, start)
        self._positions[key] = max(heard, first + batch.inference_count)
        if len(self._positions) > REMEMBERED_PROCESSES:
            del self._positions[next(iter(self._positions))]
        if heard == start:
            return batch
        if heard < start:
            return replace(
                batch, dropped={**batch.dropped, "connection": start - heard}, position=heard
            )
        fresh, known = [], max(heard - first, 0)
        self.replayed += min(known, batch.inference_count)
        for block in batch.inferences:
            if known < len(block):
                fresh.append(block.between(known, len(block)))
            known = max(known - len(block), 0)
        dropped = {"connection": first - heard} if first > heard else {}
        return replace(batch, inferences=tuple(fresh), dropped=dropped, position=heard)
