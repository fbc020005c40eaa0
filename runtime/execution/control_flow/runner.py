"""The runner of a control-flow stage."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....pipe.model import now_ns
from ...backends.interface import Stamps
from ...backends.layerwise import LayerwiseRunner, Workload, run_step
from ...passes.optimized import ControlFlowLayer
from ...planning.control_flow import ControlFlowStage
from .operators import OPERATORS
from .subgraph import Nesting, Subgraph


class ControlFlowRunner(LayerwiseRunner):
    """Runs each layer of the stage on working memories of its own. Results need no copy."""

    def __init__(self, stage: ControlFlowStage, stamps: Stamps, nesting: Nesting) -> None:
        super().__init__(stage, stamps)
        self._nesting = nesting
        self._steps = [
            replace(step, workload=_workload(stage, layer, nesting))
            for step, layer in zip(stage.steps, stage.layers, strict=True)
        ]

    def interrupt(self, stop: bool) -> None:
        self._nesting.interrupt(stop)

    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        segment = self._stage.segment
        values = self._constants | dict(zip(segment.inputs, inputs, strict=True))
        for row, step in enumerate(self._steps):
            run_step(step, values, self._shapes)
            if timed:
                self._stamps[row] = now_ns()
        results = [values[name] for name in segment.outputs]
        for slot, value in enumerate(results):
            given = into[slot] if into else None
            if given is not None or isinstance(value, list):
                results[slot] = self._result(segment.outputs[slot], value, given)
        return results


def _workload(stage: ControlFlowStage, layer: ControlFlowLayer, nesting: Nesting) -> Workload:
    bodies = [Subgraph(stage, layer, index, nesting) for index in range(len(layer.subgraphs))]
    operator, count = OPERATORS[layer.op], len(layer.inputs)
    return lambda *values: tuple(operator(layer, bodies, values[count:], *values[:count]))
