"""Decides where Winograd's method pays, transforms the weights, and lays out the planes."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Activation, Layer, Shape, Window
from ...arena import rounded_up
from ..jit import FLOAT32, INT64
from ..kernels import product
from ..kernels.paired.product import multiply_paired
from ..kernels.paired.scaling import TILE_ROWS
from ..kernels.winograd import POINTS, winograd_blocks, winograd_input, winograd_output
from ..processors import cache_sizes
from ..program import Program
from ..view import View
from ..weights import aligned_zeros
from . import paired
from .product import epilogue, multiply, packed_bias
from .strided import with_dense_rows

_MIN_CHANNELS = 16
_CACHE_SHARE = 0.69
"""How much of the second-level cache a block's planes may take."""
_MIN_TILES = 9
"""With fewer tiles, reading the enlarged weights takes longer than the products that they save.

The larger tile's weights are four times the filters, and with wide vectors they need more still.
"""


def tile_side(program: Program, layer: Layer, window: Window, filters: Shape) -> int | None:
    """The side of an output tile; None where a direct convolution is better.

    The batch size plays no part, so that plans for different ones share their weights.
    """
    is_plain = window.kernel == (3, 3) and window.strides == window.dilations == (1, 1)
    if not (program.config.winograd and is_plain) or layer.attributes.get("group", 1) != 1:
        return None
    if min(filters[:2]) < _MIN_CHANNELS:
        return None
    for side in (4, 2):
        tiles = math.prod(-(-size // side) for size in window.output)
        fewest = max(_MIN_TILES, program.isa.lanes + 1) if side == 4 else _MIN_TILES
        if tiles >= fewest and tiles * (side + 2) ** 2 < 0.65 * 9 * math.prod(window.output):
            return side
    return None


def _weight_transform(side: int) -> NDArray[np.float64]:
    """The matrix that takes a row of a filter to its scaled values at the tile's points."""
    points = np.array([0, 1, -1] if side == 2 else [0, *np.outer(POINTS, (1, -1)).flat])
    divisors = (points[:, None] - points + np.eye(len(points))).prod(axis=1)
    divisors[0] = abs(divisors[0])  # the smaller tile's input transform has the other sign there
    return np.vstack([np.vander(points, 3, increasing=True) / divisors[:, None], [0, 0, 1]])


def _transform_weights(filters: NDArray[np.float32], side: int, width: int) -> NDArray[np.float32]:
    """Transform 3x3 filters, and pack them as [positions, panels, input channels, width]."""
    both_ways = np.kron(_weight_transform(side), _weight_transform(side)).astype(np.float32)
    columns, depth = filters.shape[:2]
    packed = aligned_zeros((len(both_ways), -(-columns // width), depth, width))
    for panel, start in enumerate(range(0, columns, width)):
        taps = filters[start : start + width].reshape(-1, depth, 9).T.reshape(9, -1)
        with np.errstate(all="ignore"):
            part = np.einsum("pt,tn->pn", both_ways, taps).reshape(len(both_ways), depth, -1)
        packed[:, panel, :, : part.shape[-1]] = part
    return packed


def _image_arguments(view: View | None, pads: Shape = (0, 0)) -> list[Any]:
    """An image as the Winograd kernels read it; zeros if it is absent."""
    return [view, *view.shape[1:3], *view.strides[:3], *pads] if view else [0] * 8


def _fallback_arguments(program: Program, name: str, side: int, panel_at: int) -> list[Any]:
    """The arguments for redoing by plain sums a tile that has an infinity.

    Its scratch comes last, from `panel_at` on.
    """
    filters = program.view(name)
    columns, terms = filters.shape[0], 9 * filters.shape[1]
    sums_at = panel_at + 4 * terms * program.isa.panel
    program.need_scratch(sums_at + 4 * columns * side)
    filter_rows, sum_rows = (program.offsets((columns,), (4 * n,)) for n in (terms, side))
    places = terms, panel_at, sums_at, sum_rows
    return [program.address(product.multiply), filters, filter_rows, *places, epilogue(program)]


def lower(
    program: Program,
    layer: Layer,
    window: Window,
    x: View,
    residual: View | None,
    out: View,
    side: int,
) -> None:
    """Add the steps of a Winograd convolution: input transform, products and output transform.

    With tiles enough, each thread takes blocks of them through all three parts by itself, and
    reads all the weights. With few, each part is a step: the threads divide the weights, but hand
    the planes over to each other.
    """
    x, name, isa = with_dense_rows(program, x), layer.inputs[1], program.isa
    depth, columns, positions = x.shape[-1], out.shape[-1], (side + 2) ** 2
    grid = [*(-(-size // side) for size in window.output), side]
    tiles, threads = out.shape[0] * grid[0] * grid[1], program.config.threads
    transform = partial(_transform_weights, program.value(name), side, isa.panel)
    if depth <= paired.MAX_DEPTH:
        shape = positions, depth, columns
        weights, scales = paired.packed(program, ("winograd", side), [name], shape, transform)
    else:
        weights, scales = program.packed(("winograd", side), [name], transform), None
    height = TILE_ROWS if scales else isa.tile_rows
    # An odd count of cache lines to a plane spreads the planes over the cache.
    in_bytes, out_bytes = (rounded_up(4 * channels) | 64 for channels in (depth, columns))
    budget = int(_CACHE_SHARE * cache_sizes().level_2)
    # Weights that are small enough stay in the cache beside the planes.
    room = budget - weights.buffer.size * (2 * weights.buffer.size < budget)
    block = room // (positions * (in_bytes + out_bytes)) // height * height
    if block < 3 * height or weights.buffer.size > 4 * budget:
        block = 9 * isa.tile_rows // height * height
    blocks = -(-tiles // block)
    handover = 3 * tiles * positions * (in_bytes + out_bytes)
    is_fused = blocks >= threads or weights.buffer.size * (threads - 1) <= handover
    blocks = rounded_up(blocks, threads) if is_fused else 1
    block = -(-tiles // blocks)

    zeros = program.zeros(max(depth, columns, isa.panel))
    source = _image_arguments(x, window.before)
    in_at, out_at = out_bytes, out_bytes + is_fused * block * positions * in_bytes
    end_at = out_at + is_fused * block * positions * out_bytes
    shared = {"grid": grid, "zeros": zeros, "size": side + 2}
    shared["nan_pixels"] = View.dense((tiles,), INT64)
    forward = {"image": source, "channels": depth}
    backward = {
        "image": _image_arguments(out),
        "residual": _image_arguments(residual),
        "channels": columns,
        "bias": packed_bias(program, layer.input(2), columns),
        "epilogue": epilogue(program, Activation.after(layer)),
        "direct": [*_fallback_arguments(program, name, side, end_at), *source],
    }
    vectors = tiles * positions / isa.lanes
    if is_fused:
        forward["planes"], backward["planes"] = [None, in_at, in_bytes], [None, out_at, out_bytes]
        pairing = None
        if scales:
            program.need_scratch(end_at + paired.scratch_bytes(block, depth))
            terms = program.offsets((depth // isa.lanes,), (4 * isa.lanes,))
            pairing = [scales, scales.strides[0], terms, end_at]
        program.call(
            winograd_blocks,
            blocks,
            vectors * depth * columns / 2,
            forward=program.bind_arguments(winograd_input, **shared, **forward),
            backward=program.bind_arguments(winograd_output, **shared, **backward),
            multiply=program.address(multiply_paired if scales else product.multiply),
            pairing=pairing,
            tiles=tiles,
            blocks=blocks,
            positions=positions,
            depth=depth,
            columns=columns,
            weights=weights,
            a=[in_at, in_bytes, program.offsets((block,), (positions * in_bytes,))],
            out=[out_at, out_bytes, program.offsets((block,), (positions * out_bytes,))],
            zeros=zeros,
            epilogue=epilogue(program),
        )
        return
    a, sums = (
        View.dense((positions, tiles, size // 4), FLOAT32, (1, 0, 2)).sliced(2, range(channels))
        for size, channels in ((in_bytes, depth), (out_bytes, columns))
    )
    forward["planes"], backward["planes"] = [a, 0, in_bytes], [sums, 0, out_bytes]
    program.call(winograd_input, tiles, 4 * vectors * depth, **shared, **forward)
    if scales:
        paired.multiply(program, a, weights, scales, sums, batch_rank=1)
    else:
        multiply(program, a, weights, sums, batch_rank=1)
    program.call(winograd_output, tiles, 4 * vectors * columns, **shared, **backward)
