"""The layer norms that are fused with a residual or with BERT's embeddings."""

import numpy as np

from .spelling import Rule, Spelling


def rms_norm(e: Spelling, x: str, scale: str, epsilon: float) -> str:
    """Add an RMS normalisation over the last axis."""
    mean = e.add("ReduceMean", e.main("Mul", x, x), e.integers([-1]))
    root = e.add("Sqrt", e.add("Add", mean, e.constant(epsilon, e.tensors[scale].dtype)))
    return e.add("Mul", e.add("Div", x, root), scale)


def _simplified(e: Spelling) -> list[str]:
    x, scale = e.inputs(2)
    e.require(e.get("axis", -1) == -1 or e.get("axis") == e.rank(x) - 1)
    return [rms_norm(e, x, scale, e.get("epsilon", 1e-5))]


def _skip_simplified(e: Spelling) -> list[str]:
    x, skip, scale, bias = e.inputs(4)
    total = e.add("Add", e.biased(x, bias), skip)
    return [rms_norm(e, total, scale, e.get("epsilon", 1e-12)), "", "", total]


def _layer_norm(e: Spelling, x: str, scale: str, shift: str) -> str:
    return e.main("LayerNormalization", x, scale, shift, epsilon=e.get("epsilon", 1e-12))


def _skip(e: Spelling) -> list[str]:
    x, skip, scale, shift, bias = e.inputs(5)
    total = e.add("Add", e.biased(x, bias), skip)
    return [_layer_norm(e, total, scale, shift), "", "", total]


def _embedded(e: Spelling, tables: list[str], mask: str, positions: str) -> list[str]:
    """Look up and add the embeddings. `tables` ends with the norm's scale and shift."""
    (words, segments), (*embeddings, scale, shift) = e.layer.inputs[:2], tables
    positions = positions or e.counting(e.size(words, 1))
    total = ""
    for table, indices in zip(embeddings, (words, positions, segments), strict=True):
        if table and indices:
            total = e.biased(e.add("Gather", table, indices), total)
    # The mask index is each row's count of real tokens, or 0 with no mask.
    counted = mask or e.add("Mul", words, e.constant(0, np.int32))
    lengths = e.add("ReduceSum", counted, e.integers([1]), keepdims=0)
    return [_layer_norm(e, total, scale, shift), lengths, total]


def _embed(e: Spelling) -> list[str]:
    _, _, *tables, mask, positions = e.inputs(9)
    return _embedded(e, tables, mask, positions)


def _quantised_embed(e: Spelling) -> list[str]:
    given = e.inputs(18)
    stored = zip(given[2:7], given[8:13], given[13:], strict=True)
    tables = [e.add("DequantizeLinear", *parts) if parts[0] else "" for parts in stored]
    return _embedded(e, tables, given[7], "")


RULES: dict[str, Rule] = {
    "EmbedLayerNormalization": _embed,
    "QEmbedLayerNormalization": _quantised_embed,
    "SimplifiedLayerNormalization": _simplified,
    "SkipLayerNormalization": _skip,
    "SkipSimplifiedLayerNormalization": _skip_simplified,
}
