"""The fused operators that passes create, each with its definition and shape rule.

A fused layer keeps its `parts`. Where its rule here returns None, or a backend takes no fused
layers, the parts run in its place. So a backend may rely on what each rule checks.
"""

from collections.abc import Callable

from .layer import Layer
from .quantised import QUANTISED_RULES
from .shape_rules import convolution_shape
from .sizes import broadcast_shapes
from .tensor import Shape, Tensors

FusedRule = Callable[[Layer, Tensors], list[Shape] | None]
"""Maps static inputs to the outputs' shapes. The outputs' types are those of the parts."""


def _absent_or(name: str, shape: Shape, tensors: Tensors) -> bool:
    return not name or tensors[name].dims == shape


def _convolution(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedConv(x, w, bias?, residual?) = activation(Conv(x, w, bias) + residual).

    It has Conv's attributes. The residual has the output's shape.
    """
    shape = convolution_shape(layer, *(tensors[name].dims for name in layer.inputs[:2]))
    bias, residual = layer.input(2), layer.input(3)
    fits = _absent_or(bias, shape[1:2], tensors) and _absent_or(residual, shape, tensors)
    return [shape] if fits else None


def _product(x: str, w: str, bias: str, tensors: Tensors) -> Shape | None:
    rows, (depth, columns) = tensors[x].dims, tensors[w].dims
    fits = rows[-1:] == (depth,) and _absent_or(bias, (columns,), tensors)
    return (*rows[:-1], columns) if fits else None


def _matmul(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedMatMul(x, w, bias?, residual?) = activation(x @ w + bias + residual).

    x is [..., K]; w [K, N] and bias [N] are constants; the residual has the output's shape.
    Every MatMul and ordinary Gemm with constant weights becomes one.
    """
    shape = _product(layer.inputs[0], layer.inputs[1], layer.input(2), tensors)
    return [shape] if shape and _absent_or(layer.input(3), shape, tensors) else None


def _projections(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedProjections(x, w0, bias0?, w1, bias1?, ...) = x @ w0 + bias0, x @ w1 + bias1, ...

    Query, key and value, for example. The operands are as in FusedMatMul.
    """
    x, pairs = layer.inputs[0], zip(layer.inputs[1::2], layer.inputs[2::2], strict=True)
    shapes = [shape for w, bias in pairs if (shape := _product(x, w, bias, tensors))]
    return shapes if len(shapes) == len(layer.outputs) else None


def _attention(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedAttention(q, k, v, mask?) = softmax(scale * q @ k + mask) @ v, with attribute `scale`.

    q is [..., M, D], k [..., D, N] (already transposed) and v [..., N, E], with the same one or two
    leading sizes. The mask broadcasts to [..., M, N] and may hold minus infinity. With the
    attribute `zero_masked_rows`, a softmax that would be NaN (a wholly masked row) is 0. Where
    the mask is under the attribute `hides_below`, it takes the score's place, even a NaN's.
    The Reshape and Transpose layers around it stay in the graph, for a backend to treat as views.
    """
    q, k, v = (tensors[name].dims for name in layer.inputs[:3])
    if not (len(q) == len(k) == len(v) in (3, 4) and q[:-2] == k[:-2] == v[:-2]):
        return None
    return _attended(layer, tensors)


def _grouped_attention(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedGroupedAttention(q, k, v, mask?) is FusedAttention with fewer heads of keys and values.

    q is [B, H, M, D], k [B, G, D, N] and v [B, G, N, E]. Consecutive heads of q share one of k
    and v: H / G of them, which is the attribute `group_size`. The mask broadcasts to [B, H, M, N].
    """
    q, k, v = (tensors[name].dims for name in layer.inputs[:3])
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] and k[:2] == v[:2]):
        return None
    return _attended(layer, tensors) if q[1] == layer.attributes["group_size"] * k[1] else None


def _attended(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    q, k, v = (tensors[name].dims for name in layer.inputs[:3])
    scores = (*q[:-1], k[-1])
    mask = tensors[layer.inputs[3]].dims if layer.input(3) else ()
    fits = q[-1] == k[-2] and k[-1] == v[-2] and broadcast_shapes(mask, scores) == scores
    return [(*q[:-1], v[-1])] if fits else None


def _activation(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedActivation(x) = activation(x), for one that the model spells in several nodes."""
    return [tensors[layer.inputs[0]].dims]


def _gate(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedGate(a, b) = activation(a) * b, for a and b of one shape, as in a gated MLP."""
    a, b = (tensors[name].dims for name in layer.inputs)
    return [a] if a == b else None


def _rms_norm(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedRmsNorm(x, scale) = x / sqrt(mean(x * x) + epsilon) * scale, over the last axis.

    The scale is a constant vector as long as that axis.
    """
    x, scale = (tensors[name].dims for name in layer.inputs)
    return [x] if x and x[-1:] == scale else None


def _rotary(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedRotary(x, cos, sin) = x * cos + concat(-second half of x, first half of x) * sin.

    The halves are of the last axis, which cos and sin have whole. They broadcast along the others.
    """
    x, *tables = (tensors[name].dims for name in layer.inputs)
    fits = all(table[-1:] == x[-1:] and broadcast_shapes(table, x) == x for table in tables)
    return [x] if fits else None


def _cache_update(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """FusedCacheUpdate(pieces..., indices, updates) = ScatterND(Concat(pieces), indices, updates).

    The Concat is along the attribute `axis`, which is not negative.
    """
    axis, pieces = layer.attributes["axis"], [tensors[name].dims for name in layer.inputs[:-2]]
    before, after = pieces[0][:axis], pieces[0][axis + 1 :]
    fits = all(piece == (*before, piece[axis], *after) for piece in pieces)
    return [(*before, sum(piece[axis] for piece in pieces), *after)] if fits else None


def _block_matmul(layer: Layer, tensors: Tensors) -> list[Shape] | None:
    """QuantisedBlockMatMul(x, w, scale, zero_point?, bias?, residual?) is FusedMatMul of float32 x.

    The weights are (w - zero_point) * scale. w [K, N] has 4 or 8 bits, and each run of
    `block_size` of its rows shares one row of the scale and of the zero point.
    """
    x, w, scale = layer.inputs[:3]
    shape, (depth, columns) = _product(x, w, layer.input(4), tensors), tensors[w].dims
    blocks = (-(-depth // layer.attributes["block_size"]), columns)
    fits = all(_absent_or(name, blocks, tensors) for name in (scale, layer.input(3)))
    return [shape] if fits and shape and _absent_or(layer.input(5), shape, tensors) else None


FUSED_RULES: dict[str, FusedRule] = {
    "FusedConv": _convolution,
    "FusedMatMul": _matmul,
    "FusedProjections": _projections,
    "FusedAttention": _attention,
    "FusedGroupedAttention": _grouped_attention,
    "FusedActivation": _activation,
    "FusedCacheUpdate": _cache_update,
    "FusedGate": _gate,
    "FusedRmsNorm": _rms_norm,
    "FusedRotary": _rotary,
    "QuantisedBlockMatMul": _block_matmul,
    **QUANTISED_RULES,
}
