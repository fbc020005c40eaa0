"""Fast shape rules for the common operators, given static input shapes.

`onnx` knows these too, but asking it costs ten times as much, and a plan asks once a layer. A rule
returns None to leave the case to `onnx`, and raises ValueError for operands that do not fit.
"""

import math
from collections.abc import Callable

from . import operands
from .einsum import einsum_shape
from .forest import forest_of
from .layer import Layer
from .resampling import known_axes
from .sizes import broadcast_shapes, indices, is_symbolic, length
from .tensor import Shape, Tensors
from .window import Window

ShapeRule = Callable[[Layer, list[Shape], Tensors], list[Shape] | None]


def convolution_shape(layer: Layer, x: Shape, w: Shape) -> Shape:
    """The output shape of a convolution of `x` with weights `w`."""
    group = layer.attributes.get("group", 1)
    if len(x) < 3 or len(w) != len(x) or group < 1 or x[1] != w[1] * group or w[0] % group:
        raise ValueError(f"weights {w} in {group} group(s) do not suit an input of {x}")
    return (x[0], w[0], *Window.of(layer, x[2:], w[2:]).output)


def reshaped(shape: Shape, wanted: list[int], allow_zero: bool) -> Shape:
    """Reshape's target, with 0 and -1 resolved."""
    sizes = [shape[i] if n == 0 and not allow_zero else n for i, n in enumerate(wanted)]
    total, known = math.prod(shape), math.prod(n for n in sizes if n != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes[sizes.index(-1)] = total // known
    if any(n < 0 for n in sizes) or math.prod(sizes) != total:
        raise ValueError(f"{shape} cannot be reshaped to {tuple(wanted)}")
    return tuple(sizes)


def _same(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    return shapes[:1]


def _broadcast(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    return [broadcast_shapes(*shapes)]


def _softmax(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    operands.axis_of(layer.attributes.get("axis", -1), len(shapes[0]))
    return shapes[:1]


def _layer_norm(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    x = shapes[0]
    axis = operands.axis_of(layer.attributes.get("axis", -1), len(x))
    if _broadcast(layer, shapes, tensors) != [x] and any(s != x[axis:] for s in shapes[1:]):
        raise ValueError(f"scale and bias {shapes[1:]} do not suit an input of {x}")
    statistics = (*x[:axis], *[1] * (len(x) - axis))
    return [x, statistics, statistics]


def _per_channel(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    channels = shapes[0][1:2] or (1,)
    if any(shape != channels for shape in shapes[1:]):
        raise ValueError(f"parameters {shapes[1:]} do not suit an input of {shapes[0]}")
    return [shapes[0], channels, channels]


def _convolution(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    return _with_bias(convolution_shape(layer, *shapes[:2]), shapes[2:])


def _transposed(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    (x, w), group = shapes[:2], layer.attributes.get("group", 1)
    if len(x) < 3 or len(w) != len(x) or group < 1 or x[1] != w[0] or w[0] % group:
        raise ValueError(f"weights {w} in {group} group(s) do not suit an input of {x}")
    window = Window.of_transposed(layer, x[2:], w[2:])
    return _with_bias((x[0], w[1] * group, *window.output), shapes[2:])


def _with_bias(output: Shape, bias: list[Shape]) -> list[Shape]:
    if bias not in ([], [output[1:2]]):
        raise ValueError(f"a bias of {bias[0]} does not suit {output[1]} output channels")
    return [output]


def _pool(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    return [(*shapes[0][:2], *Window.of(layer, shapes[0][2:]).output)] * 2


def _global_pool(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    return [(*shapes[0][:2], *[1] * (len(shapes[0]) - 2))]


def _matmul(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    a, b = shapes[:2]
    if not a or not b or a[-1] != b[-2:][0]:
        raise ValueError(f"{a} and {b} cannot be multiplied as matrices")
    batch = broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    return [(*batch, *a[-2:-1], *b[1:][-1:])]


def _gemm(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    if len(shapes[0]) != 2:  # allowed from opset 29 on
        return None
    a = shapes[0][::-1] if layer.attributes.get("transA") else shapes[0]
    b = shapes[1][::-1] if layer.attributes.get("transB") else shapes[1]
    if len(b) != 2 or a[1] != b[0]:
        raise ValueError(f"{a} and {b} cannot be multiplied as matrices")
    if broadcast_shapes((a[0], b[1]), *shapes[2:]) != (a[0], b[1]):
        raise ValueError(f"a bias of {shapes[2]} does not suit a product of {(a[0], b[1])}")
    return [(a[0], b[1])]


def _reshape(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    wanted = operands.integers(layer, 1, tensors)
    if wanted is None:
        return None
    return [reshaped(shapes[0], wanted, bool(layer.attributes.get("allowzero")))]


def _flatten(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    x, axis = shapes[0], layer.attributes.get("axis", 1)
    axis = axis if axis == len(x) else operands.axis_of(axis, len(x))
    return [(math.prod(x[:axis]), math.prod(x[axis:]))]


def _squeeze(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    x, axes = shapes[0], operands.integers(layer, 1, tensors)
    if axes is None:
        return None
    gone = operands.axes_of(axes, len(x)) or [i for i, size in enumerate(x) if size == 1]
    if any(x[axis] != 1 for axis in gone):
        raise ValueError(f"axes {axes} of {x} cannot be squeezed")
    return [tuple(size for i, size in enumerate(x) if i not in gone)]


def _unsqueeze(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    axes, sizes = operands.integers(layer, 1, tensors), list(shapes[0])
    if axes is None:
        return None
    for axis in sorted(operands.axes_of(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return [tuple(sizes)]


def _transpose(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    return [tuple(shapes[0][axis] for axis in operands.permutation(layer, len(shapes[0])))]


def _expand(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    wanted = operands.integers(layer, 1, tensors)
    return None if wanted is None else _broadcast(layer, [shapes[0], tuple(wanted)], tensors)


def _concat(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    x = shapes[0]
    axis = operands.axis_of(layer.attributes["axis"], len(x))
    if any((len(s), s[:axis], s[axis + 1 :]) != (len(x), x[:axis], x[axis + 1 :]) for s in shapes):
        raise ValueError(f"shapes {shapes} cannot be joined along axis {axis}")
    return [(*x[:axis], sum(shape[axis] for shape in shapes), *x[axis + 1 :])]


def _split(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    x, sizes = shapes[0], operands.split_sizes(layer, tensors)
    axis = operands.axis_of(layer.attributes.get("axis", 0), len(x))
    return None if sizes is None else [(*x[:axis], size, *x[axis + 1 :]) for size in sizes]


def _slice(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    ranges = operands.slice_ranges(layer, tensors)
    return None if ranges is None else [tuple(map(length, ranges))]


def _gather(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    x, axis = shapes[0], operands.axis_of(layer.attributes.get("axis", 0), len(shapes[0]))
    return [(*x[:axis], *shapes[1], *x[axis + 1 :])]


def _gather_nd(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    (x, picks), first = shapes, layer.attributes.get("batch_dims", 0)
    fits = picks and 0 <= first < len(picks) and 1 <= picks[-1] <= len(x) - first
    return [(*picks[:-1], *x[first + picks[-1] :])] if fits and x[:first] == picks[:first] else None


def _reduce(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    axes, keep = operands.reduced_axes(layer, tensors), layer.attributes.get("keepdims", 1)
    if axes is None:
        return None
    return [tuple(1 if i in axes else n for i, n in enumerate(shapes[0]) if keep or i not in axes)]


def _shape(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    return [(len(shapes[0][layer.attributes.get("start") : layer.attributes.get("end")]),)]


def _resize(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    axes = known_axes(layer, tensors)
    return None if axes is None else [tuple(axis.new for axis in axes)]


def _top_k(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    x, given = shapes[0], operands.integers(layer, 1, tensors)
    if given is None:
        return None
    axis = operands.axis_of(layer.attributes.get("axis", -1), len(x))
    if len(given) != 1 or not 0 <= given[0] <= x[axis]:
        raise ValueError(f"k is {given}, and must be one number from 0 to {x[axis]}")
    return [(*x[:axis], given[0], *x[axis + 1 :])] * 2


def _trees(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    (rows, columns), forest = shapes[0], forest_of(layer)
    if columns < forest.columns:
        raise ValueError(f"the trees read {forest.columns} features, and a row has {columns}")
    return [(rows, forest.targets)]


def _filled(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    wanted = operands.integers(layer, 0, tensors)
    return None if wanted is None or len(shapes[0]) != 1 else [broadcast_shapes(tuple(wanted))]


def _range(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    bounds = operands.range_bounds(layer, tensors)
    return None if bounds is None else [(indices(*bounds).count,)]


def _tile(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    repeats = operands.integers(layer, 1, tensors)
    if repeats is None or shapes[1] != (len(shapes[0]),) or any(n < 0 for n in repeats):
        return None
    return [tuple(size * n for size, n in zip(shapes[0], repeats, strict=True))]


def _pad(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    if (widths := operands.pad_widths(layer, tensors)) is None:
        return None
    shape = tuple(size + sum(pair) for size, pair in zip(shapes[0], widths, strict=True))
    return None if any(size < 0 for size in shape) else [shape]


def _blocks(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    if not is_symbolic(shapes[0]):
        return None
    (batch, depth, *plane), block = shapes[0], layer.attributes["blocksize"]
    if layer.op == "DepthToSpace":
        shape = (batch, depth // block**2, *(size * block for size in plane))
    else:
        shape = (batch, depth * block**2, *(size // block for size in plane))
    fits = block > 0 and len(plane) == 2 and math.prod(shape) == math.prod(shapes[0])
    return [shape] if fits else None


def _dynamic_quantize(layer: Layer, shapes: list[Shape], tensors: Tensors) -> list[Shape] | None:
    return [shapes[0], (), ()]


REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"

_RULES: dict[str, ShapeRule] = {
    "Abs Cast Ceil Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsNaN": _same,
    "LeakyRelu Log Neg Not Reciprocal Relu Round Sigmoid Sign Sin Softplus Sqrt Tanh": _same,
    "DequantizeLinear QuantizeLinear": _same,
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul": _broadcast,
    "BitShift BitwiseAnd BitwiseOr BitwiseXor Or Pow Sub Sum Where Xor": _broadcast,
    "LogSoftmax Softmax": _softmax,
    "LayerNormalization": _layer_norm,
    "BatchNormalization InstanceNormalization": _per_channel,
    "Conv": _convolution,
    "ConvInteger": lambda layer, shapes, _: [convolution_shape(layer, *shapes[:2])],
    "QLinearConv": lambda layer, shapes, _: [convolution_shape(layer, shapes[0], shapes[3])],
    "ConvTranspose": _transposed,
    "AveragePool LpPool MaxPool": _pool,
    "GlobalAveragePool GlobalMaxPool": _global_pool,
    "MatMul MatMulInteger": _matmul,
    "Gemm": _gemm,
    "Einsum": lambda layer, shapes, _: [einsum_shape(layer, shapes)],
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Expand": _expand,
    "Concat": _concat,
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherND": _gather_nd,
    " ".join(f"Reduce{kind}" for kind in REDUCTIONS.split()): _reduce,
    "Resize": _resize,
    "Shape": _shape,
    "TopK": _top_k,
    "ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleRegressor": _trees,
    "ConstantOfShape": _filled,
    "Range": _range,
    "Tile": _tile,
    "Pad": _pad,
    "DepthToSpace SpaceToDepth": _blocks,
    "DynamicQuantizeLinear": _dynamic_quantize,
}
SHAPE_RULES = {op: rule for ops, rule in _RULES.items() for op in ops.split()}
ELEMENTWISE = {op for op, rule in SHAPE_RULES.items() if rule in (_same, _broadcast)}
"""Operators whose output's shape never depends on an input's value."""
