"""Lowers convolutions with few input channels, as the first layer of a network is."""

import math
import operator

from ....graph import Activation, Layer, Window
from ....graph.sizes import is_symbolic
from ..kernels.small_conv import small_convolution
from ..program import Program
from ..view import View
from .images import with_border
from .product import epilogue, packed_bias, packed_filters

_MAX_TERMS = 32
"""The most terms in a sum, unless it is of a picture. With more, the matrix product is as fast."""
_PICTURE_CHANNELS, _PICTURE_WEIGHTS = 4, 1 << 15
"""The most of each for a picture. All the weights are read again for every few pixels."""
_SUMS = 12
"""How many vectors of sums the kernel keeps in registers, if it has less than a panel."""
_MIN_PIXELS, _LONG_LINE = 512, 64
"""The fewest output pixels that repay compiling a kernel: in all, or else in a line of a band."""


def applies(program: Program, layer: Layer, window: Window, x: View, out: View) -> bool:
    """Whether the small kernel can run this convolution, and is worth compiling for it."""
    isa, channels, (*pixels, columns) = program.isa, x.shape[-1], out.shape
    terms = channels * math.prod(window.kernel)
    is_picture = channels <= _PICTURE_CHANNELS and terms * columns <= _PICTURE_WEIGHTS
    return (
        (is_picture or (terms <= _MAX_TERMS and columns <= isa.panel))
        and columns % (isa.panel if columns > isa.panel else isa.lanes) == 0
        and layer.attributes.get("group", 1) == 1
        and not layer.input(3)
        and Activation.after(layer).kind == "clip"
        and not is_symbolic([x.strides[-2]])
        and pixels[-1] >= _SUMS
        and (pixels[-1] >= _LONG_LINE or math.prod(pixels) >= _MIN_PIXELS)
    )


def lower(program: Program, layer: Layer, window: Window, x: View, out: View) -> None:
    """Add one call of the small convolution kernel. The image keeps its order in memory."""
    isa, (*lines, width, columns) = program.isa, out.shape
    if any(window.before + window.after):
        x = with_border(program, x, window.before, window.after, x.order)
    *moves, step = map(operator.mul, x.strides[:-1], (1, *window.strides))
    term_steps = tuple(map(operator.mul, x.strides[1:], (*window.dilations, 1)))
    terms, vectors = math.prod(window.kernel) * x.shape[-1], min(columns, isa.panel) // isa.lanes
    program.call(
        small_convolution,
        math.prod(lines),
        out.size * terms / isa.lanes / 2,
        x=x,
        lines=program.offsets(tuple(lines), tuple(moves), out.strides[:-2]),
        terms=program.offsets((*window.kernel, x.shape[-1]), term_steps),
        term_count=terms,
        width=width,
        columns=columns,
        weights=packed_filters(program, layer.inputs[1]),
        bias=packed_bias(program, layer.input(2), columns),
        out=out,
        out_step=out.strides[-2],
        epilogue=epilogue(program, Activation.after(layer)),
        unroll=next(count for count in (9, 8, 7, 5, 4, 3, 2, 1) if terms % count == 0),
        step=step,
        vectors=vectors,
        pixels=isa.tile_rows if vectors == isa.tile_vectors else _SUMS // vectors,
    )
