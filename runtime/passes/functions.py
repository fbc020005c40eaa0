"""Expands large operators into ONNX's own definitions, so that fast backends can take them."""

from typing import Any

import onnx

from ..graph import Graph, Layer, Tensor, onnx_protos
from ..graph.shape_inference import infer
from ..importers.onnx_model import import_onnx

_EXPANDED = {
    *("Attention", "CausalConvWithState", "GeGLU", "RMSNormalization", "RotaryEmbedding", "SwiGLU")
}


def expand_function(layer: Layer, graph: Graph, tensors: dict[str, Tensor]) -> list[Layer]:
    """Replace a layer with its ONNX function body, if it is one of those to expand.

    New constants go into `tensors`.
    """
    if layer.domain or layer.op not in _EXPANDED:
        return [layer]
    results = infer(layer, tensors).values()  # a fault is the layer's, not that of a part
    body = _body(layer, tensors) if any(x.dtype == "float32" for x in results) else None
    if body is None or any(part.captures for part in body.layers):
        return [layer]
    names = {name: name for name in ("", *layer.inputs, *layer.outputs)}
    for name in (*body.constants, *(name for part in body.layers for name in part.writes)):
        if name not in names:
            names[name] = graph._unique_name(f"{layer.name}/{name}")
    tensors.update((names[name], Tensor.constant(x)) for name, x in body.constants.items())
    # The first product keeps the layer's name, and hands it on to the fused attention.
    main = next((part for part in body.layers if part.op in ("Conv", "MatMul")), body.layers[-1])
    return [
        part.clone(
            name=layer.name if part is main else f"{layer.name}/{part.op}",
            inputs=tuple(names[name] for name in part.inputs),
            outputs=tuple(names[name] for name in part.outputs),
            sources=layer.sources,
            module=layer.module,
        )
        for part in body.layers
    ]


def _body(layer: Layer, tensors: dict[str, Tensor]) -> Graph | None:
    """The function as a graph with the layer's own inputs and outputs."""
    schema: Any = onnx_protos.schema_of(layer)
    types = {name: tensors[name] for name in layer.reads}
    if schema is None or any(tensor.dtype is None for tensor in types.values()):
        return None
    model = onnx_protos.model_of([layer], types, layer.writes, types)
    call = model.graph.node[0]
    described = [
        onnx_protos.type_of(types[name]) if name else onnx.TypeProto() for name in call.input
    ]
    if schema.has_function:
        definition = schema.function_body.SerializeToString()
    else:
        definition = schema.get_context_dependent_function(
            call.SerializeToString(), [each.SerializeToString() for each in described]
        )
    if not definition:
        return None
    function = model.functions.add()
    function.ParseFromString(definition)
    function.domain = call.domain = model.opset_import.add(domain="body", version=1).domain
    for entry in function.opset_import:
        entry.version = layer.version
    for name, attribute in schema.attributes.items():
        if name not in layer.attributes and attribute.default_value.type:
            call.attribute.append(attribute.default_value)
    return import_onnx(model, layer.name, None)
