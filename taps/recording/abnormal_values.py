"""Counts the NaN, infinite and subnormal values among a call's inputs, which can slow it."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from ...pipe.model import NOT_MEASURED
from ..injection.interruptions import pass_on_interruption

MAX_VALUES = 1 << 20
"""The values of one call that are looked at."""
_MAX_ITEMS, _MAX_DEPTH = 16, 2


def count_abnormal(arguments: Iterable[Any]) -> int:
    """Return the count for the float arrays in host memory; NOT_MEASURED if there are none."""
    count, room = 0, MAX_VALUES
    try:
        for array in _arrays(arguments, _MAX_DEPTH):
            if array.dtype.kind == "f" and array.flags.forc and room:
                sizes, limits = np.abs(array.ravel("K")[:room]), np.finfo(array.dtype)
                normal = (sizes >= limits.smallest_normal) & (sizes <= limits.max)
                count += len(sizes) - int(np.count_nonzero(normal | (sizes == 0)))
                room -= len(sizes)
    except Exception as error:  # a tensor that numpy cannot view, as inside a transform
        pass_on_interruption(error)
    return count if room < MAX_VALUES else NOT_MEASURED


def _arrays(values: Iterable[Any], depth: int) -> Iterator[np.ndarray]:
    for value in islice(values, _MAX_ITEMS):
        kind = type(value)
        if kind is np.ndarray:
            yield value
        elif (kind.__module__, kind.__name__) == ("torch", "Tensor"):
            if value.is_cpu:  # after its `numpy()`, the program could not resize it
                yield np.from_dlpack(value.detach())
        elif depth and kind in (dict, list, tuple):
            yield from _arrays(value.values() if kind is dict else value, depth - 1)
