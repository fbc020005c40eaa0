"""Aligns and packs a network's constants, and caches them for all its plans."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Shape
from ...stopwatch import timed
from ..interface import ALIGNMENT
from .view import View


def aligned_zeros(shape: Shape, dtype: Any = np.float32) -> NDArray[Any]:
    """An array of zeros that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.zeros(size + ALIGNMENT, np.uint8)
    start = -block.ctypes.data % ALIGNMENT
    return np.ndarray(shape, dtype, block, start)


def aligned(array: NDArray[Any]) -> NDArray[Any]:
    """The array in C order on a cache line, copied if need be."""
    if array.flags.c_contiguous and not array.ctypes.data % ALIGNMENT:
        return array
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy


def pack_in_panels(matrices: NDArray[Any], width: int, depth_axes: int = 1) -> NDArray[Any]:
    """Repack [..., depth axes, N] as [..., panels, depth axes, width], padded with zeros."""
    split, columns = matrices.ndim - depth_axes - 1, matrices.shape[-1]
    batch, depth = matrices.shape[:split], matrices.shape[split:-1]
    packed = aligned_zeros((*batch, -(-columns // width), *depth, width), matrices.dtype)
    for panel, start in zip(np.moveaxis(packed, split, 0), range(0, columns, width), strict=True):
        panel[..., : min(width, columns - start)] = matrices[..., start : start + width]
    return packed


class WeightCache:
    """Packed constants by key, each made on first use."""

    def __init__(self) -> None:
        self._views: dict[Hashable, list[View]] = {}
        self.nbytes = 0

    def get(self, key: Hashable, make: Callable[[], NDArray[Any]]) -> View:
        return self.get_together(key, lambda: [make()])[0]

    def get_together(self, key: Hashable, make: Callable[[], list[NDArray[Any]]]) -> list[View]:
        if key not in self._views:
            with timed("packing"):
                views = self._views[key] = [View.of(aligned(array)) for array in make()]
            self.nbytes += sum(view.buffer.size for view in views)
        return self._views[key]
