"""Infers a layer's output types and shapes. Shapes that a model file declares are not trusted."""

import math

import numpy as np
import onnx

from ...errors import ModelError, one_line
from ..limits import MAX_RANK, MAX_TENSOR_BYTES
from . import onnx_protos, variables
from .fused import FUSED_RULES
from .layer import FUSED_DOMAIN, Layer
from .onnx_inference import ask_onnx
from .operand_checks import check_operand_shapes
from .shape_rules import SHAPE_RULES
from .tensor import Shape, Tensor, Tensors

UNKNOWN = Tensor(None, None)

BAD_OPERAND_ERRORS = (
    ArithmeticError,
    AssertionError,  # onnx asserts that an attribute has its declared type
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)
"""The exceptions that a model's invalid sizes or attributes can cause."""


def infer(layer: Layer, tensors: Tensors, typed: Tensors | None = None) -> dict[str, Tensor]:
    """Infer the outputs of an unfused layer. Raises ModelError if its operands do not suit it.

    `typed` holds earlier results for other input shapes, so that types need not be checked again.
    """
    try:
        if layer.qualified_op in (variables.READ, variables.ASSIGN):
            return variables.variable_outputs(layer, tensors)
        known = {name: typed.get(name, UNKNOWN) for name in layer.writes} if typed else None
        shapes = _by_rule(layer, tensors)
        if shapes is None and known and onnx_protos.schema_of(layer) is None:
            return {name: _without_symbols(tensor) for name, tensor in known.items()}
        if shapes is None or known is None or any(t.dtype is None for t in known.values()):
            known = _by_onnx(layer, tensors, with_shapes=shapes is None)
        check_operand_shapes(layer, tensors)
        return _checked(known if shapes is None else _reshaped(layer, shapes, known))
    except BAD_OPERAND_ERRORS as error:
        raise ModelError(f"{layer!r}: {one_line(error)}") from error


def infer_fused(layer: Layer, tensors: Tensors, typed: Tensors) -> dict[str, Tensor] | None:
    """Infer the outputs of a fused layer; None if, with these shapes, its parts must run."""
    if layer.domain != FUSED_DOMAIN or not all(tensors[name].is_static for name in layer.reads):
        return None
    try:
        shapes = FUSED_RULES[layer.op](layer, tensors)
        outputs = None if shapes is None else _checked(_reshaped(layer, shapes, typed))
    except BAD_OPERAND_ERRORS:
        return None  # the part at fault will say so
    if outputs and all(typed[name].rank in (None, t.rank) for name, t in outputs.items()):
        return outputs
    return None


def _without_symbols(tensor: Tensor) -> Tensor:
    """The tensor with only its fixed sizes, for an output that a backend inferred at load."""
    shape = tensor.shape and tuple(size if isinstance(size, int) else None for size in tensor.shape)
    return Tensor(shape, tensor.dtype)


def _by_rule(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """The output shapes from `shape_rules`; None if no rule applies."""
    rule = SHAPE_RULES.get(layer.qualified_op)
    inputs = [tensors[name] for name in layer.inputs if name]
    if rule is None or not inputs or not all(tensor.is_static for tensor in inputs):
        return None
    return rule(layer, [tensor.dims for tensor in inputs], tensors)


def _by_onnx(layer: Layer, tensors: Tensors, with_shapes: bool) -> dict[str, Tensor]:
    """The outputs from `onnx`'s own inference; only their types, unless `with_shapes`."""
    schema, inputs = onnx_protos.schema_of(layer), {name: tensors[name] for name in layer.reads}
    if schema is None or any(t.dtype is None and t.onnx_type is None for t in inputs.values()):
        if schema is not None and not layer.captures:
            _check_form(layer)
        return dict.fromkeys(layer.writes, UNKNOWN)
    _check_variadic(layer, schema)
    if not with_shapes:
        inputs = {name: Tensor(None, tensor.dtype) for name, tensor in inputs.items()}
    found = ask_onnx(_without_branch_shapes(layer), schema, inputs)
    outputs = {name: tensor or UNKNOWN for name, tensor in zip(layer.writes, found, strict=True)}
    if layer.attributes.get("ceil_mode") or (
        layer.op == "ConvTranspose" and "auto_pad" in layer.attributes
    ):
        return {name: _without_spatial_sizes(tensor) for name, tensor in outputs.items()}
    return outputs


def _without_spatial_sizes(tensor: Tensor) -> Tensor:
    """Mark the spatial sizes unknown, to be settled by a plan: `onnx` and `Window` can disagree."""
    shape = tensor.shape and (*tensor.shape[:2], *[None] * (len(tensor.shape) - 2))
    return Tensor(shape, tensor.dtype)


def _without_branch_shapes(layer: Layer) -> Layer:
    """An If without the shapes that its branches declare. Other layers are unchanged."""
    if layer.op != "If" or layer.domain:
        return layer
    branches = "then_branch", "else_branch"
    return layer.clone(
        attributes={x: _without_declared_shapes(layer.attributes[x]) for x in branches}
    )


def _without_declared_shapes(graph: onnx.GraphProto) -> onnx.GraphProto:
    """A copy of a subgraph without the shapes that it declares for inner values and outputs."""
    bare = onnx.GraphProto()
    bare.CopyFrom(graph)
    del bare.value_info[:]
    for output in bare.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return bare


def _check_variadic(layer: Layer, schema: onnx.defs.OpSchema) -> None:
    """Refuse a variadic input that is left out, which `onnx` does not check."""
    if "" not in layer.inputs:
        return
    options = [formal.option for formal in schema.inputs]
    is_variadic = schema.FormalParameterOption.Variadic in options
    if is_variadic and "" in layer.inputs[len(options) - 1 :]:
        raise ValueError("an input that is not optional is left out")


def _check_form(layer: Layer) -> None:
    """Check what needs no types: the attributes and the counts of inputs and outputs."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx_protos.IR_VERSION
    context.opset_imports = onnx_protos.versions_of([layer])
    onnx.checker.check_node(onnx_protos.node_of(layer), context)


def _reshaped(layer: Layer, shapes: list[Shape], typed: Tensors) -> dict[str, Tensor]:
    pairs = zip(layer.outputs, shapes, strict=False)
    outputs = dict.fromkeys(layer.writes, UNKNOWN)
    return outputs | {name: Tensor(shape, typed[name].dtype) for name, shape in pairs if name}


def _checked(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in outputs.items():
        check_size(name, tensor)
    return outputs


def span_bytes(tensor: Tensor) -> int:
    """A static tensor's bytes, counting an empty axis as 1.

    Scratch memory may grow with the other axes, although the tensor is empty.
    """
    return tensor.nbytes or math.prod(filter(None, tensor.dims)) * np.dtype(tensor.dtype).itemsize


def check_size(name: str, tensor: Tensor) -> None:
    """Refuse a tensor that is past the limits."""
    if (tensor.rank or 0) > MAX_RANK:
        raise ModelError(f"tensor {name!r} has {tensor.rank} axes; the limit is {MAX_RANK}")
    if tensor.is_static and span_bytes(tensor) > MAX_TENSOR_BYTES:
        raise ModelError(
            f"tensor {name!r} would have shape {tensor.shape}; "
            f"the limit is {MAX_TENSOR_BYTES >> 30} GiB a tensor"
        )
