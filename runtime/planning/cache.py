"""Builds a network's plans, one for each set of input shapes, and keeps the most recently used."""

import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...errors import BackendError, InputError, ModelError, UnsupportedOperatorError, one_line
from ...pipe import ProfilingService, model
from ...pipe.fork import restart_after_fork
from ...pipe.model import now_ns
from ..backends import Backend, WorkloadFactory
from ..fork_barrier import delaying_forks
from ..passes import OptimizedNetwork
from ..passes.assignment import BackendPreference
from ..passes.source_nodes import join_source_nodes
from ..stopwatch import Stopwatch, timed
from .description import NetworkDescriber
from .plan import ExecutionPlan, compile_plan
from .specialise import InputShapes, specialise


@dataclass(eq=False)
class CachedPlan:
    """A plan with its description, which other plans may share."""

    shapes: InputShapes
    plan: ExecutionPlan
    described: model.Plan
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The values, for these shapes, of the symbols of `described`."""
    debug_plan: ExecutionPlan | None = None
    last_used: int = 0
    evicted: bool = False


class PlanCache:
    """An LRU cache of one network's plans.

    It owns the workload factories, so that weights are packed once for all plans.
    """

    def __init__(
        self,
        network_id: int,
        optimized: OptimizedNetwork,
        preference: BackendPreference,
        describer: NetworkDescriber,
        service: ProfilingService,
        capacity: int,
    ) -> None:
        self._id, self._optimized, self._preference = network_id, optimized, preference
        self._describer, self._service, self._capacity = describer, service, capacity
        self._factories: dict[Backend, WorkloadFactory] = {}
        self._plans: dict[InputShapes, CachedPlan] = {}
        self._in_use: weakref.WeakSet[CachedPlan] = weakref.WeakSet()
        """The cached plans, and the evicted ones that a working memory may still run."""
        self._described: dict[int, model.Plan] = {}
        """The descriptions that have not been retired, by GUID."""
        self._lock = threading.Lock()
        self._announced = False
        restart_after_fork(self._reset_locks)

    def get(self, shapes: InputShapes) -> CachedPlan:
        """The plan for these input shapes, built if need be. Raises InputError for bad shapes."""
        if cached := self._plans.get(shapes):  # no wait while another shape is being prepared
            return cached
        try:
            return self.prepare(shapes)
        except UnsupportedOperatorError:
            raise
        except ModelError as error:
            inputs = zip(self._optimized.graph.inputs, shapes, strict=True)
            given = ", ".join(f"{x.name} {list(shape)}" for x, shape in inputs if shape is not None)
            raise InputError(f"the model cannot run on {given}: {error}") from error

    def prepare(self, shapes: InputShapes) -> CachedPlan:
        """Build, cache and describe the plan for these shapes, unless it is cached already."""
        with delaying_forks(), self._lock:
            if shapes not in self._plans:
                self._add(shapes)
            return self._plans[shapes]

    def for_debugging(self, cached: CachedPlan) -> ExecutionPlan:
        """A variant of the plan with one stage for each layer, for the debug callback."""
        with delaying_forks(), self._lock:
            if cached.debug_plan is None:
                placements, tensors = list(cached.plan.placements.values()), cached.plan.tensors
                cached.debug_plan = compile_plan(
                    self._optimized.graph, placements, tensors, self._factory, layer_by_layer=True
                )
            return cached.debug_plan

    def announce(self, preparation: model.Preparation) -> None:
        """Report the network and its plans for the first time, once the load has succeeded."""
        self._describer.loaded(preparation)
        for cached in self._plans.values():
            cached.described = replace(cached.described, network=self._describer.network)
            self._described[cached.described.guid] = cached.described
        self._announced = True
        self.report(self._service)

    def report(self, service: ProfilingService) -> None:
        service.report_network(self._describer.network)
        for described in list(self._described.values()):
            service.report_plan(described)

    def close(self) -> None:
        """Drop the plans, report the unload and close the factories. Nothing may be running."""
        with self._lock:
            self._plans.clear()
            self._described.clear()
            factories, self._factories = self._factories, {}
        if self._announced:
            self._service.report_unload(self._describer.network)
        failures = []
        for backend, factory in factories.items():
            try:
                factory.close()
            except Exception as error:
                failures.append(
                    f"{backend.name} failed to free network {self._id}: {one_line(error)}"
                )
        if failures:
            raise BackendError("; ".join(failures))

    def _factory(self, backend: Backend) -> WorkloadFactory:
        if backend not in self._factories:
            self._factories[backend] = backend.create_workload_factory(self._id)
        return self._factories[backend]

    def _add(self, shapes: InputShapes) -> None:
        graph, start_ns = self._optimized.graph, now_ns()
        with Stopwatch() as watch:
            with timed("optimising"):
                placements, tensors = specialise(self._optimized, self._preference, shapes)
                placements = join_source_nodes(graph, placements, tensors)
            plan = compile_plan(graph, placements, tensors, self._factory)
            described, sizes = self._describer.plan(plan, shapes, watch.read(), self._factories)
        if len(self._plans) >= self._capacity:
            oldest = min(self._plans, key=lambda key: self._plans[key].last_used)
            self._plans.pop(oldest).evicted = True
        cached = CachedPlan(shapes, plan, described, sizes, last_used=start_ns)
        self._in_use.add(cached)
        self._retire_unused()
        if self._announced and described.guid not in self._described:
            self._described[described.guid] = described
            self._service.report_plan(described)
        self._plans[shapes] = cached

    def _retire_unused(self) -> None:
        """Retire the descriptions that no plan has, and that no new plan will be given."""
        needed = {cached.described.guid for cached in self._in_use}
        needed.update(described.guid for described in self._describer.latest_plans())
        for guid in self._described.keys() - needed:
            self._service.retire_plan(self._described.pop(guid))

    def _reset_locks(self) -> None:
        self._lock = threading.Lock()
