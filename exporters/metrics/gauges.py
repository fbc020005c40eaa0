"""What each profiling service holds now, and the gauges that are read from that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ...pipe.model import Batch, Network, Process
from . import catalogue
from .catalogue import Family
from .plan_series import PlanSeries
from .table import Labels, Tables


@dataclass(slots=True)
class Source:
    """The current state of one profiling service. It is dropped when the service leaves."""

    process: Process
    networks: dict[int, Network] = field(default_factory=dict)
    plans: dict[int, PlanSeries] = field(default_factory=dict)
    in_flight: Mapping[int, int] | None = None
    levels: dict[Labels, float] = field(default_factory=dict)

    def forget_ended(self, batch: Batch) -> None:
        """Drop the plans that the batch retires, and the networks that it unloads."""
        for plan in batch.retired:
            self.plans.pop(plan.guid, None)
        for network in batch.unloaded:
            self.networks.pop(network.guid, None)
            self.plans = {
                guid: series
                for guid, series in self.plans.items()
                if series.plan.network.guid != network.guid
            }


def add_gauges(sources: Collection[Source], tables: Tables) -> None:
    """Add the services' current state to the gauges in `tables`."""
    instances = {each.process.instance or each.process.runtime_id for each in sources}
    tables[catalogue.PROCESSES].set((), len(instances))
    for source in sources:
        process = source.process
        for guid, network in source.networks.items():
            labels = (process.service, network.name)
            tables[catalogue.LOADED].add(labels, 1)
            if source.in_flight is not None:
                tables[catalogue.IN_FLIGHT].add(labels, source.in_flight.get(guid, 0))
        # A pid is not enough: each container has a pid 1, and a process may have many services.
        for counter, value in source.levels.items():
            tables[catalogue.PIPE_LEVEL].set(
                (*counter, str(process.pid), process.runtime_id), value
            )
        _add_plans(source, tables)


def _add_plans(source: Source, tables: Tables) -> None:
    # The plans of a network share its weights, and mostly repeat each other's fallbacks.
    shared: dict[tuple[int, Family, Labels], int] = {}
    for series in source.plans.values():
        network, service = series.plan.network, source.process.service
        tables[catalogue.PLANS].add((service, network.name), 1)
        amounts = {(catalogue.FALLBACK_LAYERS, key): n for key, n in series.fallbacks.items()}
        for memory in series.plan.memory:
            labels: Labels = (service, network.name, memory.backend)
            tables[catalogue.WORKING].add(labels, memory.working_bytes)
            amounts[catalogue.WEIGHTS, labels] = memory.weight_bytes
        for place, amount in amounts.items():
            key = (network.guid, *place)
            shared[key] = max(shared.get(key, 0), amount)
    for (_, family, labels), amount in shared.items():
        tables[family].add(labels, amount)
