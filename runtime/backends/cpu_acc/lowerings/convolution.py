"""Conv and FusedConv: chooses the method, and lowers the direct one."""

import itertools
import operator
from functools import partial
from typing import Any

import numpy as np

from ....graph import Activation, Layer, Shape, Window
from ..program import Program
from ..view import View
from . import bfloat16, depthwise, paired, pointwise, small_conv, winograd
from .images import image, output_image, padded
from .product import filter_panels, multiply, packed_bias, packed_filters
from .rule import Lowering
from .strided import with_dense_rows


def _convolution(program: Program, layer: Layer) -> None:
    x, filters = image(program, layer.inputs[0]), program.value(layer.inputs[1])
    window = Window.of(layer, x.shape[1:-1], filters.shape[2:])
    residual = with_dense_rows(program, image(program, layer.input(3))) if layer.input(3) else None
    out = output_image(program, layer.outputs[0])
    if depthwise.applies(program, layer, window, filters.shape):
        depthwise.lower(program, layer, window, x, residual, out)
    elif layer.attributes.get("group", 1) == 1 and bfloat16.applies(
        program, filters[0].size, len(filters)
    ):
        _in_bfloat16(program, layer, window, x, residual, out)
    elif tile := winograd.tile_side(program, layer, window, filters.shape):
        winograd.lower(program, layer, window, x, residual, out, tile)
    elif small_conv.applies(program, layer, window, x, out):
        small_conv.lower(program, layer, window, x, out)
    else:
        x = padded(program, x, window.before, window.after)
        if pointwise.applies(program, layer, window, x, residual, out):
            pointwise.lower(program, layer, x, residual, out)
        else:
            _direct(program, layer, window, x, residual, out)


def in_groups(view: View, groups: int) -> View:
    """View [..., channels] as [groups, ..., channels of one group]."""
    each, step = view.shape[-1] // groups, view.dtype.itemsize
    return view.strided((groups, *view.shape[:-1], each), (each * step, *view.strides[:-1], step))


def tap_offsets(counts: Shape, steps: Shape) -> list[int]:
    """The byte offset of each tap of a window, in C order."""
    places = itertools.product(*map(range, counts))
    return [sum(map(operator.mul, place, steps)) for place in places]


def window_rows(x: View, window: Window) -> tuple[View, list[int]]:
    """A padded image as a product's left side: a row for each output, and the taps' offsets."""
    outer, item = x.rank - len(window.kernel) - 1, x.dtype.itemsize
    depth, pixel_strides = x.shape[-1], x.strides[outer:-1]
    counts, steps = window.kernel, tuple(map(operator.mul, pixel_strides, window.dilations))
    if steps[-1] == item * depth:  # the taps across lie end to end, so they are one long tap
        depth, counts = depth * counts[-1], counts[:-1]
    moves = map(operator.mul, pixel_strides, window.strides)
    rows = x.strided((*x.shape[:outer], *window.output, depth), (*x.strides[:outer], *moves, item))
    return rows, tap_offsets(counts, steps)


def _in_bfloat16(
    program: Program, layer: Layer, window: Window, x: View, residual: View | None, out: View
) -> None:
    rows, taps = window_rows(padded(program, x, window.before, window.after), window)
    filters = program.value(layer.inputs[1])
    bfloat16.multiply(
        program,
        rows,
        layer.inputs[1:2],
        lambda: np.moveaxis(filters, 1, -1).reshape(len(filters), -1).T,
        out,
        taps=taps,
        bias=packed_bias(program, layer.input(2), len(filters)),
        residual=residual,
        activation=Activation.after(layer),
    )


def _direct(
    program: Program, layer: Layer, window: Window, x: View, residual: View | None, out: View
) -> None:
    """Lower a convolution to a matrix product.

    Each output pixel is a row of a product, read in place from `x`, which is padded.
    """
    groups, name, columns = layer.attributes.get("group", 1), layer.inputs[1], out.shape[-1]
    activation = Activation.after(layer)
    bias = packed_bias(program, layer.input(2), columns // groups, groups)
    if groups == 1 and x.shape[-1] % program.isa.lanes == 0:
        shape = (1, program.value(name)[0].size, columns)
        pack = partial(filter_panels, program, name)
        panels, scales = paired.packed(program, ("filters", 1), [name], shape, pack)
    else:
        panels, scales = packed_filters(program, name, groups), None
    if scales:
        ending: dict[str, Any] = {"bias": bias, "residual": residual, "activation": activation}
        paired.multiply(program, _windows(x, window), panels, scales, out, **ending)
        return
    rows, taps = window_rows(in_groups(x, groups), window)
    multiply(
        program,
        rows,
        panels,
        in_groups(out, groups),
        batch_rank=1,
        taps=taps,
        bias=bias,
        residual=residual and in_groups(residual, groups),
        activation=activation,
    )


def _windows(x: View, window: Window) -> View:
    """A padded image as [batch, output's axes, window's axes, channels]."""
    (batch, *pixels, channel), steps = x.strides, (*window.strides, *window.dilations)
    shape = (x.shape[0], *window.output, *window.kernel, x.shape[-1])
    return x.strided(shape, (batch, *map(operator.mul, pixels * 2, steps), channel))


LOWERINGS = dict.fromkeys(
    ("Conv", "FusedConv"), Lowering(_convolution, constants=(1, 2), builds_axis_table=True)
)
