"""Lowers 1x1 convolutions with few weights and many pixels, as mobile networks begin with."""

import math

from ....graph import Activation, Layer, Window
from ....graph.sizes import example
from ..kernels.pointwise import SUMS, UNROLL, pointwise
from ..processors import cache_sizes
from ..program import Program
from ..view import View
from ..weights import pack_in_panels
from .product import epilogue, packed_bias

_LANES = 8
"""The vectors that the tile was fitted to. Wider ones come with the registers for a larger tile."""
_MIN_PIXELS = 48


def _by_pixel(image: View) -> View | None:
    """An image as [pixels, channels], if its pixels are evenly spaced."""
    return image.reshaped((math.prod(image.shape[:-1]), image.shape[-1]))


def applies(program: Program, layer: Layer, window: Window, *images: View | None) -> bool:
    """Whether the kernel suits a convolution, with this padded input, residual and output."""
    columns, depth, *_ = program.value(layer.inputs[1]).shape
    return (
        program.isa.lanes == _LANES
        and layer.attributes.get("group", 1) == 1
        and {*window.kernel, *window.strides} == {1}
        and depth % UNROLL == 0
        and any(columns % (vectors * _LANES) == 0 for vectors in (2, 3))
        and 4 * depth * columns <= cache_sizes().level_1
        and example(math.prod(window.output)) >= _MIN_PIXELS
        and all(_by_pixel(image) for image in images if image)
    )


def lower(program: Program, layer: Layer, x: View, residual: View | None, out: View) -> None:
    """Add one call of the pointwise kernel."""
    name, pixels, columns = layer.inputs[1], math.prod(out.shape[:-1]), out.shape[-1]
    matrix, vectors = program.value(name).reshape(columns, -1).T, 3 if columns % (2 * _LANES) else 2

    def operand(image: View | None) -> list[View | int]:
        rows = image and _by_pixel(image)
        return [rows, rows.strides[0]] if rows else [0, 0]

    if residual:
        program.may_overwrite(residual, out, x)
    program.call(
        pointwise,
        -(-pixels // (SUMS // vectors)),
        pixels * matrix.size / _LANES / 2,
        x=operand(x),
        out=operand(out),
        residual=operand(residual),
        pixels=pixels,
        depth=len(matrix),
        columns=columns,
        weights=program.packed(
            "pointwise", [name], lambda: pack_in_panels(matrix, _LANES * vectors)
        ),
        bias=packed_bias(program, layer.input(2), columns),
        epilogue=epilogue(program, Activation.after(layer)),
        vectors=vectors,
    )
