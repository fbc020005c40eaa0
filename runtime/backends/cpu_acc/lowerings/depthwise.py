"""Convolutions in which each output channel reads one input channel, or a narrow group of them."""

import operator
from functools import reduce

import numpy as np

from ....graph import Activation, Layer, Shape, Window
from ....graph.sizes import larger, same, smaller
from ...arena import rounded_up
from ..kernels.tables import window_taps
from ..kernels.window import depthwise, window_columns
from ..program import Program
from ..view import View
from .blocking import is_cached
from .elementwise import activate
from .images import along_axis, as_2d, window_2d
from .product import NO_ACTIVATION, epilogue, packed_bias
from .strided import apply, dense, reshaped, with_dense_rows

_MAX_TAPS_ACROSS = 64
"""The most that a window's width times a group's channels may be, as a row is unrolled."""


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
