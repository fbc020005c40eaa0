"""Widens 8-bit rows to int16, less their zero point and with their padding in place."""

from ...jit import Code, DType, Int, Words, kernel, where
from .vector_ops import INT16, overlapping_indices

PADDING_ROW = -(1 << 62)
"""Stands in `sources` for a row that is all padding."""


@kernel
def widen(
    k: Code,
    x: Int,
    sources: Words,
    y: Int,
    before: Int,
    count: Int,
    total: Int,
    zero_points: Int,
    rows_per_zero_point: Int,
    *,
    dtype: DType,
    lanes: int,
) -> None:
    """Convert 8-bit rows to int16, subtract the zero point, and pad with zeros.

    A task is a row of `total` values, of which `count` come from its source, after `before` zeros.
    """
    zeros = k.constant(0, INT16, lanes)
    for row in k.tasks():
        target, source = y + row * total * 2, sources[row]
        is_blank = source.equals(PADDING_ROW)
        for start, stop in ((0, where(is_blank, total, before)), (before + count, total)):
            for index in k.range(start, stop, lanes):
                k.store(target, zeros, offset=index.at_most(total - lanes) * 2)
        with k.when(~is_blank):
            zero_point = k.load(zero_points, dtype, offset=row // rows_per_zero_point).to(INT16)
            for index in overlapping_indices(k, 0, count, lanes):
                values = k.load(x + source, dtype, lanes, offset=index).to(INT16)
                k.store(target + before * 2, values - zero_point, offset=index * 2)
