"""The first layers of small networks: few channels in, and at most a panel of them out."""

import math
from collections.abc import Sequence

from ....graph import Activation, Layer
from ..kernels.small_conv import small_convolution
from ..program import Program
from ..view import View
from .product import epilogue, packed_bias, packed_filters

_MOST_TERMS = 32
"""With more, the product does as well."""
_SUMS = 12
_FEWEST_PIXELS = 512
"""Fewer would never repay the compiling of a kernel for their shape."""


def suits(program: Program, layer: Layer, rows: View, taps: Sequence[int], out: View) -> bool:
    """`rows` is [groups, batch, spatial axes..., the values of one tap]."""
    isa, (*pixels, columns) = program.isa, out.shape
    return (
        rows.shape[0] == 1
        and rows.shape[-1] * len(taps) <= _MOST_TERMS
        and columns in range(isa.lanes, isa.panel + 1, isa.lanes)
        and pixels[-1] >= _SUMS
        and math.prod(pixels) >= _FEWEST_PIXELS
        and not layer.input(3)
        and Activation.after(layer).kind == "clip"
    )


def lower(program: Program, layer: Layer, rows: View, taps: Sequence[int], out: View) -> None:
    *lines, width, columns = out.shape
    vectors = columns // program.isa.lanes
    program.call(
        small_convolution,
        math.prod(lines),
        out.size * rows.shape[-1] * len(taps) / program.isa.lanes / 2,
        x=rows,
        lines=program.offsets(tuple(lines), rows.strides[1:-2], out.strides[:-2]),
        taps=list(taps),
        width=width,
        weights=packed_filters(program, layer.inputs[1]),
        bias=packed_bias(program, layer.input(2), columns),
        out=out,
        out_step=out.strides[-2],
        epilogue=epilogue(program, Activation.after(layer)),
        tap_count=len(taps),
        depth=rows.shape[-1],
        step=rows.strides[-2],
        vectors=vectors,
        pixels=_SUMS // vectors,
    )
