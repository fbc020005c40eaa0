"""CpuRef: nearly any ONNX operator, on numpy. It is the reference, and the last resort."""

from typing import Any

import numpy as np
from onnx import GraphProto

from ....pipe.cgroups import usable_cores
from ...graph import Layer, Tensors
from ...graph.variables import ASSIGN, READ
from ..interface import Backend, Segment, Stage, WorkloadFactory
from ..layerwise import LayerwiseFactory, Workload
from . import (
    arithmetic,
    classical,
    containers,
    draws,
    encoders,
    functions,
    indexing,
    layout,
    movement,
    onnx_reference,
    quantised,
    recurrent,
    reductions,
    regions,
    sampling,
    selection,
    signals,
    text,
    windows,
)
from .blas_threads import BlasLimitedStage
from .kernel import Kernels

KERNELS: Kernels = {
    **arithmetic.KERNELS,
    **classical.KERNELS,
    **containers.KERNELS,
    **encoders.KERNELS,
    **movement.KERNELS,
    **draws.KERNELS,
    **functions.KERNELS,
    **indexing.KERNELS,
    **layout.KERNELS,
    **reductions.KERNELS,
    **regions.KERNELS,
    **sampling.KERNELS,
    **selection.KERNELS,
    **signals.KERNELS,
    **text.KERNELS,
    **recurrent.KERNELS,
    **quantised.KERNELS,
    **windows.KERNELS,
}
"""Those of every operator that models are known to use."""


class CpuRef(Backend):
    """Runs one layer at a time from Python, so its shapes may depend on the data."""

    name = "CpuRef"
    needs_static_shapes = False
    takes_fused_layers = _takes_symbols = True

    def describe(self) -> str:
        return f"numpy {np.__version__} and onnx.reference"

    def decline(self, layer: Layer, tensors: Tensors) -> str | None:
        if _own_kernel(layer) or layer.qualified_op in (READ, ASSIGN):
            return None
        if layer.parts:
            return next(filter(None, (self.decline(part, tensors) for part in layer.parts)), None)
        if not layer.domain and any(isinstance(x, GraphProto) for x in layer.attributes.values()):
            return "the runtime runs subgraphs"
        return onnx_reference.decline_reason(layer)

    def create_workload_factory(self, network_id: int) -> WorkloadFactory:
        return _Factory(self.settings.threads or usable_cores())


class _Factory(LayerwiseFactory):
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._variables: tuple[Any, ...] | None = None

    def compile(self, segment: Segment) -> Stage:
        workloads = [self.create_workload(layer, segment.tensors) for layer in segment.layers]
        return BlasLimitedStage(segment, workloads, self._threads)

    def create_workload(self, layer: Layer, tensors: Tensors) -> Workload:
        own: dict[str, Workload] = {READ: self._read_variables, ASSIGN: self._assign_variables}
        return own.get(layer.qualified_op) or reference_workload(layer, tensors)

    def _read_variables(self, *initial: Any) -> tuple[Any, ...]:
        return self._variables or initial

    def _assign_variables(self, passed: Any, *values: Any) -> Any:
        self._variables = tuple(np.array(value) for value in values)
        return passed

    def _reset_variables(self) -> None:
        self._variables = None


def reference_workload(layer: Layer, tensors: Tensors) -> Workload:
    """A function that runs the layer on numpy. A fused one without a kernel runs as its parts."""
    if kernel := _own_kernel(layer):
        return kernel
    return _in_parts(layer, tensors) if layer.parts else onnx_reference.workload(layer, tensors)


def _own_kernel(layer: Layer) -> Workload | None:
    prepare = KERNELS.get(layer.qualified_op)
    return prepare(layer) if prepare else None


def _in_parts(layer: Layer, tensors: Tensors) -> Workload:
    """A workload that runs a fused layer's parts in turn."""
    steps = [(part, reference_workload(part, tensors)) for part in layer.parts]
    constants = {"": None} | {n: tensors[n].value for part in layer.parts for n in part.reads}

    def run(*inputs: Any) -> tuple[Any, ...]:
        values = constants | dict(zip(layer.inputs, inputs, strict=True))
        for part, workload in steps:
            result = workload(*[values[name] for name in part.inputs])
            results = result if isinstance(result, tuple) else (result,)
            for name, value in zip(part.outputs, results, strict=False):
                values[name] = np.asarray(value, tensors[name].dtype) if name else None
        return tuple(values[name] for name in layer.outputs)

    return run
