"""Turns an ONNX model into a graph."""

import heapq
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from numpy.typing import NDArray
from onnx import AttributeProto, GraphProto, NodeProto
from onnx.numpy_helper import from_array

from ...errors import ModelError, UnsupportedOperatorError, one_line
from ...pipe.module_paths import module_of_node
from ..graph import FUSED_DOMAIN, OPSET, Graph, Layer, TensorInfo
from ..graph.fused import FUSED_RULES
from ..graph.metadata import ModelMetadata
from ..graph.onnx_protos import tensor_of
from .onnx_nesting import all_nodes, subgraphs, without_functions
from .onnx_weights import WeightReader

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": np.object_}


def parse(data: bytes) -> onnx.ModelProto | None:
    """Parse a serialised ONNX model; None if `data` is not one."""
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        return None
    return model if model.graph.output and model.ir_version else None


def serialised(model: onnx.ModelProto) -> bytes:
    try:
        return model.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise ModelError(
            "a ModelProto past 2 GiB must be saved with external data, and loaded from its path"
        ) from error


def import_onnx(model: onnx.ModelProto, name: str, path: Path | None) -> Graph:
    """Convert a model to a graph, which keeps no part of `model` alive.

    External data is looked up beside `path`.
    """
    try:
        inlined = without_functions(model)
        graph = _import(inlined, name, WeightReader(path))
        if inlined is not model:
            graph.layers = _in_modules_of_calls(graph.layers, model.graph.node)
        graph.metadata = _metadata(model)
        return graph
    except (
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
        onnx.checker.ValidationError,
    ) as error:
        raise ModelError(f"damaged: {one_line(error)}") from error


def _metadata(model: onnx.ModelProto) -> ModelMetadata:
    graph = model.graph
    texts = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
    producer, name, graph_description, domain, description = map(_text, texts)
    version = model.model_version if model.HasField("model_version") else ModelMetadata.version
    custom = {_text(entry.key): _text(entry.value) for entry in model.metadata_props}
    return ModelMetadata(producer, name, graph_description, domain, description, version, custom)


