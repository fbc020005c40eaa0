"""Lowers MatMul, Gemm, their fused forms and attention."""

import math
from collections.abc import Sequence

import numpy as np

from ....graph import Activation, Layer, Tensors
from ..builder import Builder, pad_to_quads
from ..devices import GROUP_SIZE
from ..product import Product
from ..programs import Program
from ..views import FLOAT, MAX_ELEMENTS, View, round_up_to_quad
from .elementwise import map_elements
from .reductions import softmax
from .rule import Rule

_MAX_HEAD_SIZE = 64
"""The largest head size that attention.cl can keep in registers."""
_QUERIES_PER_GROUP = 32
_HEADS_INSIDE = 0, 2, 1, 3
"""A layout of attention's result that makes the usual Transpose and Reshape after it free."""


def _as_images(matrices: View) -> View:
    """View [outer, inner, m, k] as m one-pixel images, the form that `Product.a` takes."""
    return matrices.viewed(*matrices.shape[:3], 1, 1, matrices.shape[3])


def _dense_layer(
    builder: Builder, layer: Layer, pairs: Sequence[tuple[str, str]], residual: View | None
) -> list[View]:
    """Compute x @ w + bias for each (w, bias) of `pairs`, as one product.

    The weights are concatenated along n, and each result is a slice of the output.
    """
    x, tensors = builder.view(layer.inputs[0]), builder.tensors
    widths, m = [tensors[w].dims[1] for w, _ in pairs], math.prod(x.shape[:-1])
    names = [name for pair in pairs for name in pair if name]

    def side_by_side(slot: int) -> View:
        values = (
            np.asarray(tensors[pair[slot]].value) if pair[slot] else np.zeros(width, FLOAT)
            for pair, width in zip(pairs, widths, strict=True)
        )
        how = "side by side", tuple(pairs), slot
        return builder.derived(names, how, lambda: np.hstack([pad_to_quads(v, -1) for v in values]))

    b, a = side_by_side(0), builder.in_quads(builder.reshaped(x, (1, 1, m, x.shape[-1])))
    out = View.dense((1, 1, m, b.shape[1]))
    builder.multiply(
        Product(
            *(_as_images(a), b.viewed(1, 1, *b.shape), out),
            bias=side_by_side(1) if any(bias for _, bias in pairs) else None,
            residual=residual and builder.in_quads(builder.reshaped(residual, (1, 1, m, *widths))),
            activation=Activation.after(layer),
        )
    )
    results, start = [], 0
    for width in widths:
        results.append(out.sliced(3, range(start, start + width)).viewed(*x.shape[:-1], width))
        start += round_up_to_quad(width)
    return results


def _fused_matmul(builder: Builder, layer: Layer) -> list[View]:
    pair = layer.inputs[1], layer.input(2)
    return _dense_layer(builder, layer, [pair], builder.optional(layer, 3))


def _projections(builder: Builder, layer: Layer) -> list[View]:
    pairs = list(zip(layer.inputs[1::2], layer.inputs[2::2], strict=True))
    return _dense_layer(builder, layer, pairs, None)


def _batched_matmul(
    builder: Builder, a: View, b: View, order: Sequence[int] = (0, 1, 2, 3)
) -> View:
    """Compute a @ b with broadcast batch axes. Both have at least two axes.

    `order` is the memory order of the result's [outer, inner, m, n].
    """
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, _), n = a.shape[-2:], b.shape[-1]
    two_axes = math.prod(batch[:-1]), math.prod(batch[-1:])

    def operand(view: View) -> View:
        view = builder.in_quads(view)
        matrix = view.shape[-2:]
        return builder.reshaped(view.broadcast((*batch, *matrix)), (*two_axes, *matrix))

    out = View.ordered((*two_axes, m, round_up_to_quad(n)), order)
    builder.multiply(Product(_as_images(operand(a)), operand(b), out))
    return out.sliced(3, range(n)).viewed(*batch, m, n)


