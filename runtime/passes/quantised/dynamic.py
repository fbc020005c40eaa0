"""Fuses dynamically quantised products, whose input is quantised anew in each inference."""

import numpy as np

from ...graph import Layer
from ..editor import Editor, is_op, other_operand
from ..patterns import Pattern, matches
from .products import Product, finish

_LOW: Pattern = ("Min", ("ReduceMin", "x", "axes"), 0.0)
_SPAN: Pattern = ("Sub", ("Max", ("ReduceMax", "x", "axes"), 0.0), _LOW)
_SCALE: Pattern = ("Where", ("Greater", _SPAN, 0.0), ("Div", _SPAN, 255.0), 1.0)
_RANGES: Pattern = ("QuantizeLinear", "x", _SCALE, ("QuantizeLinear", ("Neg", _LOW), _SCALE))


def recognise_ranges(editor: Editor) -> None:
    """Make a QuantisedRanges of DynamicQuantizeLinear's formula applied along the first axis."""
    for last in editor.layers("QuantizeLinear"):
        outputs = (last.outputs[0], last.inputs[1], last.input(2))
        match = next(matches(editor, outputs[0], _RANGES, *outputs[1:]), None)
        if match is None:
            continue
        x, axes = editor.tensors[match.tensors["x"]], editor.constant(match.tensors["axes"])
        conversions = match.layers_of("QuantizeLinear")
        if (
            x.dtype == np.float32
            and axes is not None
            and axes.tolist() == list(range(1, x.rank or 0)) != []
            and all(
                layer.attributes == {"axis": 0} and not layer.input(2) for layer in conversions[1:]
            )
            and last.attributes == {"axis": 0}
            and editor.tensors[outputs[1]].rank == 1
        ):
            editor.fuse(match.layers, "QuantisedRanges", [match.tensors["x"]], outputs, main=last)


def fuse_integer_products(editor: Editor) -> None:
    """Fuse MatMulInteger and ConvInteger with the scaling to float32 that usually follows."""
    for layer in editor.layers("ConvInteger", "MatMulInteger"):
        op, (x, w) = layer.op.removesuffix("Integer"), layer.inputs[:2]
        zero = editor.constant(layer.inputs[3]) if layer.input(3) else np.zeros(1)
        if zero is None or zero.ndim > 1 or (op == "Conv" and editor.constant(w) is None):
            continue
        if layer.input(2) and editor.tensors[layer.inputs[2]].shape not in ((), (1,)):
            continue
        if zero.size > 1 and editor.constant(w) is None:
            continue
        product = Product(
            layer, op, [layer], x, w, "", layer.input(2), np.ones(1, np.float32), zero
        )
        if scaled := _scaled(editor, product):
            finish(editor, scaled, "")
        else:
            product.fuse(editor, [], "", "")


def _scaled(editor: Editor, product: Product) -> Product | None:
    """Extend the product over Cast(sums) * (input scale * weight scale); None if that is absent."""
    cast = _next(editor, product.main, "Cast")
    multiply = cast and _next(editor, cast, "Mul")
    if not cast or not multiply or editor.tensors[cast.outputs[0]].dtype != np.float32:
        return None
    scales = editor.producer(other_operand(multiply, cast.outputs[0]))
    if scales is None or not is_op(scales, "Mul"):
        return None
    for computed, fixed in (scales.inputs, scales.inputs[::-1]):
        value = editor.constant(fixed)
        if value is None or value.ndim > 1 or editor.tensors[computed].shape not in ((), (1,)):
            continue
        if value.size == 1 or product.op == "MatMul":
            layers = [product.main, cast, scales, multiply]
            return product._replace(layers=layers, scale=computed, weight_scale=value)
    return None


def _next(editor: Editor, layer: Layer, op: str) -> Layer | None:
    reader = editor.sole_reader(layer.outputs[0])
    return reader if is_op(reader, op) else None
