"""Expands the QLinear operators, onnxruntime's own included, into QDQ groups."""

import numpy as np

from ...graph import OPSET, Graph, Layer, Tensor
from ..expansion import Expansion

_ONNXRUNTIME = "com.microsoft"

_FORMS: dict[tuple[str, str], tuple[str, tuple[int, ...], int]] = {
    ("", "QLinearConv"): ("Conv", (0, 3), 6),
    ("", "QLinearMatMul"): ("MatMul", (0, 3), 6),
    (_ONNXRUNTIME, "QGemm"): ("Gemm", (0, 3), 7),
    (_ONNXRUNTIME, "QLinearConcat"): ("Concat", (), 0),
    **{(_ONNXRUNTIME, f"QLinear{op}"): (op, (0, 3), 6) for op in ("Add", "Mul")},
    **{
        (_ONNXRUNTIME, f"QLinear{op}"): (op, (0,), 3)
        for op in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
}
"""The float operator, the slots of its operands, and the slot of the result's scale.

An operand is followed by its scale and zero point, and the result's scale by its zero point.
"""

_BIAS_SLOT = {"Conv": 8, "Gemm": 6}


def expand_qlinear(layer: Layer, graph: Graph, tensors: dict[str, Tensor]) -> list[Layer]:
    """Expand a QLinear operator with constant scales into its group; keep any other layer."""
    if (layer.domain, layer.op) not in _FORMS or len(layer.outputs) != 1:
        return [layer]
    op, slots, result = _FORMS[layer.domain, layer.op]
    slots = slots or tuple(range(2, len(layer.inputs), 3))
    scales = [tensors[name].value for slot in slots if (name := layer.input(slot + 1))]
    fixed = [scale for scale in scales if scale is not None and scale.dtype == np.float32]
    attributes = dict(layer.attributes)
    version = 11 if attributes.pop("opset", 13) < 13 else OPSET  # of a QLinearSoftmax's Softmax
    if not slots or len(fixed) < len(slots) or attributes.pop("channels_last", 0):
        return [layer]
    if fixed[0].size > 1 or fixed[-1].ndim > 1 or not all(map(layer.input, slots)):
        return [layer]

    e = Expansion(layer, graph, tensors)
    axis = 0 if op == "Conv" or attributes.get("transB") else -1
    real = [e.add("DequantizeLinear", *map(layer.input, range(i, i + 3)), axis=axis) for i in slots]
    if op in _BIAS_SLOT and (bias := layer.input(_BIAS_SLOT[op])):
        factor = fixed[0].reshape(()) * np.float32(attributes.get("alpha", 1))
        bias_scale = e.add("Mul", layer.inputs[slots[1] + 1], e.constant(factor))
        real.append(e.add("DequantizeLinear", bias, bias_scale, axis=-1))
    (y,) = e.append(op, tuple(real), attributes, version=version)
    if layer.input(result):
        dtype = tensors[layer.inputs[slots[0]]].dtype
        zero_point = layer.input(result + 1) or e.constant(0, dtype)
        y = e.add("QuantizeLinear", y, layer.inputs[result], zero_point)
    return e.giving(y)
