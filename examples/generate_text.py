"""Generates text with a language model, and shows where prefill and decode spent their time.

    python examples/generate_text.py model.onnx tokenizer.json "The capital of France is"

The model takes its past and gives its present, as Optimum's exports and those of
benchmarks/exports/decoder.py do. The tokenizer needs `pip install 'tokenizers<1'`.
"""

import sys
from itertools import islice

import numpy as np
from tokenizers import Tokenizer

from layertap.runtime import InferenceSession

NEW_TOKENS = 40


def generate(session, prompt):
    """Yield the likeliest next token, again and again."""
    inputs = session.get_inputs()
    pasts = [x for x in inputs if x.name.startswith("past")]
    cache = [np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts]
    tokens, seen = list(prompt), 0
    while True:
        offered = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": np.arange(seen, seen + len(tokens))[None],
            **{x.name: past for x, past in zip(pasts, cache, strict=True)},
        }
        logits, *cache = session.run(None, {x.name: offered[x.name] for x in inputs})
        tokens, seen = [int(logits[0, -1].argmax())], seen + len(tokens)
        yield tokens[0]


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    model, tokenizer, prompt = sys.argv[1], Tokenizer.from_file(sys.argv[2]), sys.argv[3]
    with InferenceSession(model) as session:
        tokens = list(islice(generate(session, tokenizer.encode(prompt).ids), NEW_TOKENS))
        print(prompt + tokenizer.decode(tokens), end="\n\n")
        for name, phase in session.profiler.statistics().phases.items():
            print(f"{name}: {phase.inferences} calls, {phase.p50_ns / 1e6:.1f} ms in the median")
            for layer in sorted(phase.layers, key=lambda x: -x.total_ns)[:3]:
                print(f"  {layer.total_ns / phase.total_ns:6.1%}  {layer.name}")
