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
from .description import NetworkDescriber
from .plan import ExecutionPlan, compile_plan
from .specialise import InputShapes, specialise


@dataclass(eq=False)
class CachedPlan:
    """A plan with its description."""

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
        self._evicted: list[tuple[weakref.ref[CachedPlan], model.Plan]] = []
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
        """Build, cache and report the plan for these shapes, unless it is cached already."""
        with delaying_forks(), self._lock:
            if shapes not in self._plans:
                start_ns = now_ns()
                placements, tensors = specialise(self._optimized, self._preference, shapes)
                placements = join_source_nodes(self._optimized.graph, placements, tensors)
                plan = compile_plan(self._optimized.graph, placements, tensors, self._factory)
                described = self._describer.plan(plan, shapes, now_ns() - start_ns, self._factories)
                self._evict()
                self._plans[shapes] = CachedPlan(shapes, plan, described, last_used=start_ns)
                if self._announced:
                    self._service.report_plan(described)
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

    def announce(self, load_ns: int) -> None:
        """Report the network and its plans for the first time, once the load has succeeded."""
        self._describer.loaded(load_ns)
        for cached in self._plans.values():
            cached.described = replace(cached.described, network=self._describer.network)
        self._announced = True
        self.report(self._service)

    def report(self, service: ProfilingService) -> None:
        service.report_network(self._describer.network)
        for cached in list(self._plans.values()):
            service.report_plan(cached.described)

    def close(self) -> None:
        """Drop the plans, report the unload and close the factories. Nothing may be running."""
        with self._lock:
            self._plans.clear()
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

    def _evict(self) -> None:
        """Evict the least recently used plan if the cache is full, and retire unused evictees."""
        if len(self._plans) >= self._capacity:
            oldest = self._plans.pop(min(self._plans.values(), key=lambda x: x.last_used).shapes)
            oldest.evicted = True
            self._evicted.append((weakref.ref(oldest), oldest.described))
            del oldest
        # A working memory may still be running an evicted plan; it is retired once none holds it.
        gone = [entry for entry in self._evicted if entry[0]() is None]
        for entry in gone:
            self._evicted.remove(entry)
            self._service.retire_plan(entry[1])

    def _reset_locks(self) -> None:
        self._lock = threading.Lock()
