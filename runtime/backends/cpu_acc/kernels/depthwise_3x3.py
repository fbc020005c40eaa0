"""The 3x3 depthwise convolution of mobile networks, in an order that suits the first-level cache.

It goes down a strip of a few pixels and channels, so two of a window's three lines are still there.
"""

from typing import NamedTuple

from ..jit import FLOAT32, Code, Int, Value, Words, flushing_kernel, fma, where
from .epilogue import Epilogue


class _Window(NamedTuple):
    """What a few neighbouring outputs read, of the lines that are inside the image."""

    lines: Value
    weights: Value
    inner: Value
    """The address of the second column. All but the first and the last are inside the image."""
    edges: list[tuple[Value, Value]]
    """For those two, the address and the bytes from one line to the next."""


@flushing_kernel
def depthwise_3x3(
    k: Code,
    x: Words,
    out: Words,
    pads: Words,
    channels: Int,
    parts: Int,
    shares: Int,
    strip_bytes: Int,
    weights: Int,
    bias: Int,
    zeros: Int,
    epilogue: Words,
    *,
    stride: int,
    pixels: int,
) -> None:
    """Make `pixels` outputs at once. A task is (image, part of the lines, share of the channels).

    An image is [address, height, width, three strides], and `pads` is [top, left]. No pad is wider
    than a pixel, the output is at least `pixels` wide, and the channels are whole vectors.
    """
    vector, pixel_bytes, last = 4 * k.isa.lanes, channels * 4, (pixels - 1) * stride + 2
    (height, width), (line_step, step), out_step = (out[1], out[2]), (x[4], x[5]), out[5]
    places = Words(k, k.stack(8 * pixels))
    places[0] = k.vector(range(pixels)) * out_step
    for task in k.tasks():
        batch, part, share = task // (parts * shares), task // shares % parts, task % shares
        first_y, end_y = (height * n // parts for n in (part, part + 1))
        low, high = (pixel_bytes // vector * n // shares * vector for n in (share, share + 1))
        for wanted in k.range(0, width, pixels):
            start = wanted.at_most(width - pixels)  # the last may overlap the one before it
            left = start * stride - pads[1]
            for strip in k.range(low, high, strip_bytes):
                end = (strip + strip_bytes).at_most(high)
                for y in k.range(first_y, end_y):
                    top = y * stride - pads[0]
                    skipped = (-top).at_least(0)
                    corner = x[0] + batch * x[3] + (top + skipped) * line_step + left * step
                    edges = [
                        (where(is_in, corner + column * step, zeros), where(is_in, line_step, 0))
                        for column, is_in in ((0, left >= 0), (last, left + last < x[2]))
                    ]
                    lines, taps = (x[1] - top).at_most(3) - skipped, skipped * 3 * pixel_bytes
                    window = _Window(lines, weights + taps, corner + step, edges)
                    target = out[0] + batch * out[3] + y * out[4] + start * out_step
                    ending = Epilogue(epilogue)
                    for c in k.range(strip, end, vector):
                        shift = k.load(bias + c, FLOAT32, k.isa.lanes)
                        sums = _sums(k, window, c, shift, x, pixel_bytes, stride, pixels)
                        for j, total in enumerate(sums):
                            k.store(target + c, ending.clip(total), offset=out_step * j)
                    ending.finish(target + strip, places, pixels, (end - strip) >> 2)


def _sums(
    k: Code,
    window: _Window,
    c: Value,
    bias: Value,
    x: Words,
    pixel_bytes: Value,
    stride: int,
    pixels: int,
) -> list[Value]:
    """The outputs for the vector of channels at byte `c`. Each input is loaded once."""
    sums = [k.variable(bias) for _ in range(pixels)]
    for i in k.range(0, window.lines):
        line = window.weights + c + i * 3 * pixel_bytes
        taps = [k.load(line, FLOAT32, bias.lanes, offset=pixel_bytes * tap) for tap in range(3)]
        first, last = (address + c + i * down for address, down in window.edges)
        inner = [window.inner + c + i * x[4] + x[5] * n for n in range((pixels - 1) * stride + 1)]
        for column, address in enumerate([first, *inner, last]):
            value = k.load(address, FLOAT32, bias.lanes)
            for j, total in enumerate(sums):
                if 0 <= column - j * stride < 3:
                    total.value = fma(value, taps[column - j * stride], total.value)
    return [total.value for total in sums]
