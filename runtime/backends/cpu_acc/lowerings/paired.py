"""Decides where Winograd's inner-product method pays, scales the weights, and plans the tasks."""

import ctypes
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....graph import Activation
from ....graph.sizes import example, larger
from ...arena import rounded_up
from ..kernels.paired.product import multiply_paired, paired_product
from ..kernels.paired.scaling import (
    LANES,
    LEAST_SCALE,
    LINE,
    TILE_HEADER_BYTES,
    TILE_ROWS,
    WIDTH,
    scale_weights,
)
from ..program import Program
from ..view import View
from ..weights import aligned_zeros
from .blocking import level_1_budget, level_2_budget, row_shares
from .product import NO_ACTIVATION, epilogue

_MIN_SIDE, _MIN_WEIGHTS = 64, 64 * 192
"""With fewer, scaling the results or the rows costs more than pairing saves."""
MAX_DEPTH = 1024
"""Longer rows are multiplied in parts."""
_SAMPLED_PANELS = 2
"""How many panels usually show the size of each term's weights. If they do not, all are read."""

_Floats = NDArray[np.float32]
_ScaleWeights = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)


class Weights(NamedTuple):
    """Constant matrices in panels. With scales they are for a paired product, else a plain one."""

    panels: View
    scales: View | None = None
    """[items, parts of the depth, what `kernels.paired.scaling` describes]"""


