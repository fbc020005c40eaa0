"""GroupQueryAttention, as onnxruntime's model builder writes it for language models."""

import numpy as np

from .attention import attend
from .normalisation import rms_norm
from .rotary import Rotation
from .spelling import LOWEST, Rule, Spelling

_NEUTRAL = {
    "causal": 1,
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
    "qk_output": 0,
    "sliding_window_cache": 0,
}
"""The attributes that must have these values."""


def _group_query_attention(e: Spelling) -> list[str]:
    given = e.inputs(16)
    pasts, (last_places, total), tables = given[3:5], given[5:7], given[7:9]
    positions, score_bias, *sink_and_scales, q_gain, k_gain = given[9:]
    e.require(all(e.get(name, usual) == usual for name, usual in _NEUTRAL.items()))
    e.require(not any(sink_and_scales) and e.get("smooth_softmax") != 1)
    heads, groups = e.layer.attributes["num_heads"], e.layer.attributes["kv_num_heads"]
    (q, k, v), size = _heads(e, heads, groups)
    if q_gain:
        epsilon = e.get("qk_norm_epsilon", 1e-6)
        q, k = rms_norm(e, q, q_gain, epsilon), rms_norm(e, k, k_gain, epsilon)

    tokens, total = e.size(given[0], 1), e.cast(e.reshaped(total), np.int64)
    lengths = e.add("Add", e.reshaped(e.cast(last_places, np.int64), -1, 1), e.integers(1))
    # A first prompt is padded on the right, so it starts at 0 whatever its length.
    starts = e.add("Max", e.add("Sub", lengths, tokens), e.integers(0))
    places = e.add("Add", starts, e.counting(tokens))
    if e.get("do_rotary"):
        interleaved = bool(e.get("rotary_interleaved"))
        rotation = Rotation.at(e, tables, positions or places, interleaved)
        q, k = rotation.apply(e, q, size), rotation.apply(e, k, size)
    if pasts[0]:
        indices = _cache_indices(e, places, groups)
        pairs = zip(pasts, (k, v), strict=True)
        k, v = (_appended(e, past, new, indices, total) for past, new in pairs)
    addend = e.biased(_mask(e, places, lengths, e.size(k, 2)), score_bias)
    repeated = [_repeated(e, x, heads, groups, size) for x in (k, v)]
    result = attend(e, [q, *repeated], size, addend, e.get("softcap", 0.0))
    return [e.from_heads(result, heads * size), k, v]


def _heads(e: Spelling, heads: int, groups: int) -> tuple[list[str], int]:
    """The query, key and value in heads, whether or not they come packed, and a head's size."""
    q, k, v = e.layer.inputs[:3]
    size = (e.last_size(q) or 0) // (heads if k else heads + 2 * groups)
    e.require(size)
    if not k:
        edges = [size * n for n in (0, heads, heads + groups, heads + 2 * groups)]
        q, k, v = [e.sliced(q, edges[i], edges[i + 1]) for i in range(3)]
    return [e.in_heads(x, n, size) for x, n in ((q, heads), (k, groups), (v, groups))], size


def _cache_indices(e: Spelling, places: str, groups: int) -> str:
    """The (row, head, place) of each new token in the cache: [batch, groups, tokens, 3]."""
    by_row = e.add(
        "Mul", e.reshaped(e.counting(e.size(places, 0)), -1, 1, 1, 1), e.integers([1, 0, 0])
    )
    by_head = e.integers(np.arange(groups).reshape(-1, 1, 1) * [0, 1, 0])
    by_place = e.add("Mul", e.unsqueezed(places, 1, 3), e.integers([0, 0, 1]))
    return e.add("Add", e.add("Add", by_row, by_head), by_place)


def _appended(e: Spelling, past: str, new: str, indices: str, total: str) -> str:
    """The cache with the new tokens at their places. It grows only if it has no room for them."""
    missing = e.add("Max", e.add("Sub", total, e.size(past, 2)), e.integers(0))
    room = e.add("Slice", new, e.integers([0]), e.unsqueezed(missing, 0), e.integers([2]))
    return e.add("ScatterND", e.add("Concat", past, room, axis=2), indices, new)


def _mask(e: Spelling, places: str, lengths: str, capacity: str) -> str:
    """What to add to the scores, so that a token sees only itself and real ones before it."""
    keys, own = e.counting(capacity), e.unsqueezed(places, 1, 3)
    is_real = e.add("Less", keys, e.unsqueezed(lengths, 1, 3))
    is_seen = e.add("And", is_real, e.add("LessOrEqual", keys, own))
    if (window := e.get("local_window_size", -1)) >= 0:
        is_near = e.add("Greater", keys, e.add("Sub", own, e.integers(window)))
        is_seen = e.add("And", is_seen, is_near)
    return e.add("Where", is_seen, e.constant(0), e.constant(LOWEST))


def _repeated(e: Spelling, x: str, heads: int, groups: int, size: int) -> str:
    """Keys or values with a head for each of the query's."""
    if heads == groups:
        return x
    spread = e.add("Expand", e.unsqueezed(x, 2), e.integers([1, groups, heads // groups, 1, size]))
    return e.reshaped(spread, 0, heads, -1, size)


RULES: dict[str, Rule] = {"GroupQueryAttention": _group_query_attention}
