"""Runs one subgraph in one working memory, and adds up the times of its rows."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

import numpy as np

from ....errors import ExecutionError, ModelError
from ....pipe.model import Column, now_ns
from ....pipe.service.recording.records import Layout
from ...backends.control_flow import RUNTIME
from ...backends.interruptible import INTERRUPTED
from ...graph.onnx_protos import tensor_of
from ...passes.optimized import ControlFlowLayer, OptimizedNetwork
from ...planning.control_flow import ControlFlowStage
from ...planning.nested_rows import RowKey, SubgraphPlan, row_keys
from ...planning.plan import ExecutionPlan
from ...planning.sequels import Sequel
from ...planning.sizes import InputShapes

if TYPE_CHECKING:
    from ..executor import Executor


class Rows(NamedTuple):
    """Which rows a subgraph's plan has, and where their stamps are."""

    keys: list[RowKey | None]
    starts: Any


@dataclass(eq=False, slots=True)
class Tally:
    """The runs of one subgraph's plan in one inference."""

    rows: Rows
    first: Column
    """The stamps of the first run."""
    total: Column
    """The sum of all runs' stamps. It may wrap around, and its differences are still right."""
    runs: int = 1
    on_device: tuple[Column, Column] | None = None
    """The rows' first starts and summed times, where a device measures them."""


@dataclass(eq=False)
class Nesting:
    """What all the executors inside one working memory share."""

    new_executor: Callable[[ExecutionPlan, "Nesting"], "Executor"]
    timed: bool = False
    stop: bool = False
    executors: "WeakSet[Executor]" = field(default_factory=WeakSet)
    tallies: dict[int, Tally] = field(default_factory=dict)
    planning_ns: dict[RowKey, int] = field(default_factory=dict)
    """The time that each control-flow row has spent making plans, in this inference."""

    def begin(self, timed: bool) -> None:
        """Start an inference. The pump may still hold the last one's tallies."""
        self.timed, self.tallies, self.planning_ns = timed, {}, {}

    def interrupt(self, stop: bool) -> None:
        if stop != self.stop:  # the executors inside pass the request back to this
            self.stop = stop
            for executor in self.executors.copy():
                executor.interrupt(stop)


class _Memory:
    """The working memory for one plan of a subgraph."""

    def __init__(self, planned: SubgraphPlan, nesting: Nesting) -> None:
        plan = planned.plan
        self.planned, self.executor = planned, nesting.new_executor(plan, nesting)
        nesting.executors.add(self.executor)
        self.registers = plan.sizes.new_registers() if plan.sizes else array("q")
        self.shapes = None if plan.sizes else planned.shapes
        """Those for which it is ready."""
        self.rows = Rows(row_keys(planned), Layout((), plan.row_groups).row_starts())

    def bind(self, shapes: InputShapes) -> bool:
        """Get ready for these shapes, if the plan admits them."""
        if (sizes := self.planned.plan.sizes) is not None:
            self.shapes = None
            if sizes.admits(shapes, self.registers):
                self.executor.resize(self.registers)
                self.shapes = shapes
        return shapes == self.shapes


