"""Convolutions in which each output channel reads one input channel, or a narrow group of them."""

import operator
from functools import reduce

import numpy as np

from ....graph import Activation, Layer, Shape, Window
from ....graph.sizes import example, is_symbolic, larger, same, smaller
from ...arena import rounded_up
from ..kernels.depthwise_3x3 import depthwise_3x3
from ..kernels.tables import window_taps
from ..kernels.window import depthwise, window_columns
from ..processors import cache_sizes
from ..program import Program
from ..view import View
from .blocking import is_cached, level_1_budget
from .elementwise import activate
from .images import along_axis, as_2d, window_2d
from .product import NO_ACTIVATION, epilogue, packed_bias
from .strided import apply, dense, reshaped, with_dense_rows

_MAX_TAPS_ACROSS = 64
"""The most that a window's width times a group's channels may be, as a row is unrolled."""
_STRIP_LANES = 8
"""The vectors for which strips were measured to be faster."""
_STRIP_LINES = 14
"""The most lines of a task, whose inputs stay in the second-level cache from strip to strip."""
_FEW_PIXELS = 40
"""With fewer for each thread, the products on either side divide the channels among them."""


def applies(program: Program, layer: Layer, window: Window, filters: Shape) -> bool:
    """Whether the depthwise kernel can run this convolution.

    It takes groups of several channels if they tile a vector, and have as many outputs as inputs.
    """
    groups, width = layer.attributes.get("group", 1), filters[1]
    is_narrow = filters[0] == groups * width and program.isa.lanes_within(filters[0]) % width == 0
    fits = len(window.kernel) <= 2 and window.kernel[-1] * width <= _MAX_TAPS_ACROSS
    return groups > 1 and (width == 1 or is_narrow) and fits


def lower(
    program: Program, layer: Layer, window: Window, x: View, residual: View | None, out: View
) -> None:
    """Add the steps of a depthwise convolution, with its residual and activation."""
    channels, activation = out.shape[-1], Activation.after(layer)
    if channels > x.shape[-1]:  # each input channel is repeated for the outputs that read it
        repeated = x.strided((*x.shape, channels // x.shape[-1]), (*x.strides, 0))
        x = reshaped(program, dense(program, repeated), (*x.shape[:-1], channels))
    name, ending = layer.inputs[1], NO_ACTIVATION if residual else activation
    filters, bias = program.value(name), packed_bias(program, layer.input(2), channels)
    weights = program.packed("by tap", [name], lambda: np.moveaxis(filters, (0, 1), (-1, -3)))
    convolve(program, window, x, weights, bias, out, ending, group=filters.shape[1])
    if residual:
        apply(program, operator.add, out, out, residual)
        if activation != NO_ACTIVATION:
            activate(program, activation, out, out)


def convolve(
    program: Program,
    window: Window,
    x: View,
    weights: View,
    bias: View,
    out: View,
    activation: Activation = NO_ACTIVATION,
    group: int = 1,
) -> None:
    """Add one call of the depthwise kernel. The weights are [rows, group, taps, channels]."""
    x, out, window = as_2d(with_dense_rows(program, x)), as_2d(out), window_2d(window)
    channels = out.shape[-1]
    if group == 1 and _is_fresh(program, x) and (pixels := _strip_width(program, window, channels)):
        _in_strips(program, window, x, weights, bias, out, activation, pixels)
        return
    (height, width), (lines, taps) = window.output, window.kernel
    across = {"taps": taps, "stride": window.strides[1], "dilation": window.dilations[1]}
    inside = program.filled_table(window_taps, (height, 3), *along_axis(window, 0, x.shape[1]))
    for outputs, is_best in _pixels_at_once(width):
        with program.when(is_best):
            columns = len(window_columns(outputs, **across))
            program.need_scratch(rounded_up(4 * channels) + 8 * lines * columns)
            program.call(
                depthwise,
                out.shape[0] * height,
                out.size * (lines * taps * group + 4) / program.isa.lanes / 1.5,
                x=x,
                x_strides=list(x.strides),
                x_width=x.shape[2],
                left_pad=window.before[1],
                lines=inside,
                line_step=x.strides[1] * window.dilations[0],
                out=out,
                out_strides=list(out.strides),
                height=height,
                width=width,
                channels=channels,
                weights=weights,
                bias=bias,
                zeros=program.zeros(channels),
                epilogue=epilogue(program, activation),
                lanes=program.isa.lanes_within(channels),
                outputs=outputs,
                group=group,
                prefetches=not is_cached(program.config.threads, 4 * x.size),
                **across,
            )


def _is_fresh(program: Program, x: View) -> bool:
    """Whether an image is likely to be in the threads' caches. Strips are slow if it is not."""
    fits = example(4 * x.size) <= program.config.threads * cache_sizes().level_2
    return fits and x.buffer.last_step >= len(program.steps) - 1


def _strip_width(program: Program, window: Window, channels: int) -> int | None:
    """How many pixels wide the 3x3 kernel's strips are; None if it does not suit the window."""
    pads, width = window.before + window.after, window.output[1]
    if program.isa.lanes != _STRIP_LANES or is_symbolic([*window.output, *pads]):
        return None
    is_usual = window.kernel == (3, 3) and window.dilations == (1, 1) and max(pads) <= 1
    if not is_usual or window.strides not in ((1, 1), (2, 2)) or channels % _STRIP_LANES:
        return None
    pixels = min((7, 8), key=lambda n: rounded_up(width, n))
    return pixels if pixels <= width and rounded_up(width, pixels) <= 1.2 * width else None


def _in_strips(
    program: Program,
    window: Window,
    x: View,
    weights: View,
    bias: View,
    out: View,
    activation: Activation,
    pixels: int,
) -> None:
    """Add one call of the 3x3 kernel."""
    (images, height, width, channels), threads = out.shape, program.config.threads
    vectors = channels // _STRIP_LANES
    by_lines = min(threads, height) if height * width >= threads * _FEW_PIXELS else 1
    parts = rounded_up(-(-height // _STRIP_LINES), by_lines)
    shares = min(threads // by_lines, vectors)
    # Three lines of a strip at a stride of 1 fill the budget.
    strips = -(-4 * channels * 3 * 7 // (shares * level_1_budget()))
    program.call(
        depthwise_3x3,
        images * parts * shares,
        out.size,
        x=[x, *x.shape[1:3], *x.strides[:3]],
        out=[out, height, width, *out.strides[:3]],
        pads=list(window.before),
        channels=channels,
        parts=parts,
        shares=shares,
        strip_bytes=rounded_up(-(-4 * channels // (shares * strips))),
        weights=weights,
        bias=bias,
        zeros=program.zeros(channels),
        epilogue=epilogue(program, activation),
        stride=window.strides[0],
        pixels=pixels,
    )


def _pixels_at_once(width: int) -> list[tuple[int, int]]:
    """How many outputs the kernel may make at once, each with 1 if that is fastest, or else 0.

    Only a symbolic width leaves more than one.
    """
    costs = {n: -(-width // n) * (n + 2) for n in (7, 8, 4)}
    costs[7] *= smaller(1, larger(0, 32 - width))
    least, left, choices = reduce(smaller, costs.values()), 1, []
    for outputs, cost in costs.items():
        is_best = smaller(left, larger(0, least - cost + 1))
        left -= is_best
        if not same(is_best, 0):
            choices.append((outputs, is_best))
    return choices
