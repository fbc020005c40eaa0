"""Tells a text generator's prefill from its decoding, by the inputs that Hugging Face names."""

from math import prod

from ...pipe.model import Fact
from ...pipe.model.facts import DECODE_TOKENS, PREFILL_TOKENS
from .plans import Inputs

CACHE = "past_key_values"
_TOKENS = "decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds"


def token_facts(inputs: Inputs, cached: int) -> dict[Fact, int]:
    """How many tokens a generator's call reads, as prefill or decode. Empty if it has none.

    `cached` is the length of its cache. If that is -1, one token a sequence counts as decoding.
    """
    shapes = dict(inputs)
    name = next((name for name in _TOKENS if name in shapes), None)
    if name is None:
        return {}
    tokens = prod(shapes[name][:2])
    is_decoding = cached > 0 if cached >= 0 else shapes[name][1:2] == (1,)
    return {PREFILL_TOKENS: tokens * (not is_decoding), DECODE_TOKENS: tokens * is_decoding}