class Subgraph:
    """One subgraph of a control-flow layer, with a working memory for each of its plans."""

    def __init__(
        self, stage: ControlFlowStage, layer: ControlFlowLayer, index: int, nesting: Nesting
    ) -> None:
        self._stage, self._layer, self._nesting = stage, layer, nesting
        self._optimized, self._owner = layer.subgraphs[index], (layer.name, RUNTIME.name)
        self._memories: list[_Memory] = []
        inputs = [] if isinstance(self._optimized, ModelError) else self._optimized.graph.inputs
        self._captures = [layer.captures.index(x.name) for x in inputs if x.name in layer.captures]
        self._types = [info.dtype for info in inputs]

    @property
    def _network(self) -> OptimizedNetwork:
        if isinstance(self._optimized, ModelError):
            raise ModelError(*self._optimized.args)
        return self._optimized

    @property
    def output_count(self) -> int:
        return len(self._network.graph.outputs)

    def empty_stack(self, position: int) -> Any:
        inferred = self._network.graph.outputs[position]
        declared = tensor_of(self._layer.attributes["body"].output[position].type)
        shape = declared.shape if declared.shape is not None else inferred.shape
        sizes = [size if isinstance(size, int) else 0 for size in shape or ()]
        return np.empty((0, *sizes), inferred.dtype or np.float32)

    def run(self, outer: Sequence[Any], *inputs: Any) -> list[Any]:
        values, sizes = [*inputs, *[outer[i] for i in self._captures]], []
        for slot, dtype in enumerate(self._types):
            if dtype is not None:  # native kernels trust the type and the order
                values[slot] = np.asarray(values[slot], dtype, "C")
            sizes.append(None if dtype is None else values[slot].shape)
        memory = self._ready_for(tuple(sizes), None)
        results = self._walk(memory, values)
        if memory.planned.plan.sequel is None:
            return results
        graph = self._network.graph
        found = {info.name: x for info, x in zip(graph.inputs, values, strict=True)}
        while (plan := memory.planned.plan).sequel is not None:
            found |= plan.left_for_sequel(results, memory.registers)
            values = [found[info.name] for info in plan.sequel.declared]
            memory = self._ready_for(plan.sequel.shapes_of(values), plan.sequel)
            results = self._walk(memory, values)
        found.update(zip(plan.output_names, results, strict=True))
        return [found[info.name] for info in graph.outputs]

    def _walk(self, memory: _Memory, values: list[Any]) -> list[Any]:
        nesting, executor = self._nesting, memory.executor
        if nesting.stop:
            raise ExecutionError(INTERRUPTED)
        if not nesting.timed:
            return executor.walk(values[:], False)
        executor.stamps[0] = now_ns()
        results = executor.walk(values[:], True)
        self._tally(memory)
        return results

    def _ready_for(self, shapes: InputShapes, start: Sequel | None) -> _Memory:
        """A memory that is ready for these shapes."""
        for memory in self._memories:
            if memory.shapes == shapes and memory.planned.start is start:
                return memory
        fitting = (x for x in self._memories if x.planned.start is start and x.bind(shapes))
        memory = next(fitting, None) or self._new_memory(shapes, start)
        if shapes != memory.planned.shapes and not memory.planned.has_run_others:
            memory.planned.has_run_others = True
            self._stage.factory.describe(self._layer, memory.planned)
        return memory

    def _new_memory(self, shapes: InputShapes, start: Sequel | None) -> _Memory:
        nesting, start_ns = self._nesting, now_ns()
        for info, shape in zip(() if start else self._network.graph.inputs, shapes, strict=False):
            if shape is not None and info.shape is not None and len(shape) != len(info.shape):
                raise ModelError(f"{info.name!r} has shape {shape}, not {len(info.shape)} axes")
        plans = self._stage.factory.plans_of(self._network)
        memory = _Memory(plans.get(shapes, start), nesting)
        memory.bind(shapes)
        self._memories = [memory, *(x for x in self._memories if x.planned in plans.plans)]
        self._stage.factory.describe(self._layer, memory.planned)
        spent_ns = nesting.planning_ns.get(self._owner, 0) + now_ns() - start_ns
        nesting.planning_ns[self._owner] = spent_ns
        return memory

    def _tally(self, memory: _Memory) -> None:
        tallies, stamps = self._nesting.tallies, memory.executor.stamps
        if (tally := tallies.get(id(memory.rows))) is None:
            first = stamps.copy()
            tally = tallies[id(memory.rows)] = Tally(memory.rows, first, first)
        else:
            tally.total = tally.total + stamps
            tally.runs += 1
        if resolve := memory.executor.device_times():
            starts, ends = (np.asarray(x, np.int64) for x in resolve())
            firsts, so_far = tally.on_device or (starts, 0)
            tally.on_device = firsts, so_far + ends - starts
