"""Gives each inference its trace and span ids.

They are a hash of what identifies the inference. So a trace can be found again in a capture, an
inference exported twice is one trace, and an application's `random.seed` repeats nothing.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .model import Column, Inferences, Process

Bytes = NDArray[np.uint8]


def trace_ids(process: Process, runs: Inferences, indices: Column | slice = slice(None)) -> Bytes:
    """Trace ids as [inferences, 16] bytes: the caller's if it had one, or else a derived one."""
    given = runs.trace_id[indices]
    own = _hashes(process, runs, indices, b"trace", np.arange(2)).reshape(len(given), 16)
    return np.where(given.any(axis=1, keepdims=True), given, own)


def span_ids(process: Process, runs: Inferences, parts: Sequence[int] = ()) -> Bytes:
    """Span ids as [inferences, spans, 8] bytes: the inference's, each row's, then each part's.

    `parts` numbers the spans that are no rows, from the count of rows on.
    """
    numbers = np.append(np.arange(-1, len(runs.plan.workloads)), np.array(parts, np.int64)) + 1
    return _hashes(process, runs, slice(None), b"span", numbers)


def _hashes(
    process: Process, runs: Inferences, indices: Column | slice, purpose: bytes, numbers: Column
) -> Bytes:
    network = ascii((process.runtime_id, runs.plan.network.guid)).encode()
    key = np.frombuffer(hashlib.blake2s(network, digest_size=8, person=purpose).digest(), "<u8")
    seeds = _mix(key ^ runs.sequence[indices].astype(np.uint64))
    seeds = _mix(seeds ^ runs.start_ns[indices].astype(np.uint64))
    words = _mix(seeds[:, None] + numbers.astype(np.uint64))
    return words.astype("<u8")[..., None].view(np.uint8)


def _mix(words: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finaliser: one to one, and every bit depends on every other."""
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ (words >> 31))
