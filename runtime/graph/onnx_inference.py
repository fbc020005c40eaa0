"""Asks `onnx` for one layer's output types and shapes. Networks repeat, so answers are kept."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from . import onnx_protos
from .layer import Layer
from .shape_rules import ELEMENTWISE
from .sizes import Size
from .tensor import Tensor, Tensors

LARGEST_OPERAND = 1024
"""Constants of more elements are weights, whose values have no bearing on a shape."""
_LONGEST_LIST = 64
"""The same limit for constants of floats. A layer with a longer attribute is not cached."""
_MAX_ANSWERS = 4096

_answers: dict[Hashable, list[Tensor | None]] = {}


def ask_onnx(layer: Layer, schema: onnx.defs.OpSchema, inputs: Tensors) -> list[Tensor | None]:
    """Infer a tensor for each of `layer.writes`; None for one that `onnx` says nothing of.

    `onnx` carries a symbol through by its name. For an answer that is kept, the symbols are
    numbered instead, so that it also serves the layers that differ only in their symbols.
    """
    settings = _settings(layer) if all(x.dtype is not None for x in inputs.values()) else None
    symbols = dict.fromkeys(n for x in inputs.values() for n in x.shape or () if _is_symbol(n))
    names = {n: str(n) if settings is None else f"#{i}" for i, n in enumerate(symbols)}
    shapes = {name: _renamed(tensor.shape, names) for name, tensor in inputs.items()}
    operands = {} if layer.qualified_op in ELEMENTWISE else _operands(inputs)
    question = (
        settings,
        *[x and (inputs[x].dtype, shapes[x], x in operands and operands[x].tobytes())
          for x in layer.inputs],
    )  # fmt: skip
    if (answer := _answers.get(question)) is None:
        named = {name: replace(x, shape=shapes[name]) for name, x in inputs.items()}
        answer = _answer(layer, schema, named, operands)
        if len(_answers) >= _MAX_ANSWERS:
            _answers.clear()
        if settings is not None:
            _answers[question] = answer
    originals = {name: symbol for symbol, name in names.items()}
    return [
        Tensor(_renamed(x.shape, originals), x.dtype) if names and x and x.shape else x
        for x in answer
    ]


def _is_symbol(size: object) -> bool:
    return isinstance(size, str | Size)


def _renamed(shape: Any, names: Mapping[Any, Any]) -> Any:
    return shape and tuple([names.get(size, size) for size in shape])


def _answer(
    layer: Layer, schema: onnx.defs.OpSchema, inputs: Tensors, values: Mapping[str, Any]
) -> list[Tensor | None]:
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


def _operands(inputs: Tensors) -> dict[str, Any]:
    """The values on which a shape may depend."""
    return {n: x.value for n, x in inputs.items() if x.value is not None and _is_small(x.value)}


def _is_small(value: Any) -> bool:
    kind = value.dtype.kind
    return kind != "O" and bool(value.size <= (LARGEST_OPERAND if kind in "iu" else _LONGEST_LIST))


def _settings(layer: Layer) -> Hashable:
    """All but the inputs that an answer depends on; None if that is too much to keep."""
    attributes = [(name, _key(value)) for name, value in layer.attributes.items()]
    if any(key is None for _, key in attributes):
        return None
    return layer.op, layer.domain, layer.version, (*map(bool, layer.outputs),), *attributes


def _key(value: Any) -> Hashable:
    """An attribute in a form that tells 1 from 1.0; None for a long one, or a subgraph."""
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes()) if _is_small(value) else None
    items = value if isinstance(value, list | tuple) else [value]
    is_plain = len(items) <= _LONGEST_LIST and {int, float, str, bytes}.issuperset(map(type, items))
    return repr(value) if is_plain else None
