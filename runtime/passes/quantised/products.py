"""Fuses convolutions and matrix products of dequantised operands."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...graph import Layer
from ...graph.quantised import CHANNEL_AXIS
from ...graph.rounding import LARGEST_SCALE
from ..editor import Editor, is_op, other_operand
from ..epilogues import epilogue
from .groups import dequantiser, fuse, operand, result


class Product(NamedTuple):
    """A matched product of 8-bit tensors, without its bias and epilogue yet."""

    main: Layer
    op: str
    layers: list[Layer]
    """In order, up to the one that gives the product."""
    x: str
    w: str
    scale: str
    zero_point: str
    weight_scale: NDArray[np.float32]
    weight_zero: NDArray[Any]

    def fuse(
        self, editor: Editor, rest: list[Layer], bias: str, residual: str, **more: Any
    ) -> None:
        inputs = (self.x, self.w, bias, residual, self.scale, self.zero_point)
        attributes = {} if self.op == "MatMul" else dict(self.main.attributes)
        attributes["weight_scale"] = self.weight_scale.ravel()
        attributes["weight_zero"] = self.weight_zero.ravel().astype(np.int16)
        fuse(
            editor, self.layers + rest, f"Quantised{self.op}", inputs, attributes | more, self.main
        )


def fuse_products(editor: Editor) -> None:
    """Make a quantised layer of each convolution and product whose operands are dequantised."""
    for layer in editor.layers("Conv", "ConvTranspose", "Gemm", "MatMul"):
        if product := _product(editor, layer):
            finish(editor, product, layer.input(2))


def _product(editor: Editor, layer: Layer) -> Product | None:
    """Match a product of dequantised operands; None if the integer kernels cannot run it."""
    x, w = (dequantiser(editor, name) for name in layer.inputs[:2])
    get, op = layer.attributes.get, "MatMul" if layer.op == "Gemm" else layer.op
    if x is None or w is None or get("transA") or get("alpha", 1) != 1 or get("beta", 1) != 1:
        return None
    weights, value = w.inputs[0], editor.constant(w.inputs[0])
    rank, scale = editor.tensors[weights].rank, editor.constant(w.inputs[1])
    zero = editor.constant(w.inputs[2]) if w.input(2) else np.zeros(1)
    if not rank or scale is None or zero is None or not np.isfinite(scale).all():
        return None
    axis = 0 if get("transB") else CHANNEL_AXIS[op]
    is_along_channels = (w.attributes.get("axis", 1) - axis) % rank == 0
    channels = (editor.tensors[weights].shape or ())[axis:][:1] if is_along_channels else ()
    if not {scale.shape, zero.shape} <= {(), (1,), channels}:
        return None
    if value is None and (op != "MatMul" or get("transB") or scale.size * zero.size > 1):
        return None
    if not _has_usable_scale(editor, x, op) or (op == "ConvTranspose" and get("group", 1) != 1):
        return None
    if value is not None and get("transB"):
        weights = editor.transposed(weights, value)
    layers = [x, w, layer]
    return Product(layer, op, layers, x.inputs[0], weights, x.inputs[1], x.input(2), scale, zero)


def _has_usable_scale(editor: Editor, x: Layer, op: str) -> bool:
    """Whether the input has one scale in all, or one for each image or matrix row."""
    if editor.tensors[x.inputs[1]].shape in ((), (1,)):
        return True
    return x.attributes.get("axis") == 0 and (
        op != "MatMul" or editor.tensors[x.inputs[0]].rank == 2
    )


def finish(editor: Editor, product: Product, bias_name: str) -> None:
    """Fuse a product with its bias, and with the quantising or the float steps that follow."""
    last = product.layers[-1]
    rest: list[Layer] = []
    add = editor.sole_reader(last.outputs[0])
    if bias_name:
        if (bias := _bias(editor, product, bias_name, trailing=0)) is None:
            return
    elif add and is_op(add, "Add"):
        trailing = 0 if product.op == "MatMul" else (editor.tensors[product.w].rank or 2) - 2
        bias = _bias(editor, product, other_operand(add, last.outputs[0]), trailing)
        last, rest = (add, [add]) if bias else (last, [])
    else:
        bias = None
    values, before = bias or (None, [])
    if not _finish_in_bytes(editor, product, last, before + rest, values):
        name = "" if values is None else _constant(editor, product, values.astype(np.float32))
        after, residual, activation = epilogue([last], editor)
        product.fuse(editor, before + rest + after[1:], name, residual, **activation)


def _finish_in_bytes(
    editor: Editor, product: Product, last: Layer, layers: list[Layer], bias: NDArray[Any] | None
) -> bool:
    """Fuse the product with an 8-bit result. Return False if that is not possible."""
    x, end = operand(editor, product.main.inputs[0]), result(editor, last.outputs[0])
    if x is None or end is None or np.abs(product.weight_scale).max() > LARGEST_SCALE:
        return False
    name = ""
    if bias is not None:
        step = x.grid.scale * product.weight_scale.ravel()
        steps = np.rint(bias / np.where(step == 0, np.inf, step))
        if not -(2**31) <= steps.min() <= steps.max() < 2**31:
            return False
        if np.abs(steps * step - bias).max() > end.grid.scale / 2:  # a float bias between steps
            return False
        name = _constant(editor, product, steps.astype(np.int32))
    product.fuse(editor, layers + end.layers, name, "", result=end.grid)
    return True


def _constant(editor: Editor, product: Product, bias: NDArray[Any]) -> str:
    return editor.add_constant(bias, f"{product.main.name}.bias")


def _bias(
    editor: Editor, product: Product, name: str, trailing: int
) -> tuple[NDArray[np.float64], list[Layer]] | None:
    """A constant bias as real numbers, with the layers that make it; None if it is no bias.

    It must have one value a channel, and `trailing` axes after the channel axis.
    """
    tensor, maker = editor.tensors[name], editor.producer(name)
    weights = editor.tensors[product.w].shape or ()
    channels = weights[CHANNEL_AXIS[product.op]] if len(weights) > 1 else None
    if not tensor.is_static or tensor.dims[-1 - trailing :][:1] != (channels,):
        return None
    if tensor.size != channels or len(tensor.dims) <= trailing:
        return None
    if tensor.value is not None:
        return tensor.value.ravel().astype(np.float64), []
    if maker is None or not is_op(maker, "DequantizeLinear") or maker.attributes.get("block_size"):
        return None
    given = [editor.constant(name) for name in maker.reads]
    values = [value.ravel().astype(np.float64) for value in given if value is not None]
    if len(values) < len(given) or any(value.size not in (1, channels) for value in values):
        return None
    stored, scale, *zero_point = values
    return (stored - sum(zero_point)) * scale, [maker]
