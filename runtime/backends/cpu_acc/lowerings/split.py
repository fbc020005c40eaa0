"""Decides where a float32 product is faster on AMX in bfloat16 pieces, and cuts it into tasks."""

import math

from ....graph.sizes import is_below, is_symbolic
from ...arena import rounded_up
from ..kernels import split as kernels
from ..kernels.narrow.amx import ROWS
from ..program import Program
from ..view import View
from .blocking import level_2_budget, row_shares
from .product_part import Part

_FEWEST_ROWS, _FEWEST_TERMS, _FEWEST_COLUMNS = 64, 128, 128
"""With fewer, splitting the factors takes most of what AMX saves."""
_PART = 768
"""Rows with over 1.5 times this many terms are multiplied in parts of about this many."""
_MOST_BANDS = 32
"""More would hardly spread the cost of splitting the weights any further."""


def applies(program: Program, a: View, tap_count: int, weights: View, out: View) -> bool:
    """Whether to multiply by one matrix in panels this way."""
    depth, columns, array = a.shape[-1], out.shape[-1], weights.buffer.array
    if not program.config.split_products or program.isa.bfloat16_dot != "tdpbf16ps":
        return False
    if array is None or is_symbolic([depth, columns]) or depth % kernels.TERMS:
        return False
    if depth * tap_count < _FEWEST_TERMS or columns < _FEWEST_COLUMNS:
        return False
    if is_below(math.prod(out.shape[:-1]), _FEWEST_ROWS):
        return False
    if weights.buffer.is_moderate is None:
        weights.buffer.is_moderate = bool(max(-array.min(), array.max()) < kernels.MODERATE)
    return weights.buffer.is_moderate


def part_size(depth: int, tap_count: int) -> int | None:
    """How many terms of one tap a step takes; None if a single step takes the whole product."""
    if depth * tap_count <= _PART * 3 // 2:
        return None
    return rounded_up(-(-depth // -(-depth // _PART)), kernels.TERMS)


def step(program: Program, part: Part) -> None:
    """Add one call of the kernel, with blocks of rows whose pieces stay in the cache."""
    threads, depth, columns = program.config.threads, part.a.shape[-1], part.out.shape[-1]
    rows, terms = math.prod(part.out.shape[:-1]), depth * len(part.taps)
    steps, panels = terms // kernels.TERMS, -(-columns // program.isa.panel)
    shares = row_shares(threads, rows, ROWS, 4 * (terms + columns), 4 * terms * columns, panels)
    band_bytes = kernels.scratch_bytes(1, steps) - kernels.scratch_bytes(0, steps)
    bands = max(2, min(_MOST_BANDS, level_2_budget() * 5 // 3 // band_bytes))
    blocks, groups = shares * -(-rows // (bands * ROWS * shares)), threads // shares
    program.need_scratch(kernels.scratch_bytes(bands, steps))
    program.call(
        kernels.split_product,
        blocks * groups,
        rows * columns * terms / 64,
        split_rows=program.address(kernels.split_rows),
        blocks=blocks,
        groups=groups,
        tap_count=len(part.taps),
        depth=depth,
        columns=columns,
        bias=part.bias or program.zeros(panels * program.isa.panel),
        **part.arguments(program),
    )
