"""Fuses the bias, the residual and the activation into the convolution or product before them."""

from collections import defaultdict

import numpy as np

from ..graph import Activation, Layer, Tensor
from .editor import Editor, is_op, other_operand


def fuse_convolutions(editor: Editor) -> None:
    """Make a FusedConv of each convolution that a residual or an activation follows."""
    for conv in editor.layers("Conv"):
        group, residual, attributes = epilogue([conv], editor)
        if len(group) > 1:
            inputs = (*conv.inputs[:2], conv.input(2), residual)
            attributes = {**conv.attributes, **attributes}
            editor.fuse(group, "FusedConv", inputs, group[-1].outputs, attributes, main=conv)


def fuse_products(editor: Editor) -> None:
    """Make a FusedMatMul of each product with constant weights."""
    for product in editor.layers("Gemm", "MatMul"):
        operands = _weights_and_bias(product, editor)
        if operands is None:
            continue
        (weights, bias), group = operands, [product]
        if not bias:
            group, bias = bias_after(product, weights, editor)
        group, residual, attributes = epilogue(group, editor)
        inputs = (product.inputs[0], weights, bias, residual)
        editor.fuse(group, "FusedMatMul", inputs, group[-1].outputs, attributes, main=product)


def share_projections(editor: Editor) -> None:
    """Merge products of the same input, such as query, key and value, into FusedProjections."""
    sharing: dict[str, list[Layer]] = defaultdict(list)
    for product in editor.layers("FusedMatMul"):
        if not product.input(3) and Activation.after(product) == Activation():
            sharing[product.inputs[0]].append(product)
    for x, group in sharing.items():
        if len(group) > 1:
            inputs = (x, *(name for product in group for name in product.inputs[1:3]))
            outputs = [product.outputs[0] for product in group]
            editor.fuse(
                group, "FusedProjections", inputs, outputs, main=group[0], early=True, peers=True
            )


def bias_after(product: Layer, weights: str, editor: Editor) -> tuple[list[Layer], str]:
    """The product with the Add of a bias that follows it, and that bias; else alone, and ""."""
    add = editor.sole_reader(product.outputs[0])
    if add and is_op(add, "Add") and _keeps_rank(add, product, editor):
        bias = _bias(other_operand(add, product.outputs[0]), weights, editor)
        return [product, add] if bias else [product], bias
    return [product], ""


def _keeps_rank(add: Layer, product: Layer, editor: Editor) -> bool:
    term = editor.tensors[other_operand(add, product.outputs[0])]
    return (term.rank or 0) <= (editor.tensors[product.outputs[0]].rank or 1)


def _weights_and_bias(product: Layer, editor: Editor) -> tuple[str, str] | None:
    weights, get = product.inputs[1], product.attributes.get
    value = editor.constant(weights)
    if value is None or value.ndim != 2 or value.dtype != np.float32:
        return None
    if get("transA") or get("alpha", 1) != 1 or get("beta", 1) != 1:
        return None
    if get("transB"):
        weights = editor.transposed(weights, value)
    bias = _bias(product.input(2), weights, editor)
    return (weights, bias) if bias or not product.input(2) else None


def _bias(name: str, weights: str, editor: Editor) -> str:
    """The name of a constant as a vector of one value a column; empty if it is not one."""
    value, columns = editor.constant(name), editor.tensors[weights].dims[1]
    if value is None or value.shape[-1:] != (columns,) or value.size != columns:
        return ""
    return name if value.ndim == 1 else editor.add_constant(value.ravel(), f"{name}.flat")


def epilogue(group: list[Layer], editor: Editor) -> tuple[list[Layer], str, dict[str, Activation]]:
    """Extend a group with the residual add and the activation that follow it.

    Returns the group, the residual's name (or ""), and the activation as an attribute.
    """
    tensors, result, residual = editor.tensors, group[-1].outputs[0], ""
    if tensors[result].dtype != np.float32:
        return group, "", {}
    reader = editor.sole_reader(result)
    if reader and is_op(reader, "Add", "Sum") and len(reader.inputs) == 2:
        other = other_operand(reader, result)
        if other != result and _may_have_one_shape(tensors[result], tensors[other]):
            group, residual, result = [*group, reader], other, reader.outputs[0]
            reader = editor.sole_reader(result)
    if reader and reader.input(0) == result and (activation := Activation.of(reader, tensors)):
        return [*group, reader], residual, {"activation": activation}
    return group, residual, {}


def _may_have_one_shape(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors probably have the same shape.

    A wrong guess costs only speed: the plan then runs the parts.
    """
    if a.shape is None or b.shape is None:
        return b.value is None
    return len(a.shape) == len(b.shape) and all(
        m == n or (1 not in (m, n) and not (isinstance(m, int) and isinstance(n, int)))
        for m, n in zip(a.shape, b.shape, strict=True)
    )