def _import(model: onnx.ModelProto, name: str, weights: WeightReader) -> Graph:
    opsets = _opsets(model)
    graph = Graph(name, opset=max(OPSET, opsets[""]))
    graph.constants = {_text(t.name): weights.dense(t) for t in model.graph.initializer}
    graph.constants |= {
        _text(t.values.name): weights.sparse(t) for t in model.graph.sparse_initializer
    }
    graph.inputs = [x for x in map(_info, model.graph.input) if x.name not in graph.constants]
    graph.outputs = [_info(end) for end in model.graph.output]
    for index, node in enumerate(model.graph.node):
        if node.op_type == "Constant" and not _domain(node.domain):
            graph.constants[_text(node.output[0])] = _constant(node, weights)
        else:
            graph.layers.append(_layer(node, index, opsets, weights))
    graph.layers = _in_running_order(graph.layers)
    return graph


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    """The checked opset version of each domain; the higher one, if it is imported twice."""
    if not model.opset_import:
        raise ModelError("it names no operator set; the file is damaged or cut short")
    opsets = dict(sorted((_domain(entry.domain), entry.version) for entry in model.opset_import))
    used = {"", *(_domain(node.domain) for node in all_nodes(model.graph.node))}
    for domain, (_, newest) in onnx.defs.C.schema_version_map().items():
        version = opsets.get(domain, 1) if domain in used else 1
        what = f"{domain} opset {version}".strip()
        if version < 1:
            raise ModelError(f"there is no {what}; the file is damaged")
        if version > newest:
            raise ModelError(f"{what} is newer than the installed onnx package; upgrade that")
    return {"": OPSET} | opsets


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def _text(value: str | bytes) -> str:
    """Decode a name. Protobuf returns one that is not UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _info(end: onnx.ValueInfoProto) -> TensorInfo:
    tensor = tensor_of(end.type)
    return TensorInfo(_text(end.name), tensor.shape, tensor.dtype, onnx_type=tensor.onnx_type)


def _constant(node: NodeProto, weights: WeightReader) -> NDArray[Any]:
    if len(node.attribute) != 1:
        raise ModelError(f"the Constant {_text(node.name)!r} must have exactly one value")
    kind = _text(node.attribute[0].name).removeprefix("value_").removesuffix("s")
    return np.asarray(_attribute(node.attribute[0], weights), _CONSTANT_TYPES.get(kind))


def _layer(node: NodeProto, index: int, opsets: dict[str, int], weights: WeightReader) -> Layer:
    op, domain = _text(node.op_type), _domain(node.domain)
    name = _text(node.name) or f"{op}_{index}"
    if domain == FUSED_DOMAIN or (not domain and op in FUSED_RULES):
        raise UnsupportedOperatorError(f"{op} at {name!r} is no ONNX operator")
    attributes = {_text(entry.name): _attribute(entry, weights) for entry in node.attribute}
    if len(attributes) < len(node.attribute):
        raise ModelError(f"node {name!r} has two attributes of one name")
    graphs = [value for value in attributes.values() if isinstance(value, GraphProto)]
    captures = (outer for graph in graphs for outer in _outer_reads(graph))
    return Layer(
        name,
        op,
        tuple(map(_text, node.input)),
        tuple(map(_text, node.output)),
        attributes,
        domain,
        opsets.get(domain, 1),
        sources=(name,),
        captures=tuple(dict.fromkeys(captures)),
        opsets=opsets if graphs else {},
        module=_module(node),
    )


def _module(node: NodeProto) -> str | None:
    metadata = {_text(entry.key): _text(entry.value) for entry in node.metadata_props}
    return module_of_node(_text(node.name), _text(node.op_type), metadata)


def _in_modules_of_calls(layers: list[Layer], written: Iterable[NodeProto]) -> list[Layer]:
    """Put each inlined layer in the module of its call, unless its own is inside that one.

    The inliner keeps nothing of a call but its outputs' names, so this works back from those.
    """
    owners = {_text(name): _module(node) for node in written for name in node.output}
    placed = []
    for layer in reversed(layers):
        owner = next((owners[name] for name in layer.writes if name in owners), None)
        for name in layer.reads:
            owners.setdefault(name, owner)
        stays = owner is None or f"{layer.module}.".startswith(f"{owner}.")
        placed.append(layer if stays else layer.clone(module=owner))
    return placed[::-1]


def _attribute(attribute: AttributeProto, weights: WeightReader) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.STRING:
            return _text(value)
        case AttributeProto.STRINGS:
            return [_text(item) for item in value]
        case AttributeProto.TENSOR:
            return weights.dense(value)
        case AttributeProto.SPARSE_TENSOR:
            return weights.sparse(value)
        case AttributeProto.GRAPH:
            subgraph = GraphProto.FromString(value.SerializeToString())
            _embed_weights(subgraph, weights)
            return subgraph
    return value


def _embed_weights(graph: GraphProto, weights: WeightReader) -> None:
    """Store a subgraph's external and sparse tensors inside it, as dense ones.

    Whoever runs the subgraph might otherwise follow a file reference, or expand a sparse tensor,
    unchecked. This way they also count against the size limit.
    """
    attributes = [entry for node in graph.node for entry in node.attribute]
    for tensor in (*graph.initializer, *(entry.t for entry in attributes)):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(from_array(weights.dense(tensor), tensor.name))
    graph.initializer.extend(
        from_array(weights.sparse(t), t.values.name) for t in graph.sparse_initializer
    )
    del graph.sparse_initializer[:]
    for entry in attributes:
        if entry.type == AttributeProto.SPARSE_TENSOR:
            value = from_array(weights.sparse(entry.sparse_tensor))
            entry.CopyFrom(onnx.helper.make_attribute(entry.name.removeprefix("sparse_"), value))
    for node in graph.node:
        for inner in subgraphs(node):
            _embed_weights(inner, weights)


def _outer_reads(graph: GraphProto) -> Iterator[str]:
    """The names that a subgraph reads from the scopes around it."""
    own = {"", *(end.name for end in graph.input), *(t.name for t in graph.initializer)}
    own.update(name for node in graph.node for name in node.output)
    reads = [end.name for end in graph.output]
    for node in graph.node:
        reads += [*node.input, *(name for g in subgraphs(node) for name in _outer_reads(g))]
    return (name for name in reads if name not in own)


def _in_running_order(layers: list[Layer]) -> list[Layer]:
    """Sort the layers topologically, keeping the file's order wherever it is valid."""
    producer = {name: i for i, layer in enumerate(layers) for name in layer.writes}
    waits_for = [{producer[name] for name in x.reads if name in producer} for x in layers]
    followers: list[list[int]] = [[] for _ in layers]
    for i, earlier in enumerate(waits_for):
        for j in earlier:
            followers[j].append(i)
    ready, order = [i for i, earlier in enumerate(waits_for) if not earlier], []
    while ready:
        done = heapq.heappop(ready)
        order.append(layers[done])
        for i in followers[done]:
            waits_for[i].remove(done)
            if not waits_for[i]:
                heapq.heappush(ready, i)
    if stuck := [layer for layer, earlier in zip(layers, waits_for, strict=True) if earlier]:
        raise ModelError(f"{stuck[0]!r} depends on a cycle of nodes")
    return order
