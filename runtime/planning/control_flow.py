"""The stage that runs control flow, and the plans of its subgraphs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from ...errors import BackendError
from ..backends import Runner, Segment, Stage, WorkloadFactory
from ..backends.interface import Stamps
from ..backends.layerwise import LayerwiseStage
from ..fork_barrier import delaying_forks
from ..passes.optimized import ControlFlowLayer, OptimizedNetwork
from .nested_rows import NestedRows, SubgraphPlan
from .sequels import Sequel
from .sizes import InputShapes

if TYPE_CHECKING:
    from .planner import Planner

MAX_SUBGRAPH_PLANS = 64
"""Of one subgraph and its sequels."""


class SubgraphPlans:
    """The latest plans of one subgraph. They are made as its inputs' shapes become known."""

    def __init__(self, planner: "Planner", lock: Callable[[], threading.Lock]) -> None:
        self._planner, self._lock = planner, lock
        self.plans: list[SubgraphPlan] = []

    def get(self, shapes: InputShapes, start: Sequel | None) -> SubgraphPlan:
        """A plan that admits these shapes. Raises ModelError if they do not suit the subgraph."""
        if (found := self._find(shapes, start)) is not None:
            return found
        with delaying_forks(), self._lock():
            if (found := self._find(shapes, start)) is None:
                found = SubgraphPlan(start, self._planner.plan(shapes, start), shapes)
                self.plans = [found, *self.plans[: MAX_SUBGRAPH_PLANS - 1]]
            return found

    def _find(self, shapes: InputShapes, start: Sequel | None) -> SubgraphPlan | None:
        return next((x for x in self.plans if x.start is start and x.admits(shapes)), None)


@dataclass(eq=False)
class ControlFlowFactory(WorkloadFactory):
    """Makes the control-flow stages of one network. All its plans share a subgraph's plans."""

    planner_of: Callable[[OptimizedNetwork], "Planner"]
    lock: Callable[[], threading.Lock]
    """Gives the lock under which the network's workload factories are used."""
    rows: NestedRows
    _plans: dict[OptimizedNetwork, SubgraphPlans] = field(default_factory=dict)

    def compile(self, segment: Segment) -> Stage:
        return ControlFlowStage(segment, self)

    def plans_of(self, subgraph: OptimizedNetwork) -> SubgraphPlans:
        if subgraph not in self._plans:
            self._plans.setdefault(subgraph, SubgraphPlans(self.planner_of(subgraph), self.lock))
        return self._plans[subgraph]

    def describe(self, owner: ControlFlowLayer, plan: SubgraphPlan) -> None:
        """Add the rows of a plan that is about to run inside `owner`."""
        with delaying_forks(), self.lock():
            self.rows.add(owner, plan)

    def close(self) -> None:
        self._plans.clear()


class ControlFlowStage(LayerwiseStage):
    """Consecutive control-flow layers. Its runner walks plans, and so is made by the executor."""

    def __init__(self, segment: Segment, factory: ControlFlowFactory) -> None:
        super().__init__(segment, [tuple] * len(segment.layers))
        self.layers = cast(tuple[ControlFlowLayer, ...], segment.layers)
        self.rows, self.factory = segment.layers, factory

    def create_runner(self, stamps: Stamps) -> Runner:
        raise BackendError("only an executor can run control flow")
