"""Lowers the integer products that can be taken of bytes as they are, without widening them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .....graph import Activation, Layer, Window
from ...kernels.narrow.dots import DOTS, may_saturate
from ...kernels.narrow.product import byte_product
from ...kernels.quantised.vector_ops import INT8
from ...program import Program
from ...view import View, channels_last
from ..convolution import window_rows
from ..images import padded
from ..narrow import in_panels, plan_tasks
from ..strided import with_dense_rows
from .panels import Array, centred_weights, packed
from .product import Destination, item_offsets, output_arguments


class BytePanels(NamedTuple):
    """Weights that are packed for the instruction `dot`, and the sum of each column."""

    dot: str
    weights: View
    column_sums: View


def byte_panels(p: Program, layer: Layer) -> BytePanels | None:
    """Pack a constant matrix, or the filters of one group.

    None if there is no instruction on bytes that is exact for these weights.
    """
    name = p.isa.byte_dot
    if name is None:
        return None

    def pack() -> Array:
        steps = centred_weights(p, layer)
        if steps.min() < -128 or steps.max() > 127:
            return np.zeros(0, INT8)
        matrix = steps.astype(INT8)
        if layer.op == "QuantisedConv":
            matrix = np.moveaxis(matrix, 1, -1).reshape(len(matrix), -1).T
        matrix = matrix.reshape(matrix.shape[-2:])
        if may_saturate(DOTS[name]) and not _pairs_fit_16_bits(matrix):
            return np.zeros(0, INT8)
        return in_panels(matrix, DOTS[name])

    weights = packed(p, layer, "byte panels", pack)
    if not weights.size:
        return None
    array = np.asarray(weights.buffer.array)
    sums = packed(p, layer, "column sums", lambda: array.sum(1, np.int32).sum(-1, np.int32))
    return BytePanels(name, weights, sums)


def _pairs_fit_16_bits(matrix: Array) -> bool:
    """Whether any two bytes times two neighbouring weights fit int16, as they do for 7-bit weights.

    Weights of opposite signs always fit.
    """
    pairs = np.add(matrix[:-1:2], matrix[1::2], dtype=np.int16)
    return bool(np.abs(pairs).max(initial=0) <= 128)


def convolve_bytes(
    p: Program,
    layer: Layer,
    window: Window,
    zero_points: View,
    panels: BytePanels,
    to: Destination,
) -> None:
    """Add the steps of a convolution of one group. Its padding is the zero point."""
    x = p.view(layer.inputs[0])
    by_image = zero_points.strided(
        (zero_points.size, *[1] * (x.rank - 1)), (1, *[0] * (x.rank - 1))
    )
    image = padded(p, x.transposed(channels_last(x.rank)), window.before, window.after, by_image)
    rows, taps = window_rows(image, window)
    multiply_bytes(p, layer, rows, zero_points, panels, to, taps)


def multiply_bytes(
    p: Program,
    layer: Layer,
    x: View,
    zero_points: View,
    panels: BytePanels,
    to: Destination,
    taps: Sequence[int] = (0,),
) -> None:
    """Add one call of the byte product. A row of `x` is read once at each offset of `taps`."""
    x, y, dot = with_dense_rows(p, x), to.y, DOTS[panels.dot]
    rows, columns = math.prod(x.shape[:-1]), y.shape[-1]
    tasks, cycles, operands = plan_tasks(
        p, dot, x, taps, "none" if x.dtype == dot.left else "flip_sign", panels.weights, y
    )
    p.call(
        byte_product,
        tasks,
        cycles,
        **operands,
        column_sums=panels.column_sums,
        zero_points=zero_points,
        zero_point_offsets=item_offsets(p, zero_points, rows),
        y=y,
        targets=p.offsets(y.shape[:-1], y.strides[:-1]),
        columns=columns,
        dot=panels.dot,
        dtype=x.dtype,
        per_row=bool(zero_points.size > 1),
        activation=Activation.after(layer).kind,
        **output_arguments(p, layer, to.residual, rows, (1, columns)),
    )
