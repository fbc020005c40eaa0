"""Greedy generation with a cache, and models in the forms that onnxruntime's tools write.

    python -m benchmarks.generation [--only generation forms]

Each runtime generates from its own cache, and they take turns token by token. A ratio is the median
over the tokens. The first call of each new kind of shape is counted like any other.
"""

import argparse
import itertools
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

from layertap.runtime import InferenceSession

from .models import FOLDER, model_path, sample_inputs
from .peers import SESSIONS, onnxruntime_session
from .timing import interleaved, print_parts, table_head, table_row

EXPORTS = Path(__file__).with_name("exports")
PROMPTS = {"short prompt": 12, "1,000 of context": 1000}
NEW_TOKENS, PREFILL = 80, 128
HEAD_SIZE = 64
"""SmolLM2's, for a model that leaves it free, as those of onnxruntime's model builder do."""


def written_by(command, path):
    if not path.exists():
        raise SystemExit(f"{path} is missing; write it with `python {EXPORTS}/{command}`")
    return path


def prompt_of(length):
    return np.random.default_rng(length).integers(100, 5000, length).tolist()


def steps(session, tokens):
    """Yield each greedy token, and the seconds of the call that gave it."""
    inputs = session.get_inputs()
    pasts = [x for x in inputs if x.name.startswith("past")]
    size = pasts[0].shape[3] if isinstance(pasts[0].shape[3], int) else HEAD_SIZE
    cache, seen = [np.zeros((1, x.shape[1], 0, size), np.float32) for x in pasts], 0
    while True:
        offered = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
            "position_ids": np.arange(seen, seen + len(tokens))[None],
            **{x.name: past for x, past in zip(pasts, cache, strict=True)},
        }
        feed, start = {x.name: offered[x.name] for x in inputs}, time.perf_counter()
        logits, *cache = session.run(None, feed)
        seconds = time.perf_counter() - start
        tokens, seen = [int(logits[0, -1].argmax())], seen + len(tokens)
        yield tokens[0], seconds


def compared(pairs):
    """The cells for pairs of (token, seconds): ours, and the peer's."""
    return (
        *(f"{statistics.median(x[side][1] for x in pairs) * 1e3:.1f}" for side in (0, 1)),
        f"{statistics.median(us / theirs for (_, us), (_, theirs) in pairs):.2f}",
        f"{sum(us for (_, us), _ in pairs) / sum(theirs for _, (_, theirs) in pairs):.2f}",
        f"{sum(us == theirs for (us, _), (theirs, _) in pairs)} of {len(pairs)}",
    )


def generation(options):
    plain = written_by(f"decoder.py {FOLDER}/smollm2.onnx", FOLDER / "smollm2.onnx")
    paths = options.decoders or [
        plain,
        written_by(f"variants.py {plain} int4", FOLDER / "smollm2_int4.onnx"),
    ]
    titles = "layertap ms", f"{options.peer} ms", f"Over {options.peer}", "In sum", "Equal tokens"
    yield table_head("Model", "Call", *titles)
    for path in paths:
        peer = SESSIONS[options.peer](path, options.threads)
        with InferenceSession(path, threads=options.threads) as session:
            for name, length in PROMPTS.items():
                both = zip(*(steps(x, prompt_of(length)) for x in (session, peer)), strict=True)
                pairs = list(itertools.islice(both, 1, 1 + NEW_TOKENS))
                yield table_row(path.stem, f"a token, {name}", *compared(pairs))
            pairs = [
                [next(steps(x, prompt_of(length))) for x in (session, peer)]
                for length in range(PREFILL - 4, PREFILL + 5)
            ]
            yield table_row(path.stem, f"prefill of about {PREFILL}", *compared(pairs))


def forms(options):
    plain = model_path("minilm", FOLDER)
    titles = "layertap ms", "onnxruntime ms", "Over onnxruntime", "Error"
    yield table_head("MiniLM", "Tokens", *titles)
    for form in "float16", "optimised", "int4":
        path = written_by(f"variants.py {plain}", plain.with_stem(f"minilm_{form}"))
        peer = onnxruntime_session(path, options.threads)
        with InferenceSession(path, threads=options.threads) as session:
            for tokens in 16, 128:
                feed = sample_inputs(peer.get_inputs(), tokens=tokens, model="minilm")
                rivals = {
                    "us": partial(session.run, None, feed),
                    "ort": partial(peer.run, None, feed),
                }
                ours, wanted = (call()[0].astype(float) for call in rivals.values())
                error = abs(ours - wanted).max() / abs(wanted).max()
                us, theirs = interleaved(rivals, options.seconds).values()
                times = f"{us * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{us / theirs:.2f}"
                yield table_row(form, tokens, *times, f"{error:.0e}")


PARTS = {"generation": generation, "forms": forms}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.generation")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--decoders", nargs="+", type=Path, help="ONNX files, in SmolLM2's place")
    parser.add_argument("--peer", choices=SESSIONS, default="onnxruntime", help="for generation")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2.0, help="of measuring, for each form")
    print_parts(PARTS, parser.parse_args())


if __name__ == "__main__":
    main()
