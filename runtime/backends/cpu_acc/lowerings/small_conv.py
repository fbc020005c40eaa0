"""Lowers convolutions with few input channels and at most a panel of output channels.

The first layers of small networks are of this kind.
"""

import math
from collections.abc import Sequence

from ....graph import Activation, Layer
from ..kernels.small_conv import small_convolution
from ..program import Program
from ..view import View
from .product import epilogue, packed_bias, packed_filters

_MAX_TERMS = 32
"""The most terms in a sum. With more, the matrix product is as fast."""
_SUMS = 12
"""How many vectors of sums the kernel keeps in registers."""
_MIN_PIXELS = 512
"""The fewest output pixels that repay compiling a kernel for their shape."""


def applies(program: Program, layer: Layer, rows: View, taps: Sequence[int], out: View) -> bool:
    """Whether the small kernel can run this convolution, and is worth compiling for it.

    `rows` is [groups, batch, spatial axes..., the values of one tap].
    """
    isa, (*pixels, columns) = program.isa, out.shape
    return (
        rows.shape[0] == 1
        and rows.shape[-1] * len(taps) <= _MAX_TERMS
        and columns in range(isa.lanes, isa.panel + 1, isa.lanes)
        and pixels[-1] >= _SUMS
        and math.prod(pixels) >= _MIN_PIXELS
        and not layer.input(3)
        and Activation.after(layer).kind == "clip"
    )


def lower(program: Program, layer: Layer, rows: View, taps: Sequence[int], out: View) -> None:
    """Add one call of the small convolution kernel."""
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
