"""Stages for backends that run one layer at a time, as a Python call."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import ExecutionError, InputError, one_line
from ...pipe.model import now_ns
from ..graph import Layer, Shape, Tensor, Tensors
from ..graph.sizes import is_symbolic, larger
from .interface import Runner, Segment, Stage, Stamps, Transfer, WorkloadFactory
from .interruptible import INTERRUPTED
from .resizable import Registers, SymbolicSegment

Workload = Callable[..., Any]
"""Runs one layer, and returns an array or a tuple with one for each output.

It takes the layer's inputs (None for one left out), then its captures, and writes to none of them.
"""


class LayerwiseFactory(WorkloadFactory):
    """A base for factories that implement only `create_workload`, one layer at a time."""

    @abstractmethod
    def create_workload(self, layer: Layer, tensors: Tensors) -> Workload:
        """Prepare one layer. Several threads may call the result at once."""

    def compile(self, segment: Segment) -> Stage:
        return LayerwiseStage(
            segment, [self.create_workload(x, segment.tensors) for x in segment.layers]
        )


@dataclass(frozen=True, slots=True)
class Step:
    layer: Layer
    workload: Workload
    operands: tuple[str, ...]
    planned: tuple[tuple[str, Tensor], ...]
    """The outputs whose types, and shapes if they are static, later stages count on."""
    last_reads: tuple[str, ...]


class LayerwiseStage(Stage):
    """Calls one workload for each layer of a segment, and then copies the outputs out."""

    def __init__(self, segment: Segment, workloads: Sequence[Workload]) -> None:
        self.segment, tensors = segment, segment.tensors
        self.rows = (*segment.layers, *(Transfer(name, False) for name in segment.outputs))
        read = {*segment.outputs, *(name for layer in segment.layers for name in layer.reads)}
        self.constants: dict[str, Any] = {"": None}
        self.constants |= {n: tensors[n].value for n in read if tensors[n].value is not None}
        self.formulas: dict[str, slice] = {}
        """The registers with the elements of each operand that follows from symbolic sizes."""
        self.shapes: dict[str, slice] = {}
        """The registers with the shape of each result that has symbolic sizes."""
        if isinstance(segment, SymbolicSegment):
            made = {name for layer in segment.layers for name in layer.writes}
            for name in read - made - {*segment.inputs}:
                if (formula := tensors[name]._formula) is not None:
                    self.formulas[name] = segment.tape.block(formula.flat)
            for name in made:
                if tensors[name].is_static and is_symbolic(tensors[name].dims):
                    self.shapes[name] = segment.tape.block(tensors[name].dims)
        self.steps: list[Step] = []
        needed = {*segment.outputs, *self.constants}
        for layer, workload in zip(segment.layers[::-1], workloads[::-1], strict=True):
            last_reads = tuple({*layer.reads, *layer.writes} - needed)
            needed.update(last_reads)
            planned = tuple((n, tensors[n]) for n in layer.writes if tensors[n].dtype is not None)
            operands = (*layer.inputs, *layer.captures)
            self.steps.append(Step(layer, workload, operands, planned, last_reads))
        self.steps.reverse()
        self.working_bytes = self._peak_bytes()

    def _peak_bytes(self) -> int:
        live: dict[str, int] = {}
        held = peak = 0
        for step in self.steps:
            for name, tensor in step.planned:
                live[name] = tensor.nbytes
                held += tensor.nbytes
            peak = larger(peak, held)
            held -= sum(live.pop(name, 0) for name in step.last_reads)
        return peak

    def create_runner(self, stamps: Stamps) -> Runner:
        return LayerwiseRunner(self, stamps)


class LayerwiseRunner(Runner):
    """Runs the workloads of a `LayerwiseStage` in turn."""

    copies_sequences = True
    """False inside control flow, where a loop that appends would copy every item in each turn."""

    def __init__(self, stage: LayerwiseStage, stamps: Stamps) -> None:
        self._stage, self._stamps = stage, stamps
        self._stop, self._constants = False, stage.constants
        self._shapes: dict[str, Shape] = {}

    def resize(self, registers: Registers) -> None:
        stage, tensors = self._stage, self._stage.segment.tensors
        self._shapes = {name: tuple(registers[block]) for name, block in stage.shapes.items()}
        self._constants = stage.constants | {
            name: np.array(registers[block], tensors[name].dtype).reshape(tensors[name].dims)
            for name, block in stage.formulas.items()
        }

    def interrupt(self, stop: bool) -> None:
        self._stop = stop

    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        stage, stamps = self._stage, self._stamps
        values = self._constants | dict(zip(stage.segment.inputs, inputs, strict=True))
        with np.errstate(all="ignore"):
            for row, step in enumerate(stage.steps):
                if self._stop:
                    raise ExecutionError(INTERRUPTED)
                run_step(step, values, self._shapes)
                if timed:
                    stamps[row] = now_ns()
        results = []
        for slot, name in enumerate(stage.segment.outputs):
            results.append(self._result(name, values[name], into[slot] if into else None))
            if timed:
                stamps[len(stage.steps) + slot] = now_ns()
        return results

    def _result(self, name: str, value: Any, into: Any) -> Any:
        is_shared = isinstance(value, list) and not self.copies_sequences
        return value if is_shared else _copy_out(name, value, into)


def run_step(step: Step, values: dict[str, Any], shapes: dict[str, Shape]) -> None:
    """Run one layer on `values`, and hold its results to what was planned."""
    layer = step.layer
    try:
        result = step.workload(*[values[name] for name in step.operands])
    except Exception as error:
        raise ExecutionError(f"{layer!r} failed: {one_line(error)}") from error
    results = result if isinstance(result, tuple) else (result,)
    values.update(pair for pair in zip(layer.outputs, results, strict=False) if pair[0])
    # Native kernels further on trust the planned shapes.
    for name, planned in step.planned:
        value = values[name] = np.asarray(values.get(name), planned.dtype)
        if planned.is_static and value.shape != (shape := shapes.get(name, planned.shape)):
            raise ExecutionError(f"{layer!r} gave shape {value.shape}, not {shape}")
    for name in step.last_reads:
        values.pop(name, None)


def _owned(value: Any) -> Any:
    """A copy of a tensor, a sequence or a map. A map holds only numbers and text."""
    if isinstance(value, list):
        return [x.copy() if type(x) is dict else _owned(x) for x in value]
    is_tensor = isinstance(value, np.ndarray | np.generic)
    return np.array(value, order="C") if is_tensor else copy.copy(value)


def _copy_out(name: str, value: Any, into: Any) -> Any:
    """Copy a result into `into`, or into a new value for the caller to own.

    The result itself may be a view of an input, a weight or another result.
    """
    if into is None:
        return _owned(value)
    if (into.shape, into.dtype) != (value.shape, value.dtype):
        raise InputError(
            f"output {name!r} is {value.dtype} {value.shape}, "
            f"but the array given for it is {into.dtype} {into.shape}"
        )
    np.copyto(into, value)
    return into
