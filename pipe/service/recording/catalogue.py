"""Which networks and plans are loaded. Any thread reports a change; the pump applies it."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ...model import Network, Plan
from .ring import PlanRecords

MAX_ENDED_GUIDS = 4096


@dataclass(frozen=True, slots=True)
class Loaded:
    """Networks and plans, by GUID."""

    networks: Mapping[int, Network] = field(default_factory=dict)
    plans: Mapping[int, Plan] = field(default_factory=dict)


class Catalogue:
    """Tracks the loaded networks and plans, and each plan's records.

    Reports are idempotent, and one that races with an unload does not undo it.
    """

    def __init__(self) -> None:
        self.live = Loaded()
        self._changes: deque[tuple[Network | Plan, bool]] = deque()
        self._ended: dict[int, None] = {}
        self._plan_records: weakref.WeakValueDictionary[int, PlanRecords] = (
            weakref.WeakValueDictionary()
        )
        self._sequences: dict[int, Iterator[int]] = {}

    def add(self, item: Network | Plan) -> None:
        self._changes.append((item, True))

    def remove(self, item: Network | Plan) -> None:
        self._changes.append((item, False))

    def records_of(self, plan: Plan) -> PlanRecords:
        """The `PlanRecords` that all recorders of a plan share, created on first use."""
        sequence = self._sequences.setdefault(plan.network.guid, itertools.count())
        return self._plan_records.setdefault(plan.guid, PlanRecords(plan, sequence))

    def _all_plan_records(self) -> list[PlanRecords]:
        found = (reference() for reference in self._plan_records.valuerefs())
        return [plan_records for plan_records in found if plan_records is not None]

    def in_flight(self) -> dict[int, int]:
        """How many inferences are running now, by network GUID."""
        counts = dict.fromkeys(self.live.networks, 0)
        for plan_records in self._all_plan_records():
            if plan_records.plan.network.guid in counts:
                counts[plan_records.plan.network.guid] += len(plan_records.running)
        return counts

    def update(self) -> Loaded:
        """Bring `live` up to date. Returns what was added, even if it has gone again."""
        if not self._changes:
            return Loaded()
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
        self.live = Loaded(networks, plans)
        return Loaded(new_networks, new_plans)

    def live_with(self, running: Iterable[Plan]) -> Loaded:
        """Add to `live` any of these plans that ran without being reported, and return it."""
        for plan in running:
            ended = plan.guid in self._ended or plan.network.guid in self._ended
            if plan.guid not in self.live.plans and not ended:
                networks = {plan.network.guid: plan.network, **self.live.networks}
                self.live = Loaded(networks, {**self.live.plans, plan.guid: plan})
        return self.live

    def _end(
        self, item: Network | Plan, networks: dict[int, Network], plans: dict[int, Plan]
    ) -> None:
        if isinstance(item, Plan):
            plans.pop(item.guid, None)
        else:
            networks.pop(item.guid, None)
            self._sequences.pop(item.guid, None)
            for plan in [plan for plan in plans.values() if plan.network.guid == item.guid]:
                del plans[plan.guid]
        self._ended[item.guid] = None
        if len(self._ended) > MAX_ENDED_GUIDS:
            del self._ended[next(iter(self._ended))]

    def forget_inferences(self) -> None:
        """Discard all records and restart the sequence numbers, in a forked child."""
        self._sequences = {}
        for plan_records in self._all_plan_records():
            plan_records.sequence = self._sequences.setdefault(
                plan_records.plan.network.guid, itertools.count()
            )
            plan_records.records.clear()
            plan_records.unresolved.clear()
            plan_records.running.clear()
