"""Counts a text generator's tokens as prefill or decode, by the inputs that Hugging Face names."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from .model import NOT_MEASURED, Fact, Inferences
from .model.facts import DECODE_TOKENS, PREFILL_TOKENS
from .model.structure import shape_at

CACHE = "past_key_values"
_TOKENS = "decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds"


def is_cache(name: str) -> bool:
    """Whether an input of this name holds a decoder's earlier tokens."""
    return ("past" in name or "cache" in name) and "encoder" not in name


def token_facts(inputs: Iterable[tuple[str, Sequence[int]]], cached: int) -> dict[Fact, int]:
    """How many tokens a generator's call reads, as prefill or decode. Empty if it has none.

    A call decodes if it reads one token a sequence and has a cache. `cached` is the length of
    that cache, or -1 if it is not known.
    """
    shapes = dict(inputs)
    name = next((name for name in _TOKENS if name in shapes), None)
    if name is None:
        return {}
    tokens = prod(shapes[name][:2])
    is_decoding = cached != 0 and tuple(shapes[name][1:2]) == (1,)
    return {PREFILL_TOKENS: tokens * (not is_decoding), DECODE_TOKENS: tokens * is_decoding}


def with_token_facts(runs: Inferences) -> Inferences:
    """Add the counts of tokens, if the inputs are a decoder's and the source gave no counts."""
    inputs = runs.plan.input_formulas or runs.plan.input_shapes
    tokens = [(name, shape) for name, shape in inputs if name in _TOKENS]
    if not tokens or PREFILL_TOKENS in runs.facts:
        return runs
    cache = next((shape for name, shape in inputs if len(shape) > 2 and is_cache(name)), None)
    if cache is None:
        return runs
    columns = {x: np.full(len(runs), NOT_MEASURED) for x in (PREFILL_TOKENS, DECODE_TOKENS)}
    for index in range(len(runs)):
        sizes = runs.sizes(index)
        shapes = [(name, shape_at(shape, sizes)) for name, shape in tokens]
        if all(size >= 0 for _, shape in shapes for size in shape):
            for fact, count in token_facts(shapes, shape_at(cache, sizes)[-2]).items():
                columns[fact][index] = count
    return replace(runs, facts={**runs.facts, **columns})
