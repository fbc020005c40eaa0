"""Has a float16 or bfloat16 model compute in float32, as onnxruntime does on a processor.

Each half-precision tensor that arithmetic touches gets a float32 twin. The tensor itself is still
made, by a Cast, for whatever needs it as it is; most of those Casts are then pruned.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from ..graph import Graph, Layer, Tensor, onnx_protos
from ..graph.shape_inference import infer
from .contrib import is_contrib
from .editor import Preferred, is_op

HALVES = (np.dtype(np.float16), np.dtype(bfloat16))

_MOVERS = ("Concat", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Size", "Slice", "Split",
           "Squeeze", "Transpose", "Unsqueeze")  # fmt: skip
"""These take half precision as it is, unless an input has a twin already."""

_NEVER_WIDENED = ("BitCast", "CastLike", "EyeLike", "If", "Loop", "Scan", "SequenceMap")


def is_half(tensor: Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype in HALVES


def needs_widening(graph: Graph, is_preferred: Preferred) -> bool:
    """Whether the graph has half precision in which the first backend cannot multiply.

    The expansions of contrib operators are written for float32, so those always need it.
    """
    types = {info.dtype for info in (*graph.inputs, *graph.outputs)}
    types |= {value.dtype for value in graph.constants.values()}
    casts = {layer.attributes.get("to") for layer in graph.layers if is_op(layer, "Cast")}
    product = Layer("product", "MatMul", ("x", "x"), ("y",))
    return any(
        any(map(is_contrib, graph.layers))
        or not is_preferred(product, dict.fromkeys("xy", Tensor((1, 1), dtype)))
        for dtype in HALVES
        if dtype in types or np_dtype_to_tensor_dtype(dtype) in casts
    )


class Widener:
    """Rewrites a graph's layers, one by one and in order, to compute in float32."""

    def __init__(self, graph: Graph, tensors: dict[str, Tensor]) -> None:
        self._graph, self._tensors = graph, tensors
        self._twins: dict[str, str] = {}
        self._rounded: set[str] = set()
        """The tensors that the model itself casts to half precision."""

    def rewrite(self, layer: Layer) -> Iterator[Layer]:
        """Yield the layers to run in place of one. Each must be typed before the next is taken."""
        halves = [name for name in layer.reads if is_half(self._tensors[name])]
        if is_op(layer, "Cast"):
            yield from self._cast(layer)
        elif halves and self._can_widen(layer, halves):
            yield from self._widened(layer, halves)
        else:
            yield layer

    def _can_widen(self, layer: Layer, halves: list[str]) -> bool:
        if is_op(layer, *_MOVERS):
            return any(self._tensors[n].value is None and n in self._twins for n in halves)
        if is_op(layer, *_NEVER_WIDENED) or layer.op.startswith(("Optional", "Random")):
            return False
        is_known = is_contrib(layer) or onnx_protos.schema_of(layer) is not None
        takes_tensors = all(self._tensors[name].dtype is not None for name in layer.reads)
        return is_known and takes_tensors and "Sequence" not in layer.op

    def _widened(self, layer: Layer, halves: list[str]) -> Iterator[Layer]:
        for name in dict.fromkeys(halves):
            if name not in self._twins:
                yield self._conversion(layer, name, self._twin(name), np.dtype(np.float32))
        if is_contrib(layer):  # all its real results have the type of its first real operand
            first = next(x for n in layer.reads if _is_real(x := self._tensors[n]))
            lengths = layer.outputs[1:2] if "EmbedLayerNormalization" in layer.op else ()
            made = {name: first for name in layer.writes if name not in lengths}
        else:
            made = infer(layer, self._tensors)
        narrow = {name: tensor for name, tensor in made.items() if is_half(tensor)}
        yield layer.clone(
            attributes=_giving_float32(layer) if narrow else layer.attributes,
            inputs=tuple(self._twins.get(name, name) for name in layer.inputs),
            outputs=tuple(self._twin(name) if name in narrow else name for name in layer.outputs),
        )
        for name, tensor in narrow.items():
            yield self._conversion(layer, self._twins[name], name, np.dtype(tensor.dtype))

    def _cast(self, layer: Layer) -> Iterator[Layer]:
        """Let arithmetic see past a Cast to half precision, but keep its rounding for a Cast."""
        source = layer.input(0)
        if source in self._twins and source not in self._rounded:
            layer = layer.clone(inputs=(self._twins[source],))
        yield layer
        if is_half(result := self._tensors[layer.outputs[0]]) and result.value is None:
            self._rounded.add(layer.outputs[0])
            twin = self._twin(layer.outputs[0])
            yield self._conversion(layer, layer.inputs[0], twin, np.dtype(np.float32))

    def _twin(self, name: str) -> str:
        self._twins[name] = self._graph._unique_name(f"{name}.float32")
        return self._twins[name]

    def _conversion(self, layer: Layer, source: str, result: str, dtype: np.dtype[Any]) -> Layer:
        return Layer(
            f"{layer.name}/Cast",
            "Cast",
            (source,),
            (result,),
            {"to": np_dtype_to_tensor_dtype(dtype)},
            version=self._graph.opset,
            sources=layer.sources,
            module=layer.module,
        )


def _giving_float32(layer: Layer) -> dict[str, Any]:
    """The layer's attributes, with float32 in any that names the type of its result."""
    named = layer.attributes.keys() & {"dtype", "output_dtype", "output_datatype"}
    return {**layer.attributes, **dict.fromkeys(named, TensorProto.FLOAT)}


def _is_real(tensor: Tensor) -> bool:
    return is_half(tensor) or tensor.dtype == np.float32
