"""Every other operator, control flow included, through the `onnx` package's own evaluator."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx

from ...graph import Layer, Tensor, Tensors, onnx_form
from ..layerwise import Workload


def lacks(layer: Layer) -> str | None:
    """Why the evaluator cannot run the layer; None if it can."""
    if not _implemented(layer.domain, layer.op, layer.version):
        return "no such operator" if layer.domain == "" else f"no operators of {layer.domain!r}"
    versions = onnx_form.versions_of([layer])
    for node in _inner_nodes(layer.attributes.values()):
        if not _implemented(node.domain, node.op_type, versions.get(node.domain, 1)):
            return f"its subgraph uses {node.op_type}, which is unknown"
    return None


def _inner_nodes(values: Any) -> Iterator[onnx.NodeProto]:
    for graph in values:
        for node in graph.node if isinstance(graph, onnx.GraphProto) else ():
            yield node
            yield from _inner_nodes(entry.g for entry in node.attribute)


@cache
def _implemented(domain: str, op: str, version: int) -> bool:
    schema = onnx_form.schema_of(Layer("", op, (), (), domain=domain, version=version))
    if schema is None:
        return False
    if domain or schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return True
    from onnx.reference.ops import load_op

    try:
        load_op(domain, op, version)
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


def workload(layer: Layer, tensors: Tensors) -> Workload:
    """The layer as a model of one node."""
    from onnx.reference import ReferenceEvaluator

    from .control_flow import Loop, Scan

    operands = (*layer.inputs, *layer.captures)
    # Some operators are functions whose bodies depend on their inputs' types.
    types = {name: tensors[name] for name in layer.reads}
    types = {n: Tensor(t.shape, t.dtype, onnx_type=t.onnx_type) for n, t in types.items()}
    # The evaluator would store an output that is left out under the name of a missing input.
    outputs = tuple(name or f"unused output {slot}" for slot, name in enumerate(layer.outputs))
    model = onnx_form.model_of([layer.clone(outputs=outputs)], types, outputs, types)
    evaluator = ReferenceEvaluator(model, new_ops=[Loop, Scan])

    def run(*inputs: Any) -> tuple[Any, ...]:
        feeds = {name: value for name, value in zip(operands, inputs, strict=True) if name}
        return tuple(evaluator.run(None, feeds))

    return run
