"""The layers that a repeated call runs in Python after its native stage.

A classifier ends by making Python objects: dicts of scores, or labels that are text. Going the
ordinary way for those would take several times as long as the classifier itself.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from ...backends.cpu_ref import CpuRef
from ...backends.layerwise import LayerwiseStage, Step
from ...backends.resizable import Registers, Resizable
from ...planning.plan import ExecutionPlan

Action = Callable[[list[Any]], None]
"""Does what lies before one stamp. It takes the call's list of results."""

_ZIP_MAP = "ai.onnx.ml.ZipMap"
_WITHOUT_ARITHMETIC = {_ZIP_MAP, "Gather", "Identity", "Reshape"}
"""These need neither a limit on BLAS's threads, nor numpy's warnings silenced."""


def has_tail(plan: ExecutionPlan, output_names: Sequence[str]) -> bool:
    """Whether all that follows the first stage is such layers, on that stage's results alone."""
    if len(plan.stages) != 2:
        return False
    head, tail = plan.stages
    if not (isinstance(tail.backend, CpuRef) and isinstance(tail.stage, LayerwiseStage)):
        return False
    return (
        all(layer.qualified_op in _WITHOUT_ARITHMETIC for layer in tail.segment.layers)
        and all(plan.tensors[name].is_static for x in tail.segment.layers for name in x.reads)
        and not tail.stage.formulas
        and set(tail.segment.inputs) <= set(head.segment.outputs)
        and set(output_names) <= {*head.segment.outputs, *tail.segment.outputs}
    )


def tail_actions(
    plan: ExecutionPlan, output_names: Sequence[str], runner: Resizable, registers: Registers
) -> list[Action]:
    """An action for the second stage's start, and one for each of its rows.

    The list of results has the first stage's outputs before them, and the network's after.
    """
    head, stage = plan.stages[0].segment, cast(LayerwiseStage, plan.stages[1].stage)
    values = dict(stage.constants)
    new = {step.layer.outputs[0] for step in stage.steps if step.layer.qualified_op == _ZIP_MAP}
    passing = [*head.outputs, *(step.layer.outputs[0] for step in stage.steps)]

    def start(results: list[Any]) -> None:
        values.update(zip(head.outputs, results))  # noqa: B905  (`strict` costs as much again)
        if stage.shapes:  # for the ordinary way: native code resizes only the first stage
            runner.resize(registers)

    def run(step: Step, results: list[Any]) -> None:
        values[step.layer.outputs[0]] = step.workload(*[values[name] for name in step.operands])

    def give(name: str, results: list[Any]) -> None:
        if name not in new:
            values[name] = np.array(values[name], plan.tensors[name].dtype, order="C")
        if name == stage.segment.outputs[-1]:
            results[:] = [values[name] for name in output_names]
            for each in passing:
                del values[each]

    steps = [partial(run, step) for step in stage.steps]
    return [start, *steps, *(partial(give, name) for name in stage.segment.outputs)]
