"""Keeps a network's most recently used plans, and reports their descriptions."""

import operator
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ...errors import BackendError, InputError, ModelError, UnsupportedOperatorError, one_line
from ...pipe import ProfilingService, model
from ...pipe.fork import restart_after_fork
from ...pipe.model import now_ns
from ..backends import Backend, WorkloadFactory
from ..backends.control_flow import RUNTIME
from ..backends.resizable import room_for
from ..fork_barrier import delaying_forks
from ..graph.sizes import example
from ..passes import OptimizedNetwork
from ..passes.assignment import BackendPreference
from ..stopwatch import Stopwatch
from .choices import Choices
from .control_flow import ControlFlowFactory
from .description import NetworkDescriber, with_weights_of
from .nested_rows import NestedPlan, NestedRows
from .plan import ExecutionPlan
from .planner import Planner
from .routes import joined
from .sequels import Sequel
from .sizes import InputShapes

PlanKey = tuple[Sequel | None, InputShapes]


@dataclass(eq=False)
class CachedRoute:
    """The description of a plan followed by some sequels."""

    described: model.Plan


@dataclass(eq=False)
class CachedPlan:
    """A plan with its description, which other plans may share."""

    start: Sequel | None
    """The part of the network that it runs, unless it starts at the inputs."""
    shapes: InputShapes
    """Those from which it was made."""
    plan: ExecutionPlan
    described: model.Plan
    rooms: tuple[int, ...]
    """The working bytes that the description allows each stage."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """For fixed shapes, the values of the symbols of `described`."""
    size_registers: slice = field(default_factory=lambda: slice(None))
    """Over symbols, the registers with those values."""
    last_used: int = 0
    evicted: bool = False

    @property
    def key(self) -> PlanKey:
        return self.start, self.shapes

    @property
    def depth(self) -> int:
        """How many plans run before it in an inference. The cache's capacity is for each depth."""
        return self.start.depth if self.start else 0

    @property
    def is_whole(self) -> bool:
        """Whether it is all of an inference. If not, only its routes' descriptions are reported."""
        return not self.depth and self.plan.sequel is None

    def rooms_for(self, shapes: InputShapes) -> tuple[int, ...] | None:
        """What `rooms` must be for these shapes; None if the plan does not admit them."""
        if (sizes := self.plan.sizes) is None:
            return self.rooms if shapes == self.shapes else None
        if not sizes.admits(shapes, registers := sizes.new_registers()):
            return None
        needed = registers[self.plan.working_registers]
        if all(map(operator.le, needed, self.rooms)):
            return self.rooms
        return tuple(map(max, map(room_for, needed), self.rooms))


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
        self._id, self._optimized = network_id, optimized
        self._describer, self._service, self._capacity = describer, service, capacity
        self._factories: dict[Backend, WorkloadFactory] = {}
        self.choices = Choices(optimized)
        self._nested_rows = rows = NestedRows(describer.layer, service.new_guid)
        this = weakref.proxy(self)  # a cycle would keep the weights until a garbage collection
        planner_of = partial(
            Planner, preference=preference, factory_of=lambda x: this._factory_of(x)
        )
        self._control_flow = ControlFlowFactory(planner_of, lambda: this._lock, rows)
        self._planner = planner_of(optimized)
        self._nested: dict[int, list[NestedPlan]] = {}
        """For a description with control flow, by its GUID, those that add the rows inside."""
        self._plans: dict[PlanKey, CachedPlan] = {}
        self._routes: weakref.WeakValueDictionary[tuple[int, ...], CachedRoute]
        self._routes = weakref.WeakValueDictionary()
        self._in_use: weakref.WeakSet[CachedPlan | CachedRoute] = weakref.WeakSet()
        """The cached plans, and the evicted ones that a working memory may still run."""
        self._described: dict[int, model.Plan] = {}
        """The descriptions that have not been retired, by GUID."""
        self._lock = threading.Lock()
        self._announced = False
        restart_after_fork(self._reset_locks)

    def get(self, shapes: InputShapes, start: Sequel | None = None) -> CachedPlan:
        """The plan for these input shapes, built if need be. Raises InputError for bad shapes."""
        cached, rooms = self._find(shapes, start)
        if cached and rooms == cached.rooms:  # no wait while another shape is being prepared
            return cached
        if start is not None and start.depth:
            return self.prepare(shapes, start)
        try:
            return self.prepare(shapes, start)
        except UnsupportedOperatorError:
            raise
        except ModelError as error:
            inputs = zip(self._optimized.graph.inputs, shapes, strict=True)
            given = ", ".join(f"{x.name} {list(shape)}" for x, shape in inputs if shape is not None)
            raise InputError(f"the model cannot run on {given}: {error}") from error

    def prepare(self, shapes: InputShapes, start: Sequel | None = None) -> CachedPlan:
        """Build, cache and describe a plan for these shapes, unless one is cached already."""
        with delaying_forks(), self._lock, Stopwatch() as watch:
            cached, rooms = self._find(shapes, start)
            if cached is None:
                return self._add(start, shapes, self._planner.plan(shapes, start), watch)
            if rooms == cached.rooms:
                return cached
            described = self._describer.with_rooms(
                cached.described, cached.plan, rooms, self._factories
            )
            return self._keep(replace(cached, described=described, rooms=rooms))

    def prepare_over_symbols(
        self, shapes: InputShapes, start: Sequel | None
    ) -> ExecutionPlan | None:
        """Build, cache and describe a plan over symbols for new shapes, if there is one."""
        with delaying_forks(), self._lock, Stopwatch() as watch:
            is_new = self._find(shapes, start)[0] is None
            if is_new and (plan := self._planner.over_symbols(shapes, start)):
                return self._add(start, shapes, plan, watch).plan
            return None

    def route(self, legs: Sequence[CachedPlan]) -> CachedRoute:
        """The description of these plans run in turn. It is reported for as long as it is held."""
        key = tuple(leg.described.guid for leg in legs)
        with delaying_forks(), self._lock:
            if (found := self._routes.get(key)) is None:
                described = joined([leg.described for leg in legs], self._service.new_guid)
                found = self._routes[key] = CachedRoute(described)
                self._publish(found)
            return found

    def with_nested_rows(self, outer: model.Plan) -> NestedPlan:
        """A description, with all the rows that have so far run inside its control flow."""
        known = self._nested.get(outer.guid)
        if known and known[-1].version == self._nested_rows.version:
            return known[-1]
        with delaying_forks(), self._lock:
            memory = with_weights_of(self._factories, outer.memory)
            nested = self._nested_rows.nest_in(replace(outer, memory=memory))
            self._nested.setdefault(outer.guid, []).append(nested)
            self._described[nested.described.guid] = nested.described
            self._service.report_plan(nested.described)
            return nested

    def for_debugging(self, shapes: InputShapes) -> ExecutionPlan:
        """A plan with one stage for each layer, for the debug callback."""
        with delaying_forks(), self._lock:
            return self._planner.layer_by_layer(shapes)

    def announce(self, preparation: model.Preparation) -> None:
        """Report the network and its plans for the first time, once the load has succeeded."""
        self._describer.loaded(preparation)
        for cached in self._plans.values():
            cached.described = replace(cached.described, network=self._describer.network)
            if cached.is_whole:
                self._described[cached.described.guid] = cached.described
        self._announced = True
        self.report(self._service)

    def report(self, service: ProfilingService) -> None:
        service.report_network(self._describer.network)
        for described in list(self._described.values()):
            service.report_plan(described)

    def reset_variables(self) -> None:
        for factory in list(self._factories.values()):
            factory._reset_variables()

    def close(self) -> None:
        """Drop the plans, report the unload and close the factories. Nothing may be running."""
        with self._lock:
            self._plans.clear()
            self._control_flow.close()
            self._described.clear()
            factories = dict(self._factories)
            self._factories.clear()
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

    def _find(
        self, shapes: InputShapes, start: Sequel | None
    ) -> tuple[CachedPlan | None, tuple[int, ...]]:
        """The newest plan that admits these shapes, and the rooms that they need."""
        exact = self._plans.get((start, shapes))
        for cached in [exact] if exact else list(self._plans.values())[::-1]:
            if cached.start is start and (rooms := cached.rooms_for(shapes)) is not None:
                return cached, rooms
        return None, ()

    def _add(
        self, start: Sequel | None, shapes: InputShapes, plan: ExecutionPlan, watch: Stopwatch
    ) -> CachedPlan:
        rooms = tuple(example(planned.stage.working_bytes) for planned in plan.stages)
        if plan.sizes is None and start is not None and start.depth:
            described, _ = self._describer.over_symbols(plan, rooms, watch.read(), self._factories)
            return self._keep(CachedPlan(start, shapes, plan, described, rooms))
        if plan.sizes is None:
            described, sizes = self._describer.plan(plan, shapes, watch.read(), self._factories)
            return self._keep(CachedPlan(start, shapes, plan, described, rooms, sizes))
        rooms = tuple(map(room_for, rooms))
        described, values = self._describer.over_symbols(plan, rooms, watch.read(), self._factories)
        block = plan.sizes.tape.block(values)
        return self._keep(CachedPlan(start, shapes, plan, described, rooms, size_registers=block))

    def _keep(self, cached: CachedPlan) -> CachedPlan:
        """Cache a plan, in place of its earlier form or else of the least recently used."""
        rivals = [other for other in self._plans.values() if other.depth == cached.depth]
        if cached.key in self._plans:
            self._plans[cached.key].evicted = True
        elif len(rivals) >= self._capacity:
            self._plans.pop(min(rivals, key=lambda other: other.last_used).key).evicted = True
        cached.last_used = now_ns()
        if cached.is_whole:
            self._publish(cached)
        self._plans[cached.key] = cached
        return cached

    def _publish(self, holder: CachedPlan | CachedRoute) -> None:
        """Report a description, which is retired some time after its holder has gone."""
        self._in_use.add(holder)
        self._retire_unused()
        if self._announced and (described := holder.described).guid not in self._described:
            self._described[described.guid] = described
            self._service.report_plan(described)

    def _retire_unused(self) -> None:
        """Retire the descriptions that no plan has, and that no new plan will be given."""
        needed = {cached.described.guid for cached in self._in_use}
        needed.update(described.guid for described in self._describer.latest_plans())
        self._nested = {guid: x for guid, x in self._nested.items() if guid in needed}
        needed.update(x.described.guid for known in self._nested.values() for x in known)
        for guid in self._described.keys() - needed:
            self._service.retire_plan(self._described.pop(guid))

    def _reset_locks(self) -> None:
        self._lock = threading.Lock()

    def _factory_of(self, backend: Backend) -> WorkloadFactory:
        if backend is RUNTIME:
            return self._control_flow
        if backend not in self._factories:
            self._factories[backend] = backend.create_workload_factory(self._id)
        return self._factories[backend]