def packed(
    program: Program,
    how: Hashable,
    names: Sequence[str],
    shape: tuple[int, int, int],
    pack: Callable[[], _Floats],
) -> Weights:
    """The panels that `pack` makes of [items, depth, columns], scaled if they are to be paired.

    The number of rows plays no part, so that all plans share their weights.
    """
    items, depth, columns = shape
    is_large = min(depth, columns) >= _MIN_SIDE and depth * columns >= _MIN_WEIGHTS
    is_whole = depth % LANES == columns % WIDTH == 0
    if not (program.isa.spare_adders and program.config.winograd and is_large and is_whole):
        return Weights(program.packed(how, names, pack))

    def scaled() -> list[_Floats]:
        panels = pack()
        some = panels.ravel()[:: panels.size // 1000 | 1]
        if np.array_equal(some, np.rint(some).clip(-(2**23), 2**23)):  # meant to sum exactly
            return [panels]
        for sample in (_SAMPLED_PANELS, columns // WIDTH):
            scales = _scale(program, panels.reshape(items, -1, depth, WIDTH), sample)
            if scales is not None:
                return [panels, scales]
            panels = pack()
        return [panels]

    return Weights(*program.packed_together(("paired", how), names, scaled))


def _parts(depth: int) -> list[range]:
    size = rounded_up(-(-depth // -(-depth // MAX_DEPTH)), LANES)
    return [range(depth)[start : start + size] for start in range(0, depth, size)]


def _scale(program: Program, matrices: _Floats, sample: int) -> _Floats | None:
    """Scale [items, panels, depth, width] in place, and give the scales. None if one is unfit."""
    items, panels, depth, _ = matrices.shape
    parts, routine = _parts(depth), _ScaleWeights(program.address(scale_weights))
    scales = aligned_zeros(
        (items, len(parts), rounded_up(len(parts[0]), WIDTH) + 2 * WIDTH * panels)
    )
    terms = _term_scales(matrices[:, :: -(-panels // sample)])
    for index, part in enumerate(parts):
        scales[:, index, : len(part)] = terms[:, part.start : part.stop]
        for matrix, its in zip(matrices[:, :, part.start :], scales[:, index], strict=True):
            if routine(matrix.ctypes.data, panels, depth * LINE, len(part), its.ctypes.data):
                return None
    return scales


def _term_scales(sample: _Floats) -> _Floats:
    """The size of each term's weights, as a power of two, once all columns are like the largest.

    The signs are scattered. A row's a0 a1 then cancel as they are summed, even after a Relu.
    """
    sizes, depth = np.abs(sample), sample.shape[2]
    with np.errstate(all="ignore"):
        columns = np.einsum("ipkw->ipw", sizes).clip(LEAST_SCALE)
        terms = np.einsum("ipkw,ipw->ik", sizes, 1 / columns)
        terms *= columns.max(axis=(1, 2))[:, None] / columns[0].size
        powers = np.exp2(np.rint(np.log2(terms))).clip(LEAST_SCALE, 1 / LEAST_SCALE)
    return np.asarray(np.copysign(powers, np.sin(np.arange(depth) ** 2)), np.float32)


def scratch_bytes(rows: int, depth: int) -> int:
    """The scratch that a block of rows takes."""
    return -(-rows // TILE_ROWS) * (4 * TILE_ROWS * depth + TILE_HEADER_BYTES)


def multiply(
    program: Program,
    a: View,
    weights: View,
    scales: View,
    out: View,
    *,
    batch_rank: int = 0,
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NO_ACTIVATION,
) -> None:
    """out = activation(a @ weights + bias + residual), with one axis of items or none.

    `a`, `out` and `residual` have the same axes of rows. The further axes of `a` hold a row's
    terms, and the last is whole vectors without gaps.
    """
    lead, columns, threads = out.rank - 1, out.shape[-1], program.config.threads
    batch, rows = out.shape[:batch_rank], math.prod(out.shape[batch_rank:lead])
    items, panels, depth = math.prod(batch), columns // WIDTH, math.prod(a.shape[lead:])
    vectors = (*a.shape[lead:-1], a.shape[-1] // LANES)
    terms, parts = program.offsets(vectors, (*a.strides[lead:-1], 4 * LANES)), _parts(depth)

    def by_row(view: View) -> View:
        return program.offsets(view.shape[batch_rank:lead], view.strides[batch_rank:lead])

    for index, part in enumerate(parts):
        is_light = _is_light(rows, len(part), columns)
        blocks, shares = _cut(-(-threads // items), rows, len(part), columns, is_light)
        tasks, its = items * shares * blocks, weights.strided((), (), part.start * LINE)
        program.need_scratch(scratch_bytes(-(-rows // blocks), len(part)))
        if residual:
            program.may_overwrite(residual, out, a)
        share_bytes = panels // shares * depth * LINE
        program.announce([its, share_bytes, 1, blocks, tasks, len(part) * LINE])
        operands = a, scales, out, residual or out
        program.call(
            paired_product,
            tasks,
            items * (rows + 4) * panels * (len(part) + 8),
            multiply=program.address(multiply_paired),
            items=program.offsets(batch, *(view.strides[:batch_rank] for view in operands)),
            row_count=rows,
            blocks=blocks,
            shares=shares,
            is_light=int(is_light),
            a=[a, by_row(a)],
            terms=terms.strided((), (), part.start // LANES * terms.dtype.itemsize),
            depth=len(part),
            weights=its,
            panels=panels,
            panel_bytes=depth * LINE,
            scales=scales.sliced(1, range(index, index + 1)),
            bias=bias or program.zeros(columns),
            out=[out, by_row(out)],
            residual=[residual, by_row(residual or out)],
            epilogue=epilogue(program, activation if part is parts[-1] else NO_ACTIVATION),
            tasks=tasks,
            threads=threads,
            following=[None, 0, 1, 1, 0, 0],
        )
        bias, residual = None, out


def _is_light(rows: int, depth: int, columns: int) -> bool:
    """Whether the weights fit the cache and the rows do not. Small blocks are then the faster."""
    return 4 * depth * columns <= level_2_budget() < 2 * depth * example(rows)


def _cut(threads: int, rows: int, depth: int, columns: int, is_light: bool) -> tuple[int, int]:
    """Into how many blocks the rows are cut, and into how many shares the panels.

    Every share scales the rows for itself, so there are no more than the threads need.
    """
    weight_bytes, panels = 4 * depth * columns, columns // WIDTH
    budget = level_1_budget() if is_light else level_2_budget()
    row_bytes = 4 * (3 * depth + columns)  # an operand is read, copied and scaled
    by_rows = row_shares(threads, rows, TILE_ROWS, row_bytes, weight_bytes, panels)
    fitting = max(budget // (4 * depth), 2 * TILE_ROWS) * by_rows
    return by_rows * larger(1, (rows + fitting // 2) // fitting), min(threads // by_rows, panels)
