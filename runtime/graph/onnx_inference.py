"""Asks `onnx` for one layer's output types and shapes. Networks repeat, so answers are kept."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from . import onnx_protos
from .layer import Layer
from .sizes import Size
from .tensor import Tensor, Tensors

LARGEST_OPERAND = 1024
"""Constants of more elements are weights, whose values have no bearing on a shape."""
_LONGEST_LIST = 64
"""The same for floats; and a longer attribute is too costly a key."""
_MAX_ANSWERS = 4096

_answers: dict[Hashable, list[Tensor | None]] = {}


def ask_onnx(layer: Layer, schema: onnx.defs.OpSchema, inputs: Tensors) -> list[Tensor | None]:
    """A tensor for each of `layer.writes`, or None. A symbolic size is given as its name."""
    question = _question(layer, inputs)
    if question is None:
        return _answer(layer, schema, inputs)
    if (answer := _answers.get(question)) is None:
        if len(_answers) >= _MAX_ANSWERS:
            _answers.clear()
        answer = _answers[question] = _answer(layer, schema, inputs)
    return answer


def _answer(layer: Layer, schema: onnx.defs.OpSchema, inputs: Tensors) -> list[Tensor | None]:
    values = {name: x for name, tensor in inputs.items() if (x := _operand(tensor)) is not None}
    found = onnx.shape_inference.infer_node_outputs(
        schema,
        onnx_protos.node_of(layer),
        {name: onnx_protos.type_of(x) for name, x in inputs.items()} | {"": onnx.TypeProto()},
        {name: numpy_helper.from_array(value, name) for name, value in values.items()},
        opset_imports=onnx_protos.opsets_of([layer]),
    )
    for result in found.values():
        if any(size.dim_value < 0 for size in result.tensor_type.shape.dim):
            raise ValueError("an output would have a negative size")
    return [onnx_protos.tensor_of(found[name]) if name in found else None for name in layer.writes]


def _operand(tensor: Tensor) -> Any:
    """The tensor's value, if a shape may depend on it."""
    if (value := tensor.value) is None or value.dtype.kind == "O":
        return None
    return (
        value
        if value.size <= (LARGEST_OPERAND if value.dtype.kind in "iu" else _LONGEST_LIST)
        else None
    )


def _question(layer: Layer, inputs: Tensors) -> Hashable:
    """All that the answer depends on; None if that is too much to keep."""
    attributes = [(name, _key(value)) for name, value in layer.attributes.items()]
    if any(key is None for _, key in attributes) or any(x.dtype is None for x in inputs.values()):
        return None
    operands = (name and _described(inputs[name]) for name in layer.inputs)
    return (
        layer.op,
        layer.domain,
        layer.version,
        (*map(bool, layer.outputs),),
        *attributes,
        *operands,
    )


def _described(tensor: Tensor) -> Hashable:
    shape = tensor.shape and tuple([str(n) if isinstance(n, Size) else n for n in tensor.shape])
    value = _operand(tensor)
    return tensor.dtype, shape, None if value is None else value.tobytes()


def _key(value: Any) -> Hashable:
    """An attribute in a form that tells 1 from 1.0; None for a long one, or a subgraph."""
    if isinstance(value, np.ndarray):
        return None if _operand(tensor := Tensor.constant(value)) is None else _described(tensor)
    items = value if isinstance(value, list | tuple) else [value]
    is_plain = len(items) <= _LONGEST_LIST and {int, float, str, bytes}.issuperset(map(type, items))
    return repr(value) if is_plain else None
