"""Nominal FLOPs and bytes of another runtime's rows, from their shapes alone.

They are counted as our runtime counts them: a multiply-add is two operations, and any other
function of a value is one. A tap sees no attributes, so an operator that needs one has no FLOPs.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

from ...pipe.model.polynomial import Size
from ...pipe.model.structure import SymbolicShape

_Shapes = Sequence[SymbolicShape]
_Rule = Callable[[_Shapes, SymbolicShape], "Size | None"]


def _product(sizes: Iterable[Size]) -> Size:
    one: Size = 1
    return reduce(mul, sizes, one)


def _per_output(operations: int) -> _Rule:
    return lambda inputs, output: _product(output) * operations


def _convolution(inputs: _Shapes, output: SymbolicShape) -> "Size | None":
    weights = [shape for shape in inputs[1:] if len(shape) == len(output)]
    if not weights or weights[0] == output:  # they were packed, and that is a fused sum's input
        return None
    return _product((2, *output, *weights[0][1:]))


def _gemm(inputs: _Shapes, output: SymbolicShape) -> Size:
    return _product((2, *inputs[0], output[-1]))  # whether or not the input is transposed


_MATMULS = "MatMul FusedMatMul MatMulInteger MatMulIntegerToFloat MatMulNBits QLinearMatMul"
_RULES: dict[str, _Rule] = {
    "Conv FusedConv ConvInteger QLinearConv": _convolution,
    "ConvTranspose": lambda x, _: _product((2, *x[0], *x[1][1:])),
    f"{_MATMULS} DynamicQuantizeMatMul": lambda x, y: _product((2, *y, x[0][-1])),
    "Gemm FusedGemm QGemm": _gemm,
    "ArgMax ArgMin GlobalAveragePool GlobalMaxPool ReduceL2 ReduceMax ReduceMean ReduceMin "
    "ReduceSum": lambda x, _: _product(x[0]),
    "LogSoftmax Softmax": _per_output(5),
    "GroupNormalization InstanceNormalization LayerNormalization": _per_output(7),
    "SkipLayerNormalization": _per_output(8),
    "BatchNormalization BiasGelu DequantizeLinear QuantizeLinear": _per_output(2),
    "DynamicQuantizeLinear": _per_output(4),
    "Abs Add Clip Cos Div Elu Equal Erf Exp FastGelu Gelu Greater HardSigmoid HardSwish LeakyRelu "
    "Less Log Max Min Mul Neg Pow PRelu QuickGelu Reciprocal Relu Sigmoid Sin Softplus Sqrt Sub "
    "Swish Tanh Where": _per_output(1),
    "Cast Concat Expand Flatten Gather Identity Pad ReorderInput ReorderOutput Reshape Shape "
    "Slice Split Squeeze Tile Transpose Unsqueeze": _per_output(0),
}
_FLOPS = {op: rule for ops, rule in _RULES.items() for op in ops.split()}
_VIEWS = frozenset(("Flatten", "Identity", "Reshape", "Shape", "Squeeze", "Unsqueeze"))


@dataclass(frozen=True, slots=True)
class OperatorCost:
    """The `Cost` of an ONNX operator, given the bytes of an element of each input and output."""

    op: str
    item_bytes: tuple[int | None, ...]

    def __call__(self, inputs: _Shapes, outputs: _Shapes) -> tuple["Size | None", "Size | None"]:
        shapes = (*inputs, *outputs)
        if self.op not in _FLOPS or not inputs or not outputs or any(-1 in x for x in shapes):
            return None, None
        try:
            return _FLOPS[self.op](inputs, outputs[0]), self._traffic(inputs, outputs)
        except IndexError:  # a scalar, or an input that the runtime does not show
            return None, None

    def _traffic(self, inputs: _Shapes, outputs: _Shapes) -> "Size | None":
        widths, shapes = [x for x in self.item_bytes if x], [*inputs, *outputs]
        if len(widths) != len(shapes):
            return None
        if self.op in _VIEWS:
            return 0
        if self.op in ("Gather", "Slice"):  # these read only as much as they write
            return _product((2, widths[-1], *outputs[0]))
        if _FLOPS[self.op] is _convolution and _convolution(inputs, outputs[0]) is None:
            return None
        is_product = "MatMul" in self.op or "Gemm" in self.op
        if is_product and all(len(x) < 2 for x in inputs[1:]):  # packed weights are not shown
            if self.op not in ("MatMul", "FusedMatMul", "Gemm", "FusedGemm"):
                return None
            shapes.append((inputs[0][-1], outputs[0][-1]))
            widths.append(widths[0])
        total: Size = 0
        for shape, width in zip(shapes, widths, strict=True):
            total += _product((width, *shape))
        return total
