"""Makes a network's plans: over symbols where it can, and otherwise for fixed shapes."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import takewhile
from weakref import WeakKeyDictionary, WeakValueDictionary

from ...errors import ModelError, UnsupportedOperatorError
from ..backends import Backend, WorkloadFactory
from ..backends.resizable import takes_symbols
from ..graph import Tensors
from ..graph.sizes import NumberNeeded
from ..passes import OptimizedNetwork
from ..passes.assignment import BackendPreference, Placement
from ..stopwatch import timed
from .plan import ExecutionPlan, compile_plan
from .sequels import Postponed, Sequel, formulas_for, identity
from .sizes import InputShapes, PlanSizes
from .source_nodes import join_source_nodes
from .specialise import specialise

log = logging.getLogger(__name__)

MAX_SEQUELS = 32
"""A network is cut so many times at most. The layers after that learn their shapes as they run."""
MAX_FIXED_SEQUELS = 8
"""A sequel that cannot be planned over symbols is planned for so many shapes, and then for any."""


class Planner:
    """Plans one graph and its sequels. One thread uses it at a time."""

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
        self._static = [x.name for x in self._symbolic.available if x.needs_static_shapes]
        self._refused: set[tuple[Sequel | None, tuple[bool, ...]]] = set()
        """The patterns of free sizes that could not be planned over symbols."""
        self._sequels: WeakValueDictionary[Hashable, Sequel] = WeakValueDictionary()
        self._fixed_counts: WeakKeyDictionary[Sequel, int] = WeakKeyDictionary()

    def plan(self, shapes: InputShapes, start: Sequel | None = None) -> ExecutionPlan:
        """A plan that admits these shapes. Raises ModelError if they do not suit the network."""
        if start is not None and start.depth:
            return self._plan_sequel(shapes, start)
        if (sizes := self._free_sizes(shapes, start)) is None:
            return self.for_shapes(shapes, start)
        pattern = start, sizes.pattern
        try:
            return self._over_symbols(shapes, sizes, start)
        except Exception as error:
            plan = self.for_shapes(shapes, start)  # it raises if the fault was with the shapes
            self._log_refusal(error)
        self._refused.add(pattern)
        return plan

    def over_symbols(self, shapes: InputShapes, start: Sequel | None) -> ExecutionPlan | None:
        """A plan that admits other shapes besides these; None if there is none."""
        sizes = (
            PlanSizes(start.declared, shapes)
            if start and start.depth
            else self._free_sizes(shapes, start)
        )
        try:
            return self._over_symbols(shapes, sizes, start) if sizes else None
        except Exception:
            return None

    def for_shapes(self, shapes: InputShapes, start: Sequel | None = None) -> ExecutionPlan:
        """A plan for these shapes alone."""
        return self._compile(start, *self._specialise(start, shapes, False), None)

    def layer_by_layer(self, shapes: InputShapes) -> ExecutionPlan:
        """A plan for these shapes, with a stage for each layer and no sequel."""
        return self._whole(self._optimized, shapes, layer_by_layer=True)

    def _plan_sequel(self, shapes: InputShapes, start: Sequel) -> ExecutionPlan:
        """Plan a sequel over symbols, else for these shapes, else without knowing any shape.

        The data decided these shapes. So if they do not suit it, this raises no ModelError: the
        layer at fault fails as it runs, in an inference that is recorded.
        """
        try:
            return self._over_symbols(shapes, PlanSizes(start.declared, shapes), start)
        except Exception as error:
            if isinstance(error, UnsupportedOperatorError) or not isinstance(error, ModelError):
                self._log_refusal(error)
                self._fixed_counts[start] = self._fixed_counts.get(start, 0) + 1
                if self._fixed_counts[start] > MAX_FIXED_SEQUELS:
                    return self._for_any_shapes(shapes, start)
        try:
            return self.for_shapes(shapes, start)
        except ModelError:
            return self._whole(start.network, (None,) * len(shapes))

    def _for_any_shapes(self, shapes: InputShapes, start: Sequel) -> ExecutionPlan:
        """A plan whose layers learn their shapes as they run, and that admits other shapes too."""
        sizes = PlanSizes(start.declared, shapes)
        plan = self._whole(start.network, (None,) * len(shapes), sizes=sizes)
        sizes.seal()
        return plan

    def _free_sizes(self, shapes: InputShapes, start: Sequel | None) -> PlanSizes | None:
        """The symbols for these shapes; None if there are none, or if they would gain nothing."""
        if not self._static:
            return None
        sizes = PlanSizes(self._optimized.graph.inputs, shapes)
        return sizes if any(sizes.pattern) and (start, sizes.pattern) not in self._refused else None

    def _over_symbols(
        self, shapes: InputShapes, sizes: PlanSizes, start: Sequel | None = None
    ) -> ExecutionPlan:
        specialised = self._specialise(start, sizes.shapes, True)
        if sizes.simplify():
            specialised = self._specialise(start, sizes.shapes, True)
        plan = self._compile(start, *specialised, sizes)
        sizes.seal()
        if not sizes.admits(shapes, sizes.new_registers()):
            raise NumberNeeded("a size is too large for 64 bits")
        return plan

    @timed("optimising")
    def _specialise(
        self, start: Sequel | None, shapes: InputShapes, symbolic: bool
    ) -> tuple[Sequence[Placement], Tensors, Postponed]:
        network, shapes = start.given(shapes) if start else (self._optimized, shapes)
        postponed = Postponed(start.network if start else network, self._static)
        may_cut = self._static and (start is None or start.depth < MAX_SEQUELS)
        preference = self._symbolic if symbolic else self._preference
        found = specialise(network, preference, shapes, symbolic, postponed if may_cut else None)
        return *found, postponed

    def _compile(
        self,
        start: Sequel | None,
        placements: Sequence[Placement],
        tensors: Tensors,
        postponed: Postponed,
        sizes: PlanSizes | None,
    ) -> ExecutionPlan:
        graph, sequel = (start.network if start else self._optimized).graph, None
        with timed("optimising"):
            if postponed.layers:
                graph, sequel = postponed.split(tensors, start.depth + 1 if start else 1)
            placements = join_source_nodes(graph, placements, tensors)
        plan = compile_plan(graph, placements, tensors, self._factory_of, sizes=sizes)
        if sequel is None:
            return plan
        formulas = formulas_for(sequel, tensors, graph).items()
        return replace(
            plan,
            sequel=self._sequels.setdefault(identity(sequel), sequel),
            formula_registers={n: sizes.tape.block(x.flat) for n, x in formulas} if sizes else {},
        )

    def _whole(
        self,
        network: OptimizedNetwork,
        shapes: InputShapes,
        layer_by_layer: bool = False,
        sizes: PlanSizes | None = None,
    ) -> ExecutionPlan:
        """A plan without a sequel. Layers that lack their shapes go to a backend that copes."""
        with timed("optimising"):
            placements, tensors = specialise(network, self._preference, shapes)
            placements = join_source_nodes(network.graph, placements, tensors)
        return compile_plan(
            network.graph, placements, tensors, self._factory_of, layer_by_layer, sizes
        )

    def _log_refusal(self, error: Exception) -> None:
        name = self._optimized.graph.name
        log.info("%s is planned for each shape: %s", name, error, exc_info=error)
