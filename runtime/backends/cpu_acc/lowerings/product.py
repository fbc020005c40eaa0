"""Cuts a matrix product into tasks that suit the caches."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Activation
from ....graph.sizes import example, is_below, is_symbolic, larger, same, smaller, stays_below
from ...arena import rounded_up
from ..kernels import product as kernels
from ..kernels.epilogue import activate
from ..program import Program
from ..view import View
from ..weights import aligned_zeros, pack_in_panels
from . import split, strassen
from .blocking import level_1_budget, level_2_budget, row_shares
from .product_part import Part

_MAX_DEPTH = 1024
"""Longer rows are multiplied in parts, unless they all fit the cache."""
_SHARED_LINES_BYTES = 64
"""Groups whose channels lie this close are worked through together."""

NO_ACTIVATION = Activation()


def epilogue(program: Program, activation: Activation = NO_ACTIVATION) -> list[Any]:
    """Encode an activation as the table that `kernels.epilogue.Epilogue` reads."""
    parameters = [float(activation.alpha), float(activation.beta)]
    if activation.kind == "clip":
        return [*parameters, None]
    return [-math.inf, math.inf, program.address(activate, kind=activation.kind), *parameters]


def packed_bias(program: Program, name: str, columns: int, groups: int = 1) -> View:
    """A bias as [groups, columns], each group padded to whole panels; zeros if it is absent."""
    width = -(-columns // program.isa.panel) * program.isa.panel

    def pack() -> NDArray[np.float32]:
        bias = aligned_zeros((groups, width))
        bias[:, :columns] = program.value(name).reshape(groups, columns) if name else 0
        return bias

    return program.packed(("bias", groups, columns), [name], pack)


def filter_panels(program: Program, name: str, groups: int = 1) -> NDArray[np.float32]:
    """A convolution's weights as panels of [taps x input channels, output channels], by group."""
    filters = program.value(name)
    by_tap = filters.reshape(groups, len(filters) // groups, filters.shape[1], -1)
    return pack_in_panels(by_tap.transpose(0, 3, 2, 1), program.isa.panel, depth_axes=2)


def packed_filters(program: Program, name: str, groups: int = 1) -> View:
    """The `filter_panels` of a constant, made once."""
    return program.packed(("filters", groups), [name], lambda: filter_panels(program, name, groups))


def multiply(
    program: Program,
    a: View,
    weights: View,
    out: View,
    *,
    batch_rank: int = 0,
    taps: Sequence[int] = (0,),
    bias: View | None = None,
    residual: View | None = None,
    activation: Activation = NO_ACTIVATION,
) -> None:
    """out = activation(a @ weights + bias + residual).

    All operands start with the same `batch_rank` axes. After those, `a`, `out` and `residual`
    have the same axes of rows and a last axis without gaps; `weights` are panels and `bias` is
    packed. A row of `a` is read once at each offset of `taps`.

    Rows so long that few would fit the cache are taken in parts, each added to those before it.
    """
    add_step, size = _method(program, a, taps, weights, out, batch_rank)
    panel_bytes = 4 * program.isa.panel * a.shape[-1] * len(taps)
    parts = (
        [(a, taps)] if size is None else [(x, [tap]) for tap in taps for x in _in_parts(a, size)]
    )
    for left, (part, its_taps) in zip(range(len(parts))[::-1], parts, strict=True):
        ending = epilogue(program, NO_ACTIVATION if left else activation)
        if residual:
            program.may_overwrite(residual, out, a, weights)
        add_step(program, Part(part, its_taps, weights, panel_bytes, bias, residual, out, ending))
        used = 4 * program.isa.panel * part.shape[-1] * len(its_taps)
        weights, bias, residual = weights.strided(weights.shape, weights.strides, used), None, out


def _method(
    program: Program, a: View, taps: Sequence[int], weights: View, out: View, batch_rank: int
) -> tuple[Callable[..., None], int | None]:
    """The function that adds a step, and a step's terms of one tap; None if one step takes all."""
    rows, depth = math.prod(out.shape[batch_rank:-1]), a.shape[-1]
    if same(math.prod(out.shape[:batch_rank]), 1):
        if split.applies(program, a, len(taps), weights, out):
            return split.step, split.part_size(depth, len(taps))
        has_no_taps = len(taps) == 1 and same(taps[0], 0)
        if has_no_taps and (cut := strassen.cut(program, a, weights, out)):
            return partial(strassen.step, how=cut), cut.part
    plain, fresh = partial(_step, batch_rank=batch_rank), _new_values_per_row(a, taps)
    is_short = is_symbolic([fresh]) or fresh <= _MAX_DEPTH
    if is_short or stays_below(rows * fresh * 4, level_2_budget() + 1):
        return plain, None
    if len(taps) > 1:
        return plain, depth
    return plain, rounded_up(-(-depth // -(-depth // _MAX_DEPTH)), 16)


def _in_parts(a: View, size: int) -> list[View]:
    depth = a.shape[-1]
    if same(size, depth):
        return [a]
    return [a.sliced(a.rank - 1, range(depth)[i : i + size]) for i in range(0, depth, size)]


def _new_values_per_row(a: View, taps: Sequence[int]) -> int:
    """About how many values a row reads that the row before it has not."""
    if len(taps) < 2:
        return a.shape[-1]
    return 2 * smaller(a.shape[-1], abs(a.strides[-2]) // 4)


def _step(program: Program, part: Part, batch_rank: int) -> None:
    """Add one call of the product kernel, with blocks of rows sized for the cache."""
    a, taps, weights, panel_bytes, bias, residual, out, _ = part
    isa, batch, depth, columns = program.isa, out.shape[:batch_rank], a.shape[-1], out.shape[-1]
    items, rows = math.prod(batch), math.prod(out.shape[batch_rank:-1])
    panels, terms = -(-columns // isa.panel), depth * len(taps)
    bias = bias or program.zeros(panels * isa.panel).broadcast((*batch, panels * isa.panel))
    operands = a, weights, bias, out, residual or out

    are_close = bool(batch) and 0 < example(a.strides[batch_rank - 1]) <= _SHARED_LINES_BYTES
    together = items if are_close else 1
    row_bytes = 4 * larger(1, _new_values_per_row(a, taps)) * together
    block_rows = _block_rows(program, items, rows, row_bytes, 4 * terms * together, columns)
    each = -(-rows // block_rows) * panels
    if weights.buffer.array is not None:
        used = 4 * isa.panel * terms
        program.announce([weights, panel_bytes, panels, each, items * each, used])
    program.call(
        kernels.product,
        items * each,
        items * (rows + 4) * panels * isa.tile_vectors * (terms + 8) / 2,
        multiply=program.address(kernels.multiply),
        items=program.offsets(batch, *(view.strides[:batch_rank] for view in operands)),
        interleaved=together if example(together) > 1 else 0,
        block_rows=block_rows,
        tap_count=len(taps),
        depth=depth,
        columns=columns,
        bias=bias,
        **part.arguments(program, batch_rank),
        uncached_bytes=items // together * rows * row_bytes
        - program.config.threads * level_2_budget(),
        tasks=items * each,
        threads=program.config.threads,
        following=[None, 0, 1, 1, 0, 0],
    )


def _block_rows(
    program: Program, items: int, rows: int, row_bytes: int, column_bytes: int, columns: int
) -> int:
    """The rows in a block: as many as suit the caches, evenly cut, and shared among the threads."""
    height, weight_bytes = program.isa.tile_rows, column_bytes * columns
    if stays_below(weight_bytes, level_1_budget() * 5 // 3 + 1):
        fitting = level_1_budget() // row_bytes
    elif is_below(weight_bytes, level_2_budget() + 1):
        # The weights cost little to read again, so a block's results stay in the cache too.
        fitting = level_2_budget() // 4 // (row_bytes + 4 * columns)
    else:
        fitting = level_2_budget() // row_bytes
    threads, panels = -(-program.config.threads // example(items)), -(-columns // program.isa.panel)
    shares = row_shares(threads, rows, height, row_bytes + 4 * columns, weight_bytes, panels)
    fitting = larger(2 * height, fitting) * shares
    blocks = shares * larger(1, (rows + fitting // 2) // fitting)
    # Whole tiles would leave some threads with less than their share.
    return rounded_up(-(-rows // blocks), height if shares == 1 else 1)
