"""Runs a plan into arrays that the caller gives for its outputs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..graph import Shape
from .executor import Executor, Observer
from .signature import C_ALIGNED_FLAGS, Signature

Walk = Callable[[list[Any], bool], list[Any]]
"""Takes the inputs and whether to time the rows, and gives the outputs."""


def walk_into_outputs(
    signature: Signature,
    executor: Executor,
    shapes: Sequence[Shape | None],
    into: Mapping[int, Any],
    inputs: list[Any],
    observe: Observer | None,
) -> Walk:
    """Make a walk that writes outputs to the caller's arrays, and accepts device arrays.

    `shapes` are those of the outputs.
    An array that is strided, misaligned or aliased is filled by a copy afterwards.
    """
    direct: dict[int, Any] = {}
    later: dict[int, Any] = {}
    on_host = [x for x in (*inputs, *into.values()) if isinstance(x, np.ndarray)]
    for position, array in into.items():
        signature.check_destination(position, array, shapes[position])
        needs_copy = isinstance(array, np.ndarray) and (
            array.flags.num & C_ALIGNED_FLAGS != C_ALIGNED_FLAGS
            or sum(np.may_share_memory(array, x) for x in on_host) > 1
        )
        (later if needs_copy else direct)[position] = array

    def walk(values: list[Any], timed: bool) -> list[Any]:
        results = executor.walk_with_buffers(direct, signature.owner, observe, values, timed)
        for position, array in later.items():
            signature.check_destination(position, array, results[position].shape)
            np.copyto(array, results[position])
            results[position] = array
        return results

    return walk
