"""Kernels that read at places given by a table or by another tensor."""

from ..jit import INT64, Code, DType, Int, Value, Words, fma, kernel, where


def checked_index(k: Code, index: Value, size: Value) -> Value:
    """An index with negative values wrapped around. One out of range fails the step."""
    index = index.to(INT64)
    k.fail_if((index < -size) | (index >= size))
    return where(index < 0, index + size, index)


@kernel
def gather(
    k: Code,
    x: Int,
    outer_stride: Int,
    axes: Words,
    axis_count: Int,
    indices: Int,
    count: Int,
    indices_stride: Int,
    out: Int,
    size: Int,
    *,
    index_type: DType,
    item: DType | None,
) -> None:
    """Copies slices of `size` bytes, or single `item`s. A task is (outer, one of `count` slices).

    A slice is chosen by `axis_count` indices, each along one of `axes`: [size, stride].
    """
    for outer, slices in k.grouped_tasks(count):
        base = outer * count
        for i in slices:
            source = k.variable(x + outer * outer_stride)
            for axis in k.range(0, axis_count):
                offset = outer * indices_stride + (i * axis_count + axis) * index_type.itemsize
                index = checked_index(k, k.load(indices, index_type, offset=offset), axes[2 * axis])
                source.value += index * axes[2 * axis + 1]
            if item is None:
                k.copy(out + (base + i) * size, source.value, size)
            else:
                k.store(out + (base + i) * size, k.load(source.value, item))


@kernel
def gather_elements(
    k: Code,
    x: Int,
    rows: Words,
    stride: Int,
    axis_size: Int,
    axis_stride: Int,
    indices: Int,
    out: Int,
    size: Int,
    *,
    index_type: DType,
    item: DType,
) -> None:
    """GatherElements: read one element of x for each index.

    A task is a row of the indices. `rows` and `stride` walk x along every other axis.
    """
    for task in k.tasks():
        for i in k.range(0, size):
            place = task * size + i
            index = checked_index(
                k, k.load(indices + place * index_type.itemsize, index_type), axis_size
            )
            value = k.load(x + rows[task] + i * stride + index * axis_stride, item)
            k.store(out, value, offset=place * item.itemsize)


@kernel
def interpolate(
    k: Code,
    x: Int,
    out: Int,
    before: Int,
    after: Int,
    inner: Int,
    picks: Words,
    shares: Int,
    *,
    taps: int,
) -> None:
    """Resample [outer, before, inner] to [outer, after, inner]. A task is (outer, after).

    Each output is the sum of `taps` inputs, whose indices and weights are in the two tables.
    """
    for outer, outputs in k.grouped_tasks(after):
        base = outer * after
        for i in outputs:
            rows = [x + (outer * before + picks[i * taps + t]) * inner * 4 for t in range(taps)]
            factors = [k.load(shares, offset=(i * taps + t) * 4) for t in range(taps)]
            for is_single in k.branches(inner.equals(1)):
                for span in k.spans(inner, 1 if is_single else k.isa.lanes):
                    total = span.load(rows[0]) * factors[0]
                    for row, factor in zip(rows[1:], factors[1:], strict=True):
                        total = fma(span.load(row), factor, total)
                    span.store(out + (base + i) * inner * 4, total)
