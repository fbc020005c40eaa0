"""Runs the operators that have no kernel here through `onnx.reference`."""

import importlib
from functools import lru_cache
from typing import Any

from ...graph import Layer, Tensor, Tensors, onnx_protos
from ..layerwise import Workload

_PACKAGES = {"": "onnx.reference.ops", "ai.onnx.ml": "onnx.reference.ops.aionnxml"}


def decline_reason(layer: Layer) -> str | None:
    """Why the evaluator cannot run the layer; None if it can."""
    return _decline_reason(layer.domain, layer.op, layer.version)


@lru_cache(maxsize=1024)
def _decline_reason(domain: str, op: str, version: int) -> str | None:
    schema: Any = onnx_protos.schema_of(Layer("", op, (), (), domain=domain, version=version))
    if schema is None:
        return "no such operator"
    if schema.has_function or schema.has_context_dependent_function or domain not in _PACKAGES:
        return None
    try:
        importlib.import_module(_PACKAGES[domain]).load_op(domain, op, version)
    except (NotImplementedError, RuntimeError, ValueError):
        return "onnx.reference does not implement it"
    return None


def _root_cause(error: BaseException) -> BaseException:
    """The error that began it. The evaluator wraps many in one that lists only the types."""
    return _root_cause(error.__cause__) if error.__cause__ else error


def workload(layer: Layer, tensors: Tensors) -> Workload:
    """A function that runs the layer, as a model of one node, on the reference evaluator."""
    from onnx.reference import ReferenceEvaluator

    operands = (*layer.inputs, *layer.captures)
    # Some operators are functions whose bodies depend on their inputs' types.
    types = {name: tensors[name] for name in layer.reads}
    types = {n: Tensor(t.shape, t.dtype, onnx_type=t.onnx_type) for n, t in types.items()}
    # The evaluator would store an output that is left out under the name of a missing input.
    outputs = tuple(name or f"unused output {slot}" for slot, name in enumerate(layer.outputs))
    model = onnx_protos.model_of([layer.clone(outputs=outputs)], types, outputs, types)
    evaluator = ReferenceEvaluator(model)

    def run(*inputs: Any) -> tuple[Any, ...]:
        feeds = {name: value for name, value in zip(operands, inputs, strict=True) if name}
        try:
            return tuple(evaluator.run(None, feeds))
        except Exception as error:
            raise _root_cause(error) from None

    return run
