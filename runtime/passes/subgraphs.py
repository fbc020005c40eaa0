"""Turns the subgraphs of If, Loop, Scan and SequenceMap into graphs like any other.

All graphs of a network share one set of tensor names. So a subgraph reads an outer tensor under
its own name, a weight is packed once for all who read it, and a branch can stand in for its If.
"""

from collections.abc import Mapping
from typing import Any

import onnx

from ...errors import ModelError
from ..graph import Graph, Layer, TensorInfo, onnx_protos
from ..importers.onnx_model import import_onnx

SUBGRAPHS = {
    "If": ("then_branch", "else_branch"),
    "Loop": ("body",),
    "Scan": ("body",),
    "SequenceMap": ("body",),
}
"""The attributes that hold each operator's subgraphs."""


def is_control_flow(layer: Layer) -> bool:
    return layer.op in SUBGRAPHS and not layer.domain


def with_unique_names(layer: Layer, graph: Graph) -> Layer:
    """A copy of a layer whose subgraphs, at any depth, make only names that are new to `graph`."""
    attributes = dict(layer.attributes)
    for key, value in layer.attributes.items():
        if isinstance(value, onnx.GraphProto):
            attributes[key] = copied = onnx.GraphProto()
            copied.CopyFrom(value)
            _rename(copied, graph, {}, f"{layer.name}/{key}")
    return layer.clone(attributes=attributes)


def _rename(subgraph: onnx.GraphProto, graph: Graph, outer: Mapping[str, str], path: str) -> None:
    """Rename what a subgraph makes, and give its unnamed nodes names below `path`."""
    given: list[Any] = [*subgraph.input, *subgraph.initializer]
    made = [x.name for x in given]
    made += [name for node in subgraph.node for name in node.output if name]
    names = {**outer, **{name: graph._unique_name(name) for name in dict.fromkeys(made)}}
    for named in (*given, *subgraph.output, *subgraph.value_info):
        named.name = names.get(named.name, named.name)
    for index, node in enumerate(subgraph.node):
        node.name = node.name or f"{path}/{node.op_type}_{index}"
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for entry in node.attribute:
            if entry.HasField("g"):
                _rename(entry.g, graph, names, f"{node.name}/{entry.name}")


def subgraph_of(layer: Layer, index: int) -> Graph:
    """Import one of a layer's subgraphs. The branches of an If write the If's own outputs."""
    key = SUBGRAPHS[layer.op][index]
    if not isinstance(proto := layer.attributes.get(key), onnx.GraphProto):
        raise ModelError(f"{layer!r} has no {key}")
    model = onnx.helper.make_model(proto, opset_imports=onnx_protos.opsets_of([layer]))
    graph = import_onnx(model, f"{layer.name}/{key}", None)
    graph.layers = [x if x.module else x.clone(module=layer.module) for x in graph.layers]
    return _giving_outputs_of(layer, graph) if layer.op == "If" else graph


def _giving_outputs_of(layer: Layer, branch: Graph) -> Graph:
    if len(branch.outputs) != len(layer.outputs) or branch.inputs:
        raise ModelError(f"a branch of {layer!r} must take nothing, and give each of its outputs")
    pairs = [(x.name, name) for x, name in zip(branch.outputs, layer.outputs, strict=True) if name]
    branch.outputs = []
    for index, (inner, outer) in enumerate(pairs):
        name, ends = f"{branch.name}/output_{index}", ((inner,), (outer,))
        branch.layers.append(
            Layer(name, "Identity", *ends, version=branch.opset, module=layer.module)
        )
        branch.outputs.append(TensorInfo(outer, None, None))
    return branch
