"""Decides where Strassen's method pays and is accurate, and cuts such a product into tasks."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....graph.sizes import is_below, is_symbolic
from ..kernels import product
from ..kernels import strassen as kernels
from ..program import Program
from ..view import View
from .blocking import level_2_budget, row_shares
from .product_part import Part

_LANES = 16
"""The kernel's tile needs AVX-512's registers."""
_MAX_DEPTH = 768
"""Longer rows are multiplied in parts."""
_SAVING, _ROW_COST, _COLUMN_COST, _DEPTH_COST = 0.125, 3, 20, 10
"""The share of the time saved, less each cost over a thread's count of rows, columns or terms."""
_THREAD_COST = 0.009
"""What each further thread costs: with one task each, all wait for the slowest."""
_MOST_RATIO, _MOST_ZEROS = 16, 0.25


class Cut(NamedTuple):
    """How a product is divided."""

    part: int
    """The terms of one step."""
    half: int
    """Half the terms of a chunk."""
    shares: int
    """Among how many threads the rows are divided. The rest divide the columns."""
    block_rows: int


def cut(program: Program, a: View, weights: View, out: View) -> Cut | None:
    """How to multiply by one matrix in panels; None if the plain product is better for it."""
    isa, threads, depth, columns = program.isa, program.config.threads, a.shape[-1], out.shape[-1]
    array, most = weights.buffer.array, kernels.MAX_HALF
    if not program.config.winograd or isa.lanes != _LANES or is_symbolic([depth, columns]):
        return None
    half = next((n for n in range(most, most // 2 - 1, -_LANES) if depth % (2 * n) == 0), 0)
    strips, spare = divmod(columns, 2 * isa.panel)
    if not half or spare or array is None or array.size != depth * columns:
        return None
    rows, chunks = math.prod(out.shape[:-1]), min(depth, _MAX_DEPTH) // (2 * half)
    shares = row_shares(threads, rows, isa.tile_rows, 4 * (depth + columns), array.nbytes, strips)
    groups, part = threads // shares, 2 * half * chunks
    idle = -strips % groups / strips + _THREAD_COST * (threads - 1)
    gain = _SAVING - idle - _COLUMN_COST * groups / columns - _DEPTH_COST / part
    fitting = level_2_budget() * 5 // 3 // (4 * kernels.PRODUCTS * most * chunks) * 2
    if gain * fitting < _ROW_COST or fitting < 2 * kernels.FEWEST_ROWS:
        return None
    if is_below(rows, shares * max(kernels.FEWEST_ROWS, round(_ROW_COST / gain))):
        return None
    if weights.buffer.is_balanced is None:
        quadrants = array.reshape(strips, 2, -1, 2, half, isa.panel)
        weights.buffer.is_balanced = _is_balanced(quadrants)
    return Cut(part, half, shares, fitting) if weights.buffer.is_balanced else None


def _is_balanced(weights: NDArray[Any]) -> bool:
    """Whether weights are dense and finite, and the rows or columns that get added are alike.

    Rounding errors follow the longer of two such, and fall on a zero weight too. Whole numbers are
    left to plain sums, which may be exact. The axes are [strip, panel, chunk, half, row, column].
    """
    if (weights[0] == np.rint(weights[0])).all():
        return False
    with np.errstate(all="ignore"):
        for axes in ("hkr", "psc"):
            one, other = np.einsum(f"spkhrc,spkhrc->{axes}", weights, weights)
            limit = np.minimum(_MOST_RATIO**2 * np.minimum(one, other), 2.0**100)
            if not (np.maximum(one, other) < limit).all():
                return False
    return bool(np.count_nonzero(weights == 0) <= _MOST_ZEROS * weights.size)


def step(program: Program, part: Part, how: Cut) -> None:
    """Add one call of the kernel. Each thread has one task for each of its blocks of rows."""
    isa, groups = program.isa, program.config.threads // how.shares
    rows, depth, columns = math.prod(part.out.shape[:-1]), part.a.shape[-1], part.out.shape[-1]
    blocks, chunks = how.shares * -(-rows // (how.block_rows * how.shares)), depth // (2 * how.half)
    program.need_scratch(kernels.scratch_bytes(isa.panel, how.block_rows // 2, chunks))
    program.call(
        kernels.strassen_product,
        blocks * groups,
        rows * columns * depth / (2 * isa.lanes),
        pack_pairs=program.address(kernels.pack_pairs),
        multiply_pairs=program.address(kernels.multiply_pairs),
        multiply=program.address(product.multiply),
        blocks=blocks,
        groups=groups,
        chunks=chunks,
        half=how.half,
        strips=columns // (2 * isa.panel),
        bias=part.bias or program.zeros(columns),
        **part.arguments(program),
    )
