"""Windows that slide over each channel by itself: depthwise convolution and pooling.

Images have their channels innermost, and come with strides [batch, down, across]. A task is one
row of the output.
"""

import math

from ..jit import BOOL, FLOAT32, Code, Int, Value, Words, flushing_kernel, fma, kernel, where
from .epilogue import Epilogue
from .reduction import larger


def window_columns(outputs: int, taps: int, stride: int, dilation: int) -> list[int]:
    """The input columns that so many neighbouring outputs read."""
    return sorted({i * stride + tap * dilation for i in range(outputs) for tap in range(taps)})


def _of_each_group(
    k: Code, pixel: Value, offset: Value, lanes: int, group: int, member: int
) -> Value:
    """A vector of channels, with one `member` of each group in all of that group's lanes."""
    if group == lanes:
        return k.load(pixel, offset=offset + 4 * member).splat(lanes)
    value = k.load(pixel, FLOAT32, lanes, offset=offset)
    return value.shuffle([lane - lane % group + member for lane in range(lanes)])


@flushing_kernel
def depthwise(
    k: Code,
    x: Int,
    x_strides: Words,
    x_width: Int,
    left_pad: Int,
    lines: Words,
    line_step: Int,
    out: Int,
    out_strides: Words,
    height: Int,
    width: Int,
    channels: Int,
    weights: Int,
    bias: Int,
    zeros: Int,
    epilogue: Words,
    *,
    lanes: int,
    outputs: int,
    taps: int,
    stride: int,
    dilation: int,
    group: int,
    prefetches: bool,
) -> None:
    """Depthwise convolution, or one whose groups of `group` channels each fit within a vector.

    Makes `outputs` pixels at once, so that each input is loaded once for all that use it.

    `lines` has, for each output row, [first input row, first kernel row, count of rows] of the part
    of its window that is inside the image. Weights are [kernel rows][group][taps][channels]. The
    scratch takes a table of addresses, after a pixel for outputs beyond the edge.
    """
    columns, ending = window_columns(outputs, taps, stride, dilation), Epilogue(epilogue)
    targets = Words(k, k.stack(8 * outputs))
    sources, pixel_bytes = Words(k, k.scratch + ((channels * 4 + 63) & -64)), channels * 4
    x_step, out_step = x_strides[2], out_strides[2]
    places, out_places = k.vector(columns) * x_step, k.vector(range(outputs)) * out_step
    for task in k.tasks():
        batch, line = task // height, lines.after(task % height * 3)
        top = x + batch * x_strides[0] + line[0] * x_strides[1]
        filters, count = weights + line[1] * (group * taps) * pixel_bytes, line[2]
        row = out + batch * out_strides[0] + task % height * out_strides[1]
        tabled, was_inside = k.variable(0), k.variable(k.constant(0, BOOL))
        for start in k.range(0, width, outputs):
            left = start * stride - left_pad
            is_inside = (left >= 0) & (left + columns[-1] < x_width) & (start + outputs <= width)
            # Away from the edges, one block's tables serve the next with a shift.
            with k.when(~(is_inside & was_inside.value)):
                wanted = k.vector(range(outputs)) < width - start
                targets[0] = where(wanted, out_places + (row + start * out_step), k.scratch)
                inside = (k.vector(columns) >= -left) & (k.vector(columns) < x_width - left)
                for i in k.range(0, count):
                    corner = top + left * x_step + i * line_step
                    sources[i * len(columns)] = where(inside, places + corner, zeros)
                tabled.value = start
            was_inside.value = is_inside
            shift, out_shift = ((start - tabled.value) * n for n in (stride * x_step, out_step))
            ahead = top + (left + outputs * stride + taps - 1) * x_step
            for c in k.overlapping_offsets(channels, lanes):
                # Stores would wait for other cores' lines one by one.
                for j in range(outputs if prefetches else 0):
                    k.prefetch(targets[j], c + out_shift + 64, to_write=True)
                sums = [k.variable(k.load(bias, FLOAT32, lanes, offset=c)) for _ in range(outputs)]
                for i in k.range(0, count):
                    pixels = sources.after(i * len(columns))
                    for member in range(group):
                        first = filters + (i * group + member) * taps * pixel_bytes
                        factors = [
                            k.load(first + c, FLOAT32, lanes, offset=tap * pixel_bytes)
                            for tap in range(taps)
                        ]
                        for slot, column in enumerate(columns):
                            value = _of_each_group(k, pixels[slot], c + shift, lanes, group, member)
                            for j, total in enumerate(sums):
                                tap, miss = divmod(column - j * stride, dilation)
                                if 0 <= tap < taps and not miss:
                                    total.value = fma(value, factors[tap], total.value)
                for new_line in range(stride if prefetches and stride <= 2 else 0):
                    fresh = ahead + (count - 1 - new_line) * line_step + c * (outputs * stride)
                    for offset in range(0, 4 * lanes * outputs * stride, 64):
                        k.prefetch(fresh, offset)
                for j, total in enumerate(sums):
                    k.store(targets[j], ending.clip(total.value), offset=c + out_shift)
            ending.finish(out_shift, targets, (width - start).at_most(outputs), channels)


@kernel
def pool(
    k: Code,
    x: Int,
    x_strides: Words,
    steps: Words,
    lines: Words,
    columns: Words,
    out: Int,
    out_strides: Words,
    height: Int,
    width: Int,
    channels: Int,
    *,
    lanes: int,
    average: bool,
) -> None:
    """Max or average pooling.

    `lines` and `columns` have [first input, count of inputs, divisor] for each output.

    `steps` are the strides from one tap to the next, down and across.
    """
    down, across = steps[0], steps[1]
    for task in k.tasks():
        batch, line = task // height, lines.after(task % height * 3)
        top = x + batch * x_strides[0] + line[0] * x_strides[1]
        row = out + batch * out_strides[0] + task % height * out_strides[1]
        for j in k.range(0, width):
            column = columns.after(j * 3)
            corner, target = top + column[0] * x_strides[2], row + j * out_strides[2]
            rows, taps = line[1], column[1]
            share = 1 / (line[2] * column[2]).to(FLOAT32)
            for c in k.overlapping_offsets(channels, lanes):
                total = k.variable(k.constant(0 if average else -math.inf, FLOAT32, lanes))
                for i in k.range(0, rows):
                    for tap in k.range(0, taps):
                        value = k.load(corner + c + i * down, FLOAT32, lanes, offset=tap * across)
                        total.value = total.value + value if average else larger(total.value, value)
                k.store(target, total.value * share if average else total.value, offset=c)