def _matmul(builder: Builder, layer: Layer) -> View:
    a, b = map(builder.view, layer.inputs)
    if b.rank <= 2:
        a = builder.reshaped(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    a, b = a.viewed(1, a.size) if a.rank == 1 else a, b.viewed(b.size, 1) if b.rank == 1 else b
    return _batched_matmul(builder, a, b).viewed(*builder.output_shape(layer))


def _gemm(builder: Builder, layer: Layer) -> View:
    get = layer.attributes.get

    def oriented(slot: int, flag: str) -> View:
        return builder.view(layer.inputs[slot]).transposed((1, 0) if get(flag) else (0, 1))

    def scaled(x: View, name: str) -> View:
        factor = get(name, 1.0)
        return x if factor == 1 else map_elements(builder, "Mul", x, builder.scalar(factor, FLOAT))

    result = scaled(_batched_matmul(builder, oriented(0, "transA"), oriented(1, "transB")), "alpha")
    addend = builder.optional(layer, 2) if get("beta", 1.0) else None
    return map_elements(builder, "Add", result, scaled(addend, "beta")) if addend else result


def _attention(builder: Builder, layer: Layer) -> View:
    """Lower attention to the fused kernel, or for large heads to two products and a softmax."""
    q, k, v = map(builder.view, layer.inputs[:3])
    mask, scale = builder.optional(layer, 3), float(layer.attributes.get("scale", 1.0))
    zero_masked_rows = bool(layer.attributes.get("zero_masked_rows"))
    hides_below = float(layer.attributes.get("hides_below", -math.inf))
    if max(q.shape[-1], v.shape[-1]) > _MAX_HEAD_SIZE:
        scores = _batched_matmul(builder, q, k)
        weights = softmax(
            builder,
            scores,
            q.rank - 1,
            scale=scale,
            mask=mask,
            hides_below=hides_below,
            zero_masked_rows=zero_masked_rows,
        )
        return _batched_matmul(builder, weights, v, _HEADS_INSIDE)
    shape = builder.output_shape(layer)
    q, k, v = (view.broadcast((1, *view.shape)[-4:]) for view in (q, k, v))
    q, k, v = map(builder.in_quads, (q, k.transposed((0, 1, 3, 2)), v))
    (outer, heads, m, depth), (n, width) = q.shape, v.shape[2:]
    out = View.ordered((outer, heads, m, width), _HEADS_INSIDE)
    views = out, q, k, v, mask and mask.broadcast((outer, heads, m, n))
    builder.launch(
        Program.of(
            "attention", QUERIES=_QUERIES_PER_GROUP, HEAD_QUADS=depth // 4, VALUE_QUADS=width // 4
        ),
        "attention",
        outer * heads * -(-m // _QUERIES_PER_GROUP) * GROUP_SIZE,
        *views,
        *(view.strides if view else (0,) * 4 for view in views),
        *(heads, m, n, scale, hides_below, int(zero_masked_rows)),
    )
    return out.sliced(3, range(shape[-1])).viewed(*shape)


def _only_matrices(layer: Layer, tensors: Tensors) -> str | None:
    ranks = {tensors[name].rank for name in layer.inputs[:2]}
    return None if ranks <= {2, None} else "its Gemm takes only matrices"


def _intermediates_fit(layer: Layer, tensors: Tensors) -> str | None:
    """Decline a layer whose temporaries would exceed MAX_ELEMENTS.

    Broadcast operands, attention scores and concatenated weights are not graph tensors, so the
    general size check misses them.
    """
    if not all(tensors[name].is_static for name in (*layer.reads, *layer.writes)):
        return None
    a, b = (tensors[name].dims for name in layer.inputs[:2])
    batch = math.prod(np.broadcast_shapes(a[:-2], b[:-2])) if len(b) > 2 else 0
    sizes = (math.prod(a[-2:]), math.prod(b[-2:]), math.prod((*a[-2:-1], b[-1])))
    groups = layer.writes, layer.reads[1:] if layer.op == "FusedProjections" else ()
    largest = max(batch * max(sizes), *(sum(tensors[x].size for x in names) for names in groups))
    return None if largest <= MAX_ELEMENTS else f"it needs more than {MAX_ELEMENTS:,} elements"


RULES = {
    "FusedMatMul": Rule(_fused_matmul),
    "FusedProjections": Rule(_projections, (_intermediates_fit,)),
    "FusedAttention": Rule(_attention, (_intermediates_fit,)),
    "MatMul": Rule(_matmul, (_intermediates_fit,)),
    "Gemm": Rule(_gemm, (_only_matrices,)),
}
