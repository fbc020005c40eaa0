"""The recent past, kept for a collector that connects late."""

from collections import deque

from ..recording.catalogue import LoadedStructure
from ..recording.pump import DrainResult
from .footprint import held_bytes


class Backlog:
    """Keeps the newest inferences that fit in `capacity_bytes`, and at least one drain of them."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes, self._used_bytes = capacity_bytes, 0
        self._drains: deque[tuple[DrainResult, int]] = deque()
        self._ran = LoadedStructure()
        """What has run here and was still loaded at the last drain."""

    def add(self, drained: DrainResult) -> None:
        """Keep a drain's inferences. It is charged for the descriptions that have ended since."""
        plans = {**self._ran.plans, **{x.plan.guid: x.plan for x in drained.inferences}}
        networks = {**self._ran.networks, **{x.network.guid: x.network for x in plans.values()}}
        ended_plans = [plans.pop(guid) for guid in plans.keys() - drained.live.plans.keys()]
        unloaded = [networks.pop(guid) for guid in networks.keys() - drained.live.networks.keys()]
        self._ran, nothing = LoadedStructure(networks, plans), LoadedStructure()
        kept = DrainResult(
            drained.anchor, drained.position, nothing, nothing, drained.inferences, drained.lost
        )
        self._drains.append((kept, size := held_bytes(kept.inferences, ended_plans, unloaded)))
        self._used_bytes += size
        while self._used_bytes > self._capacity_bytes and len(self._drains) > 1:
            self._used_bytes -= self._drains.popleft()[1]

    def take(self) -> list[DrainResult]:
        """Remove and return all that is kept, oldest first."""
        taken = [drained for drained, _ in self._drains]
        self._drains.clear()
        self._used_bytes, self._ran = 0, LoadedStructure()
        return taken
