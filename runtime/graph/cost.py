"""Counts a layer's nominal FLOPs and memory traffic, whatever a backend really spends.

A multiply-add is two operations. A convolution is counted as done directly, even where Winograd
does less. Any other function of a value, `exp` included, is one operation.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from .layer import Layer
from .shape_rules import REDUCTIONS


class Operand(Protocol):
    """What the rules read of a tensor.

    Its sizes may be polynomials, so a rule may only add and multiply them.
    """

    @property
    def is_static(self) -> bool: ...
    @property
    def rank(self) -> int | None: ...
    @property
    def dims(self) -> tuple[Any, ...]: ...
    @property
    def size(self) -> Any: ...
    @property
    def nbytes(self) -> Any: ...


_Rule = Callable[[Layer, list[Operand], Operand], Any]


def _per_output(operations: int) -> _Rule:
    return lambda layer, inputs, output: operations * output.size


def _convolution(weights_slot: int) -> _Rule:
    return lambda layer, x, output: 2 * output.size * math.prod(x[weights_slot].dims[1:])


def _matmul(layer: Layer, inputs: list[Operand], output: Operand) -> Any:
    return 2 * output.size * inputs[0].dims[-1]


def _pool(layer: Layer, inputs: list[Operand], output: Operand) -> Any:
    return output.size * math.prod(layer.attributes["kernel_shape"])


def _gemm(layer: Layer, inputs: list[Operand], output: Operand) -> Any:
    return 2 * output.size * inputs[1].dims[1 if layer.attributes.get("transB") else 0]


def _projections(layer: Layer, inputs: list[Operand], output: Operand) -> Any:
    return sum(2 * inputs[0].size * w.dims[1] for w in inputs[1:] if w.rank == 2)


def _attention(layer: Layer, inputs: list[Operand], output: Operand) -> Any:
    q, k, v = (tensor.dims for tensor in inputs[:3])
    return math.prod(q[:-1]) * k[-1] * (2 * q[-1] + 2 * v[-1] + 5)


_RULES: dict[str, _Rule] = {
    "Conv FusedConv ConvInteger QuantisedConv": _convolution(1),
    "QLinearConv": _convolution(3),
    "ConvTranspose QuantisedConvTranspose": lambda _, x, y: (
        2 * x[0].size * math.prod(x[1].dims[1:])
    ),
    "MatMul FusedMatMul MatMulInteger QLinearMatMul QuantisedMatMul QuantisedBlockMatMul": _matmul,
    "Gemm": _gemm,
    "FusedProjections": _projections,
    "FusedAttention FusedGroupedAttention": _attention,
    "FusedGate": _per_output(2),
    "FusedRotary": _per_output(3),
    "FusedRmsNorm": _per_output(4),
    "AveragePool LpPool MaxPool QuantisedPool": _pool,
    "ArgMax ArgMin GlobalAveragePool GlobalMaxPool QuantisedMean "
    + " ".join(f"Reduce{kind}" for kind in REDUCTIONS.split()): lambda _, x, y: x[0].size,
    "LogSoftmax Softmax": _per_output(5),
    "GroupNormalization InstanceNormalization LayerNormalization": _per_output(7),
    "BatchNormalization DequantizeLinear QuantizeLinear": _per_output(2),
    "DynamicQuantizeLinear QuantisedRanges": _per_output(4),
    "QuantisedBinary QuantisedLookup": _per_output(1),
    "QuantisedResize": _per_output(6),
    "Abs Add Ceil Clip Cos Div Elu Equal Erf Exp Floor FusedActivation Gelu Greater HardSigmoid "
    "HardSwish LeakyRelu Less Log Max Min Mul Neg Pow PRelu Reciprocal Relu Round Sigmoid Sin "
    "Softplus Sqrt Sub Sum Swish Tanh Where": _per_output(1),
    "Cast Concat DepthToSpace Expand Flatten Gather Identity Pad Reshape Slice SpaceToDepth Split "
    "FusedCacheUpdate Squeeze Tile Transpose Unsqueeze": _per_output(0),
}
_FLOPS = {op: rule for ops, rule in _RULES.items() for op in ops.split()}


def flops(layer: Layer, tensors: Mapping[str, Operand]) -> Any:
    """The layer's operation count; None where there is no rule, or a shape is not known."""
    rule = _FLOPS.get(layer.op)
    if rule is None:
        counts = [flops(part, tensors) for part in layer.parts]
        return sum(filter(None, counts)) if counts and None not in counts else None
    inputs, output = [tensors[name] for name in layer.reads], tensors[layer.writes[0]]
    for tensor in (output, *inputs):
        if not tensor.is_static:
            return None
    return rule(layer, inputs, output)


def traffic(layer: Layer, tensors: Mapping[str, Operand]) -> Any:
    """The bytes that the layer reads and writes, each tensor counted once."""
    total, names = 0, layer.reads + layer.writes
    for name in set(names):
        if not (tensor := tensors[name]).is_static:
            return None
        total += tensor.nbytes
    if layer.op in ("Gather", "Slice"):  # these read only as much of their table as they write
        total += tensors[names[-1]].nbytes + -1 * tensors[names[0]].nbytes
    return total


def operands(layer: Layer) -> tuple[str, ...]:
    """The tensors on which the layer's costs depend."""
    own = layer.reads + layer.writes
    if layer.op in _FLOPS or not layer.parts:
        return own
    return own + tuple(name for part in layer.parts for name in operands(part))
