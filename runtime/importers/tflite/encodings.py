"""Expands what a file stores packed: sparse and 4-bit constants, and custom options."""

import math
import struct
from typing import Any

import numpy as np
from flatbuffers import flexbuffers
from numpy.typing import NDArray

_MOST_OPTIONS = 256

SparseAxis = int | tuple[NDArray[np.int64], NDArray[np.int64]]
"""A dense axis's size, or a compressed one's segment bounds and indices."""


def unpack_nibbles(stored: NDArray[np.uint8]) -> NDArray[np.int8]:
    """Unpack signed 4-bit values, stored two a byte with the low one first."""
    signed = stored.view(np.int8)
    return (np.stack([signed << 4, signed], axis=1) >> 4).astype(np.int8).ravel()


def densify(
    values: NDArray[Any],
    shape: tuple[int, ...],
    order: list[int],
    blocked: list[int],
    axes: list[SparseAxis],
) -> NDArray[Any]:
    """Expand a sparse constant to a dense array.

    `axes` are in the `order` of traversal, where axis `len(shape) + i` runs inside the blocks
    into which axis `blocked[i]` is cut.
    """
    if sorted(order) != list(range(len(shape) + len(blocked))):
        raise ValueError(f"the traversal order {order} does not suit shape {shape}")
    most = max(len(values), min(math.prod(shape), 1 << 20))  # a row may well be empty
    places = np.zeros((0, 1), np.int64)  # a row for each axis so far, a column for each entry
    for axis in axes:
        entries = places.shape[1]
        counts = np.full(entries, axis) if isinstance(axis, int) else np.diff(axis[0])
        if len(counts) != entries or counts.min() < 0 or counts.sum() > most:
            raise ValueError("its sparse index is inconsistent")
        along = np.tile(np.arange(axis), entries) if isinstance(axis, int) else axis[1]
        places = np.vstack([np.repeat(places, counts, axis=1), along])
    places = places[np.argsort(order)]
    for inner, outer in enumerate(blocked, len(shape)):
        if not isinstance(block := axes[order.index(inner)], int):
            raise ValueError("its blocks are not dense")
        places[outer] = places[outer] * block + places[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(places[: len(shape)])] = values
    return dense


def flat_map(data: bytes) -> dict[str, Any]:
    """The numbers, and the lists of them, in a FlexBuffer's map. Nothing nested is followed."""
    if not data:
        return {}
    try:
        entries = flexbuffers.GetRoot(data).AsMap
        if len(entries) > min(len(data), _MOST_OPTIONS):
            raise ValueError("they are too many")
        pairs = zip(entries.Keys, entries.Values, strict=True)
        return {key.AsKey: x.Value for key, x in pairs if _is_flat(x, len(data))}
    except (KeyError, IndexError, TypeError, ValueError, struct.error) as error:
        raise ValueError(f"its custom options cannot be read: {error}") from error


def _is_flat(value: Any, most: int) -> bool:
    if value.IsTypedVector:
        return len(items := value.AsTypedVector) <= most and all(x.IsNumeric for x in items)
    return bool(value.IsNumeric or value.IsBool)
