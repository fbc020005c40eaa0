"""Tables that depend on sizes. Over symbols they lie in the arena, and each resize fills them."""

import ctypes
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Shape
from ...graph.sizes import is_symbolic
from ..strides import merged_axes
from .jit import FLOAT32, INT64
from .view import View
from .weights import WeightCache, aligned_zeros

MAX_ROWS = 1 << 26
"""The most rows of one product. Each takes 8 bytes in a table of offsets."""

_Filler = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Tables:
    """The tables of one program, each made once."""

    def __init__(self, offsets_filler: Callable[[], int]) -> None:
        self._offsets_filler = offsets_filler
        self.symbolic: list[list[Any]] = []
        """For each table that `kernels.sizes.resize` fills: its routine, itself, and the words."""
        self._fixed = WeightCache()
        self._views: dict[Hashable, View] = {}

    def zeros(self, count: int) -> View:
        if not is_symbolic([count]):
            return self._fixed.get(count, lambda: aligned_zeros((count,)))
        buffer = self.offsets((-(-count // 2),), ((0,),)).buffer
        return View(buffer, 0, (count,), (4,), FLOAT32)

    def offsets(self, shape: Shape, strides: tuple[Shape, ...]) -> View:
        loops, rows, columns = tuple(merged_axes(shape, strides)), math.prod(shape), len(strides)
        if rows * columns > MAX_ROWS:
            raise ValueError(f"it has {rows:,} rows; the limit is {MAX_ROWS:,}")
        if not rows:
            return View.of(np.empty((0, columns), INT64))
        words = [word for size, steps in loops[::-1] for word in (size, *steps)]
        return self.filled(self._offsets_filler(), (rows, columns), [columns, len(loops), *words])

    def filled(self, routine: int, shape: Shape, words: Sequence[int]) -> View:
        """The table that the routine at an address makes of some words, which decide its shape."""
        if not is_symbolic(words):
            return self._fixed.get((routine, *words), lambda: _filled_now(routine, shape, words))
        if (key := (routine, *words)) not in self._views:
            view = self._views[key] = View.dense(shape, INT64)
            view.buffer.first_step, view.buffer.last_step = 0, 1 << 62  # no step may reuse it
            self.symbolic.append([routine, view, *words])
        return self._views[key]


def _filled_now(routine: int, shape: Shape, words: Sequence[int]) -> NDArray[np.int64]:
    table, given = np.empty(shape, INT64), np.array(words, INT64)
    _Filler(routine)(table.ctypes.data, given.ctypes.data)
    return table
