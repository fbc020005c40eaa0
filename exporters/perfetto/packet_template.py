"""Encodes inferences in bulk, by copying a template of packets and overwriting its numbers.

Protobuf lets a varint be longer than it needs to be, so each number gets nine bytes.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ...pipe.model import Column, Inferences

_PLACEHOLDER = 1 << 56
"""The least number that takes nine bytes."""
_SHIFTS = np.arange(0, 63, 7)
_CONTINUES = np.array([0x80] * 8 + [0], np.uint8)


def fits_template(runs: Inferences) -> NDArray[np.bool_]:
    """Mask of the inferences that a template can encode.

    Their layers all ran in order on the host, and they have no wait, error or trace id.
    """
    chosen: NDArray[np.bool_] = np.asarray((np.diff(_times(runs, slice(None))) >= 0).all(axis=1))
    chosen &= (runs.wait_ns <= 0) & (runs.sequence >= 0) & ~runs.trace_id.any(axis=1)
    chosen[list(runs.errors)] = False
    return chosen & all(row.device is None for row in runs.plan.workloads)


def fill_template(
    template: Callable[[int], bytes], runs: Inferences, indices: list[int], offset_ns: int
) -> list[bytes]:
    """Encode the packets of each of `runs[indices]`.

    `template(n)` gives the packets of one inference in which every varying number is `n`.
    Either all the inferences have a processor time, or none has.
    """
    blank, other = (np.frombuffer(template(n), np.uint8) for n in (_PLACEHOLDER, _PLACEHOLDER + 1))
    times = np.maximum(_times(runs, indices) + offset_ns, 0)
    facts = [runs.sequence[indices], runs.cpu_ns[indices]][: 1 + int(runs.cpu_ns[indices[0]] >= 0)]
    numbers = np.column_stack([times[:, 0], *facts, times[:, 1:]])
    places = np.flatnonzero(blank != other)[:, None] + np.arange(len(_SHIFTS))
    copies = np.tile(blank, (len(indices), 1))
    copies[:, places] = (numbers[..., None] >> _SHIFTS).astype(np.uint8) & 0x7F | _CONTINUES
    return [copy.tobytes() for copy in copies]


def _times(runs: Inferences, which: slice | list[int]) -> Column:
    """Each inference's begin and end timestamps, in the order of its packets."""
    starts = runs.layer_start_ns[which]
    layers = np.stack([starts, starts + runs.layer_ns[which]], axis=2).reshape(len(starts), -1)
    return np.column_stack([runs.start_ns[which], layers, runs.end_ns[which]])
