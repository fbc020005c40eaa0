"""Kernels that write at places given by another tensor.

Each is one task, since of two writes to one place the later must count.
"""

from collections.abc import Callable

from ..jit import Code, DType, Int, Span, Value, Words, kernel
from .indexing import checked_index
from .reduction import larger, smaller

COMBINATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "none": lambda old, new: new,
    "add": Value.__add__,
    "mul": Value.__mul__,
    "max": larger,
    "min": smaller,
}


def _update(span: Span, target: Value, source: Value, reduction: str, dtype: DType) -> None:
    span.store(target, COMBINATIONS[reduction](span.load(target, dtype), span.load(source, dtype)))


@kernel
def scatter_slices(
    k: Code,
    out: Int,
    axes: Words,
    axis_count: Int,
    indices: Words,
    count: Int,
    updates: Int,
    size: Int,
    *,
    reduction: str,
    dtype: DType,
    lanes: int,
) -> None:
    """ScatterND, for `count` slices of `size` values. `axes` has a size and a stride for each."""
    for i in k.range(0, count):
        target = k.variable(out)
        for axis in k.range(0, axis_count):
            index = checked_index(k, indices[i * axis_count + axis], axes[2 * axis])
            target.value += index * axes[2 * axis + 1]
        for span in k.spans(size, lanes):
            _update(span, target.value, updates + i * size * dtype.itemsize, reduction, dtype)


@kernel
def scatter_elements(
    k: Code,
    out: Int,
    rows: Words,
    row_count: Int,
    stride: Int,
    axis_size: Int,
    axis_stride: Int,
    indices: Int,
    updates: Int,
    size: Int,
    *,
    reduction: str,
    index_type: DType,
    dtype: DType,
) -> None:
    """ScatterElements. `rows` and `stride` walk `out` along every axis but the chosen one."""
    one = Span(k, k.constant(0), 1)
    for row in k.range(0, row_count):
        for i in k.range(0, size):
            place = row * size + i
            index = k.load(indices, index_type, offset=place * index_type.itemsize)
            target = out + rows[row] + i * stride + checked_index(k, index, axis_size) * axis_stride
            _update(one, target, updates + place * dtype.itemsize, reduction, dtype)
