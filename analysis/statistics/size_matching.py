"""Finds the later samples whose sizes a baseline has seen, so that their times can be judged."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..history.samples import Floats

_NEAR, FARTHEST = 0.15, 0.35
"""How much a size may differ from the baseline's, as a logarithm: by choice, and at the most."""
_WANTED = 24
_MAX_BASELINE_SHAPES = 512


@dataclass(frozen=True, slots=True)
class SizeMatch:
    """For each later sample, the baseline sample that is nearest to it in every size."""

    nearest: NDArray[np.intp]
    distance: Floats
    comparable: NDArray[np.bool_]
    """Which later samples are near enough."""


def match_sizes(before: Floats, after: Floats) -> SizeMatch:
    """Match two [samples, sizes] matrices of logarithms."""
    known, firsts = np.unique(before, axis=0, return_index=True)
    if len(known) > _MAX_BASELINE_SHAPES:
        some = np.linspace(0, len(known) - 1, _MAX_BASELINE_SHAPES).astype(np.intp)
        known, firsts = known[some], firsts[some]
    shapes, which = np.unique(after, axis=0, return_inverse=True)
    gaps = np.zeros((len(shapes), len(known)))
    for new, old in zip(shapes.T, known.T, strict=True):
        np.maximum(gaps, np.abs(new[:, None] - old), out=gaps)
    which = which.reshape(-1)
    distance = gaps.min(axis=1)[which]
    reach = np.clip(np.sort(distance)[min(_WANTED, len(distance)) - 1], _NEAR, FARTHEST)
    return SizeMatch(firsts[gaps.argmin(axis=1)][which], distance, distance <= reach)
