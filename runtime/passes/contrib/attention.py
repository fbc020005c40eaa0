"""Attention, QAttention and MultiHeadAttention, with their masks and caches."""

import itertools
from collections.abc import Sequence

import numpy as np

from .quantised import scaled_product
from .spelling import END, LOWEST, Rule, Spelling


def attend(e: Spelling, heads: Sequence[str], size: int, addend: str, cap: float = 0.0) -> str:
    """Add scaled dot-product attention of q, k and v, each [batch, heads, tokens, size].

    The scores are softly capped if `cap` is not 0, and then `addend` is added, if there is one.
    """
    q, k, v = heads
    scores = e.main("MatMul", q, e.add("Transpose", k, perm=[0, 1, 3, 2]))
    scores = e.add("Mul", scores, e.constant((e.get("scale") or size**-0.5) / (cap or 1)))
    if cap:
        scores = e.add("Mul", e.add("Tanh", scores), e.constant(cap))
    return e.add("MatMul", e.add("Softmax", e.biased(scores, addend), axis=-1), v)


def _padding(e: Spelling, mask: str, keys: str) -> str:
    """Whether each key is a real token, in a shape that broadcasts to the scores."""
    rank = e.rank(mask)
    e.require(rank < 4)
    if rank > 1:
        return e.unsqueezed(e.add("Greater", mask, e.constant(0, np.int32)), *range(1, 5 - rank))
    # Each row's end, and after those there may be each row's start.
    batch = e.add("Shape", keys, end=1)
    both = e.add("Concat", e.cast(mask, np.int64), e.add("Expand", e.integers(0), batch), axis=0)
    bounds = e.add("Slice", both, e.integers([0]), e.add("Add", batch, batch))
    bounds, places = e.reshaped(bounds, 2, -1, 1, 1, 1), e.counting(e.size(keys, 2))
    ends, starts = (e.add("Gather", bounds, e.integers(row)) for row in range(2))
    return e.add("And", e.add("Less", places, ends), e.add("GreaterOrEqual", places, starts))


def _masked(e: Spelling, heads: Sequence[str], size: int, mask: str, bias: str) -> str:
    """Attention with the layer's padding mask, causal mask and bias of the scores."""
    q, k, _ = heads
    addend, zero = "", e.constant(0)
    if mask:
        fill = e.constant(e.get("mask_filter_value", -10000.0))
        addend = e.add("Where", _padding(e, mask, k), zero, fill)
    if e.get("unidirectional"):
        tokens, total = e.size(q, 2), e.size(k, 2)
        own = e.add("Add", e.counting(tokens), e.add("Sub", total, tokens))
        is_seen = e.add("LessOrEqual", e.counting(total), e.unsqueezed(own, 1))
        addend = e.add("Where", is_seen, addend or zero, e.constant(LOWEST))
    return attend(e, heads, size, e.biased(addend, bias) if addend else bias)


def _self_attention(
    e: Spelling, projections: list[str], widths: list[int], mask: str, past: str, bias: str
) -> list[str]:
    """Attention of three projections, with a cache that stacks the keys and the values."""
    e.require(not e.get("do_rotary") and not e.get("past_present_share_buffer"))
    count = e.layer.attributes["num_heads"]
    q, *cache = (e.in_heads(x, count, n // count) for x, n in zip(projections, widths, strict=True))
    present = ""
    if past or any(e.layer.outputs[1:]):
        present = e.add("Concat", *(e.unsqueezed(x, 0) for x in cache), axis=0)
    if past:
        present = e.add("Concat", past, present, axis=3)
        cache = [e.add("Gather", present, e.integers(side)) for side in range(2)]
    result = _masked(e, [q, *cache], widths[0] // count, mask, bias)
    return [e.from_heads(result, widths[2]), present]


def _projection_columns(e: Spelling, weights: str) -> tuple[list[int], list[tuple[int, int]]]:
    """The widths of the query, key and value, and their columns in the weights."""
    widths = list(e.get("qkv_hidden_sizes") or [(e.last_size(weights) or 0) // 3] * 3)
    e.require(all(widths))
    return widths, list(itertools.pairwise(itertools.accumulate(widths, initial=0)))


def _attention(e: Spelling) -> list[str]:
    x, weights, bias, mask, past, score_bias = e.inputs(6)
    widths, columns = _projection_columns(e, weights)
    projections = [
        e.biased(e.add("MatMul", x, e.sliced(weights, *span)), bias and e.sliced(bias, *span))
        for span in columns
    ]
    return _self_attention(e, projections, widths, mask, past, score_bias)


def _quantised_attention(e: Spelling) -> list[str]:
    x, weights, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = e.inputs(9)
    widths, columns = _projection_columns(e, weights)
    joined = scaled_product(e, (x, x_scale, x_zero), (weights, weight_scale, weight_zero), bias)
    projections = [e.sliced(joined, *span) for span in columns]
    return _self_attention(e, projections, widths, mask, past, "")


def _multi_head_attention(e: Spelling) -> list[str]:
    q, k, v, bias, mask, score_bias, *pasts = e.inputs(8)
    count, width = e.layer.attributes["num_heads"], e.last_size(q) or 0
    e.require(k and v and width and e.rank(q) == 3)
    heads, spans = [], ((0, width), (width, 2 * width), (2 * width, END))
    for x, span, past in zip((q, k, v), spans, ("", *pasts), strict=True):
        if e.rank(x) == 4:  # a cross-attention's cache, which has its bias already
            new = x
        else:
            size = (e.last_size(x) or 0) // count
            new = e.in_heads(e.biased(x, bias and e.sliced(bias, *span)), count, size)
        heads.append(e.add("Concat", past, new, axis=2) if past else new)
    result = _masked(e, heads, width // count, mask, score_bias)
    return [e.from_heads(result, e.last_size(v) if e.rank(v) == 3 else None), *heads[1:]]


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "QAttention": _quantised_attention,
}
