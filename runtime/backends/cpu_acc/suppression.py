"""Non-maximum suppression as a compiled function of arrays.

How many boxes stay is known only afterwards, so it is no step of a stage: CpuRef calls it.
"""

import ctypes
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .jit import host_instruction_set
from .jit.compiler import address_of
from .kernels import selection

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 10, *[ctypes.c_float] * 2)


@cache
def _compiled() -> Callable[..., int]:
    return _SIGNATURE(address_of(selection.suppress, host_instruction_set(), {}))


def suppressor(centred: bool) -> Callable[..., NDArray[np.int64]]:
    """Compile the function if need be. `centred` says that a box is a centre and two sizes."""
    function = _compiled()

    def suppress(
        boxes: NDArray[Any], scores: NDArray[Any], most: int, overlap: float, floor: float | None
    ) -> NDArray[np.int64]:
        """The (batch, class, box) of at most `most` boxes a class, best first."""
        if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
            raise ValueError(f"boxes of {boxes.shape} do not suit scores of {scores.shape}")
        batches, classes, size = scores.shape
        most = max(0, min(most, size)) if scores.size else 0
        out = np.empty((batches * classes * most, 3), np.int64)
        if not most:
            return out
        given = [np.ascontiguousarray(x, np.float32) for x in (boxes, scores)]
        made: list[NDArray[Any]] = [np.empty(size, np.int64), np.empty((5, most), np.float32), out]
        count = function(
            *(x.ctypes.data for x in given),
            *(batches, classes, size, most, centred),
            *(x.ctypes.data for x in made),
            *(overlap, math.nan if floor is None else floor),
        )
        return out[:count]

    return suppress
