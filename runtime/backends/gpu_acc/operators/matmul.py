"""Lowers MatMul, Gemm and their fused forms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Activation, Layer, Tensors
from ....graph.sizes import broadcast_shapes
from ..builder import Builder, narrowed, padded
from ..norm_folding import epsilon_of
from ..product import POINTWISE_WINDOW, Precision, Product, RowNorm
from ..views import FLOAT, View, round_up
from .elementwise import map_elements
from .rule import Rule, largest, padded_size


def _as_images(matrices: View) -> View:
    """View [outer, inner, m, k] as m one-pixel images, the form that `Product.a` takes."""
    return matrices.viewed(*matrices.shape[:3], 1, 1, matrices.shape[3])


def swapped(matrices: View) -> View:
    """Transpose the last two axes."""
    return matrices.transposed((*range(matrices.rank - 2), matrices.rank - 1, matrices.rank - 2))


def _rows_as_stored(builder: Builder, x: View) -> tuple[View, list[int]]:
    """Return a view of x's rows, and the order of its axes in which they are one matrix.

    A product can take its rows in any order, so a sequence-first tensor needs no copy.
    """
    original, k, forms = builder.originals.get(x.block), x.shape[-1], [x]
    if original and x.is_dense and x.size == original.size:
        cuts = (i for i in range(original.rank) if math.prod(original.shape[i:]) == k)
        forms[:0] = filter(None, (original.reshaped((*original.shape[:i], k)) for i in cuts))
    for form in forms:
        order = [*(axis for axis in form.order if axis < form.rank - 1), form.rank - 1]
        if form.transposed(order).reshaped((x.size // k, k)):
            return form, order
    return x, list(range(x.rank))


def _constant_operands(
    builder: Builder, layer: Layer, pairs: Sequence[tuple[str, str]]
) -> tuple[View, View | None, RowNorm | None]:
    """Upload the weights and biases of `pairs` side by side, with any norm folded into them."""
    tensors, fold = builder.tensors, builder.folded.get(layer)
    dtype, tensor = precision = builder.precision(layer)
    names = [name for pair in pairs for name in pair if name] + (fold.constants if fold else [])

    def weights_of(pair: tuple[str, str]) -> NDArray[Any]:
        value = np.asarray(tensors[pair[0]].value)
        return narrowed(fold.scaled(value) if fold else value, dtype)

    def bias_of(pair: tuple[str, str]) -> NDArray[Any]:
        weights = np.asarray(tensors[pair[0]].value)
        value = np.asarray(tensors[pair[1]].value if pair[1] else np.zeros(weights.shape[1]), FLOAT)
        return fold.shifted(value, weights) if fold else value

    def side_by_side(part_of: Callable[[tuple[str, str]], NDArray[Any]]) -> NDArray[Any]:
        return np.hstack([padded(part_of(pair), precision.lanes, -1) for pair in pairs])

    whole = functools.cache(lambda: side_by_side(weights_of))

    def weights_and_bias() -> list[NDArray[Any]]:
        weights = padded(whole().T, precision.lanes, -1) if tensor else whole()
        has_bias = any(name for _, name in pairs) or (fold and fold.norm.input(2))
        return [weights[None, None], *([side_by_side(bias_of)] if has_bias else [])]

    def column_sums() -> NDArray[Any]:
        return np.asarray(whole().sum(0, np.float64), FLOAT)

    b, *rest = builder.derived_together(names, ("weights", *pairs, precision), weights_and_bias)
    b = swapped(b) if tensor else b
    bias = rest[0] if rest else None
    if fold is None or fold.rows is None:
        return b, bias, None
    is_centred = fold.norm.op == "LayerNormalization"
    sums = builder.derived(names, ("column sums", *pairs), column_sums) if is_centred else None
    return b, bias, RowNorm(sums, epsilon_of(fold.norm), fold.kept)


def _dense_layer(
    builder: Builder, layer: Layer, pairs: Sequence[tuple[str, str]], residual: View | None
) -> list[View]:
    """Compute x @ w + bias for each (w, bias) of `pairs`, as one product.

    The weights are concatenated along n, and each result is a slice of the output.
    """
    fold, tensors = builder.folded.get(layer), builder.tensors
    given = fold.rows if fold and fold.rows and fold.is_shared else builder.view(layer.inputs[0])
    x, order = _rows_as_stored(builder, given)
    widths, m = [tensors[w].dims[1] for w, _ in pairs], math.prod(x.shape[:-1])
    dtype, tensor = precision = builder.precision(layer)
    lanes = precision.lanes

    def rows(view: View, width: int) -> View:
        view = builder.reshaped(view, (*x.shape[:-1], width)).transposed(order)
        return builder.aligned(builder.reshaped(view, (1, 1, m, width)), dtype, lanes)

    b, bias, norm = _constant_operands(builder, layer, pairs)
    a, out = _as_images(rows(x, x.shape[-1])), View.dense((1, 1, m, b.shape[3]), dtype)
    residual, activation = residual and rows(residual, widths[0]), Activation.after(layer)
    builder.steps.append(
        Product(a, b, out, POINTWISE_WINDOW, bias, residual, activation, tensor=tensor, norm=norm)
    )
    results, start = [], 0
    for width in widths:
        part = out.sliced(3, range(start, start + width))
        part = part.viewed(*x.transposed(order).shape[:-1], width)
        part = part.transposed(map(order.index, range(x.rank)))
        results.append(builder.reshaped(part, (*given.shape[:-1], width)))
        start += round_up(width, lanes)
    return results


def _fused_matmul(builder: Builder, layer: Layer) -> list[View]:
    pair = layer.inputs[1], layer.input(2)
    return _dense_layer(builder, layer, [pair], builder.optional(layer, 3))


def _projections(builder: Builder, layer: Layer) -> list[View]:
    pairs = list(zip(layer.inputs[1::2], layer.inputs[2::2], strict=True))
    return _dense_layer(builder, layer, pairs, None)


def batched_matmul(builder: Builder, precision: Precision, a: View, b: View) -> View:
    """Compute a @ b with broadcast batch axes. Both have at least two axes."""
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, _), n, (dtype, tensor) = a.shape[-2:], b.shape[-1], precision
    two_axes = math.prod(batch[:-1]), math.prod(batch[-1:])

    def operand(view: View) -> View:
        view = builder.aligned(view, dtype, precision.lanes)
        matrix = view.shape[-2:]
        return builder.reshaped(view.broadcast((*batch, *matrix)), (*two_axes, *matrix))

    out = View.dense((*two_axes, m, round_up(n, precision.lanes)), dtype)
    a = operand(a)
    b = swapped(operand(swapped(b))) if tensor else operand(b)
    builder.steps.append(Product(_as_images(a), b, out, tensor=tensor))
    return out.first(3, n).viewed(*batch, m, n)


def _matmul(builder: Builder, layer: Layer) -> View:
    a, b = map(builder.view, layer.inputs)
    if b.rank <= 2:
        a = builder.reshaped(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    a = a.viewed(1, a.size) if a.rank == 1 else a
    b = b.viewed(b.size, 1) if b.rank == 1 else b
    result = batched_matmul(builder, builder.precision(layer), a, b)
    return result.viewed(*builder.output_shape(layer))


def _gemm(builder: Builder, layer: Layer) -> View:
    get, precision = layer.attributes.get, builder.precision(layer)

    def oriented(slot: int, flag: str) -> View:
        return builder.view(layer.inputs[slot]).transposed((1, 0) if get(flag) else (0, 1))

    def scaled(x: View, name: str) -> View:
        if (factor := get(name, 1.0)) == 1:
            return x
        return map_elements(builder, "Mul", x.dtype, x, builder.scalar(factor, FLOAT))

    product = batched_matmul(builder, precision, oriented(0, "transA"), oriented(1, "transB"))
    result = scaled(product, "alpha")
    if addend := builder.optional(layer, 2) if get("beta", 1.0) else None:
        return map_elements(builder, "Add", result.dtype, result, scaled(addend, "beta"))
    return result


def _only_matrices(layer: Layer, tensors: Tensors) -> str | None:
    ranks = {tensors[name].rank for name in layer.inputs[:2]}
    return None if ranks <= {2, None} else "its Gemm takes only matrices"


def _largest_operand(layer: Layer, tensors: Tensors) -> int:
    """Bound the operands and the result, once padded, broadcast and concatenated."""
    a, b, out = (tensors[name].dims for name in (*layer.inputs[:2], layer.outputs[0]))
    if len(b) > 2:
        batch = math.prod(broadcast_shapes(a[:-2], b[:-2]))
        matrices = a[-2:], b[-2:], (*a[-2:-1], b[-1])
        return batch * largest(padded_size(matrix, 0, 1) for matrix in matrices)
    weights = layer.inputs[1::2] if layer.op == "FusedProjections" else layer.inputs[1:2]
    sizes = (
        padded_size(a, 0 if layer.attributes.get("transA") else -1),
        sum(padded_size(tensors[name].dims, 0, 1) for name in weights),
        sum(padded_size(tensors[name].dims, -1) for name in layer.writes),
        8 * math.prod(out) * (len(b) == 1),
    )
    return largest(sizes)


RULES = {
    "FusedMatMul": Rule(_fused_matmul, temporary=_largest_operand),
    "FusedProjections": Rule(_projections, temporary=_largest_operand),
    "MatMul": Rule(_matmul, temporary=_largest_operand),
    "Gemm": Rule(_gemm, (_only_matrices,), temporary=_largest_operand),
}
