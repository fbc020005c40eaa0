"""Gives each inference its trace and span ids.

They are a hash of what identifies the inference. So a trace can be found again in a capture, an
inference exported twice is one trace, and an application's `random.seed` repeats nothing.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .model import Column, Inferences, Process

Bytes = NDArray[np.uint8]


def trace_ids(process: Process, runs: Inferences, indices: Column | slice = slice(None)) -> Bytes:
    """Trace ids as [inferences, 16] bytes: the caller's if it had one, or else a derived one."""
    given = runs.trace_id[indices]
    own = _hashes(process, runs, indices, b"trace", 2).reshape(len(given), 16)
    return np.where(given.any(axis=1, keepdims=True), given, own)


def span_ids(process: Process, runs: Inferences, indices: Column) -> Bytes:
    """Span ids as [inferences, 1 + workloads, 8] bytes: the inference's, then each layer's."""
    return _hashes(process, runs, indices, b"span", 1 + len(runs.plan.workloads))


def _hashes(
    process: Process, runs: Inferences, indices: Column | slice, purpose: bytes, count: int
) -> Bytes:
    network = ascii((process.runtime_id, runs.plan.network.guid)).encode()
    key = np.frombuffer(hashlib.blake2s(network, digest_size=8, person=purpose).digest(), "<u8")
    seeds = _mix(key ^ runs.sequence[indices].astype(np.uint64))
    seeds = _mix(seeds ^ runs.start_ns[indices].astype(np.uint64))
    words = _mix(seeds[:, None] + np.arange(count, dtype=np.uint64))
    return words.astype("<u8")[..., None].view(np.uint8)


def _mix(words: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finaliser: one to one, and every bit depends on every other."""
    words = (words ^ (words >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ (words >> 31))
