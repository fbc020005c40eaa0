"""Many histograms of durations at once, holding only the buckets that were hit."""

import numpy as np
from numpy.typing import NDArray

from ..model import Column

# A duration's bucket is the top of its float32 form: the exponent and five bits of the fraction.
# So a bucket's middle is within 1.6% of all that it holds, and finding it takes no logarithm.
_DROPPED_BITS = 18
_BUCKET_BITS = 31 - _DROPPED_BITS
_PENDING_VALUES = 1 << 16
_PENDING_ARRAYS = 256
_DENSE_MIN_VALUES = 256
"""With this many values a row, counting into a dense table is cheaper than sorting."""


class Histograms:
    """One histogram a row. Added values are buffered, and sorted into their buckets in bulk."""

    def __init__(self) -> None:
        self._keys: Column = np.empty(0, np.int64)
        self._counts: Column = np.empty(0, np.int64)
        self._pending: list[NDArray[np.unsignedinteger]] = []
        self._pending_values = 0

    @staticmethod
    def address(rows: Column) -> NDArray[np.unsignedinteger]:
        """Row numbers in the form that `add` takes. Narrow keys sort twice as fast."""
        narrow = rows.max(initial=0) < 1 << (32 - _BUCKET_BITS)
        return (rows << _BUCKET_BITS).astype(np.uint32 if narrow else np.uint64)

    def add(self, address: NDArray[np.unsignedinteger], values_ns: Column) -> None:
        """Count values, none negative, in the rows that `address` broadcasts over them."""
        buckets = values_ns.astype(np.float32).view(np.uint32)
        buckets >>= _DROPPED_BITS
        if buckets.ndim == 2 and len(buckets) >= _DENSE_MIN_VALUES:
            self._count_columns(address, buckets)
            return
        self._pending.append((buckets | address).ravel())
        self._pending_values += buckets.size
        enough = max(_PENDING_VALUES, 4 * len(self._keys))
        if self._pending_values > enough or len(self._pending) > _PENDING_ARRAYS:
            self._merge_pending()

    def quantile(self, fraction: float, rows: int) -> list[int | None]:
        """The quantile of each of the first `rows` rows; None for an empty one."""
        self._merge_pending()
        if not len(self._keys):
            return [None] * rows
        below = np.concatenate([[0], np.cumsum(self._counts)])
        edges = below[np.searchsorted(self._keys, np.arange(rows + 1) << _BUCKET_BITS)]
        sizes = np.diff(edges)
        ranks = edges[:-1] + np.ceil(sizes * fraction).astype(np.int64)
        buckets = self._keys[np.searchsorted(below, ranks) - 1] & ((1 << _BUCKET_BITS) - 1)
        middles = (buckets << _DROPPED_BITS | 1 << (_DROPPED_BITS - 1)).astype(np.uint32)
        values = middles.view(np.float32).tolist()
        return [round(v) if size else None for v, size in zip(values, sizes.tolist(), strict=True)]

    def _count_columns(
        self, address: NDArray[np.unsignedinteger], buckets: NDArray[np.uint32]
    ) -> None:
        """Count a matrix of buckets through a dense table, without sorting it."""
        lowest = buckets.min(axis=0).astype(np.int64)
        spans = buckets.max(axis=0) - lowest + 1
        offsets = np.cumsum(spans) - spans - lowest
        counts = np.bincount((buckets + offsets).ravel())
        (cells,) = counts.nonzero()
        keys = cells + np.repeat(address.astype(np.int64) - offsets, spans)[cells]
        keys, same = np.unique(keys, return_inverse=True)  # two columns may share a row
        self._merge(keys, np.bincount(same, counts[cells]).astype(np.int64))

    def _merge_pending(self) -> None:
        if self._pending:
            keys, counts = np.unique(np.concatenate(self._pending), return_counts=True)
            self._pending, self._pending_values = [], 0
            self._merge(keys.astype(np.int64), counts)

    def _merge(self, keys: Column, counts: Column) -> None:
        """Add counts to the sorted keys, inserting those that are new."""
        places = np.searchsorted(self._keys, keys)
        known = np.append(self._keys, -1)[places] == keys
        self._counts[places[known]] += counts[known]
        self._keys = np.insert(self._keys, places[~known], keys[~known])
        self._counts = np.insert(self._counts, places[~known], counts[~known])
