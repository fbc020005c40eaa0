"""What the products of bytes and of bfloat16 share: their panels, and their tasks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...arena import rounded_up
from ..kernels.narrow.dots import BFLOAT16, Dot, rounded
from ..kernels.narrow.product import Conversion, pack_rows
from ..program import Program
from ..view import View
from .blocking import level_2_budget, row_shares
from .strided import apply

_LINE_BYTES = 64
_MANY_READERS = 4
"""Rows that so many threads read are first rounded to bfloat16, which halves what each fetches."""


def in_panels(matrix: NDArray[Any], dot: Dot) -> NDArray[Any]:
    """View a matrix as [panels, depth / group, panel, group], padded with zeros."""
    spare = -len(matrix) % (dot.step // matrix.itemsize), -matrix.shape[1] % dot.panel
    padded = np.pad(matrix, [(0, count) for count in spare]) if any(spare) else matrix
    cut = padded.reshape(-1, dot.group // matrix.itemsize, padded.shape[1] // dot.panel, dot.panel)
    return cut.transpose(2, 0, 3, 1)


def _rounded_once(program: Program, a: View) -> View:
    copy = View.dense(a.shape, BFLOAT16)
    apply(program, rounded, copy, a)
    return copy


def row_packer(program: Program, dot: Dot, conversion: Conversion, run: int, step: int) -> int:
    """The address of the variant of `pack_rows` with the widest vectors that a run fills."""
    widths = 4 * dot.lanes // (1 + (conversion == "bfloat16")), 16, 4, 1
    lanes = next(n for n in widths if n <= run)
    return program.address(pack_rows, conversion=conversion, lanes=lanes, step=step)


def plan_tasks(
    program: Program,
    dot: Dot,
    a: View,
    taps: Sequence[int],
    conversion: Conversion,
    weights: View,
    out: View,
) -> tuple[int, float, dict[str, Any]]:
    """The count of a product's tasks, their cycles, and its arguments `left`, `right` and `grid`.

    The last axis of `a` has no gaps, and is read once at each offset of `taps`.
    """
    rows, run, panels = math.prod(a.shape[:-1]), a.shape[-1], weights.shape[0]
    depth, size = weights.shape[1] * dot.group, weights.buffer.size
    stride = rounded_up(depth) | _LINE_BYTES  # an odd count of lines spreads over the cache
    together = max(1, _LINE_BYTES // (dot.panel * out.dtype.itemsize))
    threads, strips = program.config.threads, -(-panels // together)
    moved = run * a.dtype.itemsize + out.shape[-1] * out.dtype.itemsize // 2
    shares = row_shares(threads, rows, dot.rows // 2, moved, size, strips)
    if conversion == "bfloat16" and len(taps) == 1 and threads >= _MANY_READERS * shares:
        a, conversion = _rounded_once(program, a), "none"
    if a.dtype == BFLOAT16:  # it is copied as bytes
        run *= 2
    # Weights that stay in the cache cost little to read again, so then the result stays there too.
    budget, row_bytes = level_2_budget() * 5 // 3, stride
    if size <= level_2_budget():
        budget, row_bytes = level_2_budget() // 8, stride + out.shape[-1] * out.dtype.itemsize
    fitting = max(2, budget // row_bytes // dot.rows) * dot.rows
    bands = shares * -(-rows // (fitting * shares))
    program.need_scratch((fitting + dot.rows) * stride)
    packer = row_packer(program, dot, conversion, run, dot.step)
    starts = program.offsets(a.shape[:-1], a.strides[:-1])
    cycles = (rows + 8) * (size / (400 if dot.is_amx else 6 * dot.lanes) + out.shape[-1] / 3)
    return (
        bands * (threads // shares),
        cycles,
        {
            "left": [packer, a, starts, list(taps), len(taps), run, rows, depth, stride],
            "right": [weights, panels],
            "grid": [bands, threads // shares, together],
        },
    )
