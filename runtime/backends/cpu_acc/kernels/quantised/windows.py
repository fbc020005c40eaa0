"""The kernels for pooling, means and bilinear resizing of 8-bit tensors."""

from typing import Literal

from .....graph.quantised import RESIZE_BITS
from ...jit import FLOAT32, INT32, Code, DType, Float, Int, Words, kernel, where
from .vector_ops import INT16, UINT8, clip_and_round, overlapping_indices


@kernel
def pool_bytes(
    k: Code,
    x: Int,
    starts: Words,
    taps: Words,
    tap_count: Int,
    y: Int,
    targets: Words,
    channels: Int,
    counts: Words,
    period: Int,
    factor: Float,
    offset: Float,
    low: Float,
    high: Float,
    *,
    function: Literal["MaxPool", "AveragePool", "Mean"],
    lanes: int,
) -> None:
    """Pool or average int16 values into bytes.

    A task is a pixel of the result, from int16 values. `low` and `high` are stored values.

    An average divides by its pixel's entry in `counts`, which repeat with a `period`.
    """
    is_largest = function == "MaxPool"
    for pixel in k.tasks():
        start, target = x + starts[pixel], y + targets[pixel]
        for channel in overlapping_indices(k, 0, channels, lanes):
            total = k.variable(k.constant(0, INT16 if is_largest else INT32, lanes))
            for tap in k.range(0, tap_count):
                values = k.load(start + channel * 2, INT16, lanes, offset=taps[tap])
                so_far = total.value
                total.value = (
                    so_far.intrinsic("smax", values) if is_largest else so_far + values.to(INT32)
                )
            real = total.value.to(FLOAT32)
            if function == "AveragePool":
                count = counts[pixel % period]
                size = ((abs(real) + (count >> 1).to(FLOAT32)) / count.to(FLOAT32)).intrinsic(
                    "floor"
                )
                real = where(real < 0, -size, size)
            stored = clip_and_round(real * factor + offset, low, high).to(UINT8)
            k.store(target, stored, offset=channel)


@kernel
def resize_bytes(
    k: Code,
    x: Int,
    rows: Words,
    columns: Words,
    width: Int,
    y: Int,
    targets: Words,
    pixel_step: Int,
    channels: Int,
    *,
    dtype: DType,
    lanes: int,
) -> None:
    """Resize bilinearly, in fixed point.

    A task is a row of the result. A row or a column is two offsets and the second's weight.
    """
    bits = RESIZE_BITS
    for row in k.tasks():
        top, bottom, down = (rows[row * 3 + i] for i in range(3))
        for column in k.range(0, width):
            left, right, across = (columns[column * 3 + i] for i in range(3))
            for channel in overlapping_indices(k, 0, channels, lanes):
                mixed = []
                for line in (x + top + channel, x + bottom + channel):
                    a, b = (k.load(line, dtype, lanes, offset=at).to(INT32) for at in (left, right))
                    mixed.append((a << bits) + (b - a) * across.to(INT32))
                total = (mixed[0] << bits) + (mixed[1] - mixed[0]) * down.to(INT32)
                stored = ((total + (1 << 2 * bits - 1)) >> 2 * bits).to(UINT8)
                k.store(y + targets[row] + column * pixel_step, stored, offset=channel)
