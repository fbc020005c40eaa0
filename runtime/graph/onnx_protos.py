"""Converts layers and tensors to and from ONNX's protobuf messages."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .layer import FUSED_DOMAIN, OPSET, Layer
from .sizes import Size
from .tensor import Tensor, Tensors

IR_VERSION = 10

_schema = lru_cache(maxsize=1024)(onnx.defs.get_schema)
"""`onnx` copies a schema each time that it is asked."""


def schema_of(layer: Layer) -> onnx.defs.OpSchema | None:
    """ONNX's definition of the layer's operator, if it has one."""
    try:
        return _schema(layer.op, layer.version, layer.domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def node_of(layer: Layer) -> onnx.NodeProto:
    """The layer as a NodeProto. The schema decides ambiguous attribute types, as of 1 or []."""
    node = helper.make_node(layer.op, layer.inputs, layer.outputs, layer.name, domain=layer.domain)
    schema = schema_of(layer) if layer.attributes else None
    declared: Any = schema.attributes if schema else {}
    for name, value in layer.attributes.items():
        kind: Any = declared[name].type.value if name in declared else None
        if isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        elif kind == onnx.AttributeProto.FLOAT:
            value = float(value)
        elif kind is None and isinstance(value, list | tuple) and not value:
            kind = onnx.AttributeProto.INTS
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return node


def type_of(tensor: Tensor) -> onnx.TypeProto:
    """The tensor's TypeProto; an empty one if its type is unknown."""
    if tensor.dtype is None:
        return tensor.onnx_type or onnx.TypeProto()
    shape = tensor.shape and [str(n) if isinstance(n, Size) else n for n in tensor.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)


def tensor_of(onnx_type: onnx.TypeProto) -> Tensor:
    """The tensor that a TypeProto describes: the inverse of `type_of`."""
    kind = onnx_type.WhichOneof("value")
    if kind != "tensor_type":
        copy = onnx.TypeProto.FromString(onnx_type.SerializeToString())
        return Tensor(None, None, onnx_type=copy if kind else None)
    described = onnx_type.tensor_type
    if not described.elem_type:
        return Tensor(None, None)
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in described.shape.dim
    )
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(described.elem_type))
    return Tensor(shape if described.HasField("shape") else None, dtype)


def plain_layers(layers: Iterable[Layer]) -> list[Layer]:
    """The layers, with every fused one replaced by its parts."""
    return [
        plain
        for layer in layers
        for plain in (plain_layers(layer.parts) if layer.domain == FUSED_DOMAIN else [layer])
    ]


def versions_of(layers: Iterable[Layer]) -> dict[str, int]:
    """The operator set of each domain that the layers, or their subgraphs, may use."""
    versions = {"": OPSET, "ai.onnx.ml": 3}
    for layer in layers:
        versions |= {**layer.opsets, layer.domain: layer.version}
    return versions


def opsets_of(layers: Iterable[Layer]) -> list[onnx.OperatorSetIdProto]:
    return [helper.make_opsetid(*entry) for entry in versions_of(layers).items()]


def model_of(
    layers: Sequence[Layer], inputs: Iterable[str], outputs: Iterable[str], tensors: Tensors
) -> onnx.ModelProto:
    """Build a ModelProto of unfused layers.

    A tensor that they read, but that is neither an input nor made by them, becomes an initializer.
    """
    fed = dict.fromkeys(inputs)
    made = {name for layer in layers for name in layer.writes}
    read = dict.fromkeys(name for layer in layers for name in layer.reads)
    graph = helper.make_graph(
        [node_of(layer) for layer in layers],
        "layertap",
        [helper.make_value_info(name, type_of(tensors[name])) for name in fed],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [
            numpy_helper.from_array(np.asarray(tensors[name].value), name)
            for name in read
            if name not in made and name not in fed
        ],
    )
    return helper.make_model(graph, opset_imports=opsets_of(layers), ir_version=IR_VERSION)
