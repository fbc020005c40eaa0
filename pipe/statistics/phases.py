"""Tells a text generator's calls apart: prefill reads a prompt, and decode goes on from a cache."""

from collections.abc import Iterator

import numpy as np

from ..model import Inferences
from ..model.facts import DECODE_TOKENS, PREFILL_TOKENS
from ..model.inferences import select

PHASES = {"prefill": PREFILL_TOKENS, "decode": DECODE_TOKENS}
"""A call belongs to the phase whose count of tokens is above zero."""


def by_phase(runs: Inferences) -> Iterator[tuple[str | None, Inferences]]:
    """Yield the runs of each phase that has any. Those of no phase come under None."""
    if runs.facts.keys().isdisjoint(PHASES.values()):
        yield None, runs
        return
    left = np.ones(len(runs), bool)
    for phase, tokens in PHASES.items():
        mine = left & (runs.fact(tokens) > 0)
        left &= ~mine
        if mine.any():
            yield phase, runs if mine.all() else select(runs, np.flatnonzero(mine))
    if left.any():
        yield None, select(runs, np.flatnonzero(left))
