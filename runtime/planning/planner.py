"""Makes a network's plans: over symbols where it can, and else for the very shapes."""

import logging
from collections.abc import Callable
from itertools import takewhile

from ..backends import Backend, WorkloadFactory
from ..backends.resizable import takes_symbols
from ..graph.sizes import NumberNeeded
from ..passes import OptimizedNetwork
from ..passes.assignment import BackendPreference
from ..passes.source_nodes import join_source_nodes
from ..stopwatch import timed
from .plan import ExecutionPlan, compile_plan
from .sizes import InputShapes, PlanSizes
from .specialise import specialise

log = logging.getLogger(__name__)


class Planner:
    """Plans one graph. One thread uses it at a time."""

    def __init__(
        self,
        optimized: OptimizedNetwork,
        preference: BackendPreference,
        factory_of: Callable[[Backend], WorkloadFactory],
    ) -> None:
        self._optimized, self._preference, self._factory_of = optimized, preference, factory_of
        leading = takewhile(lambda x: x[1] is not None or takes_symbols(x[0]), preference.backends)
        self._symbolic = BackendPreference(tuple(leading))
        """The backends up to the first that must be asked about each shape."""
        self._refused: set[tuple[bool, ...]] = set()
        """The patterns of free sizes that could not be planned over symbols."""

    def plan(self, shapes: InputShapes) -> ExecutionPlan:
        """A plan that admits these shapes. Raises ModelError if they do not suit the network."""
        if (sizes := self._free_sizes(shapes)) is None:
            return self.for_shapes(shapes)
        pattern = sizes.pattern
        try:
            return self._over_symbols(shapes, sizes)
        except Exception as error:
            plan = self.for_shapes(shapes)  # it raises if the fault was with the shapes
            name = self._optimized.graph.name
            log.info("%s is planned for each shape: %s", name, error, exc_info=True)
        self._refused.add(pattern)
        return plan

    def over_symbols(self, shapes: InputShapes) -> ExecutionPlan | None:
        """A plan that admits other shapes besides these; None if there is none."""
        sizes = self._free_sizes(shapes)
        try:
            return self._over_symbols(shapes, sizes) if sizes else None
        except Exception:
            return None

    def for_shapes(self, shapes: InputShapes, layer_by_layer: bool = False) -> ExecutionPlan:
        """A plan for these shapes alone."""
        graph = self._optimized.graph
        with timed("optimising"):
            placements, tensors = specialise(self._optimized, self._preference, shapes)
            placements = join_source_nodes(graph, placements, tensors)
        return compile_plan(graph, placements, tensors, self._factory_of, layer_by_layer)

    def _free_sizes(self, shapes: InputShapes) -> PlanSizes | None:
        """The symbols for these shapes; None if there are none, or if they would gain nothing."""
        if not any(backend.needs_static_shapes for backend in self._symbolic.available):
            return None
        sizes = PlanSizes(self._optimized.graph.inputs, shapes)
        return sizes if any(sizes.pattern) and sizes.pattern not in self._refused else None

    def _over_symbols(self, shapes: InputShapes, sizes: PlanSizes) -> ExecutionPlan:
        graph = self._optimized.graph
        with timed("optimising"):
            placements, tensors = specialise(self._optimized, self._symbolic, sizes.shapes, True)
            if sizes.simplify():
                placements, tensors = specialise(
                    self._optimized, self._symbolic, sizes.shapes, True
                )
            placements = join_source_nodes(graph, placements, tensors)
        plan = compile_plan(graph, placements, tensors, self._factory_of, sizes=sizes)
        sizes.seal()
        if not sizes.admits(shapes, sizes.new_registers()):
            raise NumberNeeded("a size is too large for 64 bits")
        return plan
