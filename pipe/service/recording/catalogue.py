"""Which networks and plans are loaded. Any thread reports a change; the pump applies it."""

import weakref
from array import array
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ...model import Network, Plan
from .records import Layout
from .ring import NEXT_SEQUENCE, RUNNING, PlanRecords

MAX_ENDED_GUIDS = 4096


@dataclass(frozen=True, slots=True)
class LoadedStructure:
    """Networks and plans, by GUID."""

    networks: Mapping[int, Network] = field(default_factory=dict)
    plans: Mapping[int, Plan] = field(default_factory=dict)


class Catalogue:
    """Tracks the loaded networks and plans, and each plan's records.

    Reports are idempotent, and one that races with an unload does not undo it.
    """

    def __init__(self) -> None:
        self.live = LoadedStructure()
        self._changes: deque[tuple[Network | Plan, bool]] = deque()
        self._ended: dict[int, None] = {}
        self._records: weakref.WeakValueDictionary[tuple[int, Layout], PlanRecords]
        self._records = weakref.WeakValueDictionary()
        self._network_counts: dict[int, array[int]] = {}

    def add(self, item: Network | Plan) -> None:
        self._changes.append((item, True))

    def remove(self, item: Network | Plan) -> None:
        self._changes.append((item, False))

    def records_of(self, plan: Plan, layout: Layout) -> PlanRecords:
        """The `PlanRecords` that all like recorders of a plan share, created on first use."""
        counts = self.counts_of(plan.network)
        return self._records.setdefault((plan.guid, layout), PlanRecords(plan, layout, counts))

    def counts_of(self, network: Network) -> "array[int]":
        """A network's NEXT_SEQUENCE and RUNNING, created on first use."""
        return self._network_counts.setdefault(network.guid, array("q", [0, 0]))

    def in_flight(self) -> dict[int, int]:
        """How many inferences are running now, by network GUID."""
        counts = self._network_counts
        return {guid: counts[guid][RUNNING] if guid in counts else 0 for guid in self.live.networks}

    def update(self) -> LoadedStructure:
        """Bring `live` up to date. Returns what was added, even if it has gone again."""
        if not self._changes:
            return LoadedStructure()
        networks, plans = dict(self.live.networks), dict(self.live.plans)
        new_networks, new_plans = {}, {}
        for _ in range(len(self._changes)):
            item, present = self._changes.popleft()
            network = item.network if isinstance(item, Plan) else item
            if not present:
                self._end(item, networks, plans)
            elif item.guid not in self._ended and network.guid not in self._ended:
                new_networks[network.guid] = networks.setdefault(network.guid, network)
                if isinstance(item, Plan):
                    new_plans[item.guid] = plans.setdefault(item.guid, item)
        self.live = LoadedStructure(networks, plans)
        return LoadedStructure(new_networks, new_plans)

    def live_with(self, running: Iterable[Plan]) -> LoadedStructure:
        """Add to `live` any of these plans that ran without being reported, and return it."""
        for plan in running:
            ended = plan.guid in self._ended or plan.network.guid in self._ended
            if plan.guid not in self.live.plans and not ended:
                networks = {plan.network.guid: plan.network, **self.live.networks}
                self.live = LoadedStructure(networks, {**self.live.plans, plan.guid: plan})
        return self.live

    def _end(
        self, item: Network | Plan, networks: dict[int, Network], plans: dict[int, Plan]
    ) -> None:
        if isinstance(item, Plan):
            plans.pop(item.guid, None)
        else:
            networks.pop(item.guid, None)
            self._network_counts.pop(item.guid, None)
            for plan in [plan for plan in plans.values() if plan.network.guid == item.guid]:
                del plans[plan.guid]
        self._ended[item.guid] = None
        if len(self._ended) > MAX_ENDED_GUIDS:
            del self._ended[next(iter(self._ended))]

    def forget_inferences(self) -> None:
        """Discard all records and restart the sequence numbers, in a forked child."""
        for reference in self._records.valuerefs():
            if (records := reference()) is not None:
                records.clear()
        for counts in self._network_counts.values():
            counts[NEXT_SEQUENCE] = counts[RUNNING] = 0
