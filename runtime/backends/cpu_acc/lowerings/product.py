"""Cuts a matrix product into tasks that suit the caches."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Activation
from ..kernels import product as kernels
from ..kernels.epilogue import activate
from ..program import Program
from ..view import View
from ..weights import aligned_zeros, in_panels

LEVEL_1_BYTES = 12_000
LEVEL_2_BYTES = 200_000
"""How much of the left side a block may have, for it to stay in that cache as panels go by."""

_SHARED_LINES_BYTES = 64

NO_ACTIVATION = Activation()


def epilogue(program: Program, activation: Activation = NO_ACTIVATION) -> list[Any]:
    """The table that `kernels.epilogue.Epilogue` reads."""
    parameters = [float(activation.alpha), float(activation.beta)]
    if activation.kind == "clip":
        return [*parameters, None]
    return [-math.inf, math.inf, program.address(activate, kind=activation.kind), *parameters]


def packed_bias(program: Program, name: str, columns: int, groups: int = 1) -> View:
    """[groups, columns] of a constant, each group filled up to whole panels; zeros if absent."""
    width = -(-columns // program.isa.panel) * program.isa.panel

    def pack() -> NDArray[np.float32]:
        bias = aligned_zeros((groups, width))
        bias[:, :columns] = program.value(name).reshape(groups, columns) if name else 0
        return bias

    return program.packed(("bias", groups, columns), [name], pack)


def packed_filters(program: Program, name: str, groups: int = 1) -> View:
    """A convolution's weights as panels of [taps x input channels, output channels], by group."""

    def pack() -> NDArray[np.float32]:
        filters = program.value(name)
        by_tap = filters.reshape(groups, len(filters) // groups, filters.shape[1], -1)
        return in_panels(by_tap.transpose(0, 3, 2, 1), program.isa.panel, depth_axes=2)

    return program.packed(("filters", groups), [name], pack)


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
    """
    isa, batch, depth, columns = program.isa, out.shape[:batch_rank], a.shape[-1], out.shape[-1]
    items, rows = math.prod(batch), math.prod(out.shape[batch_rank:-1])
    panels = -(-columns // isa.panel)
    bias = bias or program.zeros(panels * isa.panel).broadcast((*batch, panels * isa.panel))
    operands = a, weights, bias, out, residual or out
    a_rows, out_rows, residual_rows = (
        program.offsets(view.shape[batch_rank:-1], view.strides[batch_rank:-1])
        for view in (a, out, residual or out)
    )
    terms = depth * len(taps)
    interleaved = items if batch and 0 < a.strides[batch_rank - 1] <= _SHARED_LINES_BYTES else 0
    fresh = depth * min(len(taps), 2) * (interleaved or 1)
    block_rows = _block_rows(program, rows, items * panels, terms, fresh, columns * (interleaved or 1))
    program.call(
        kernels.product,
        items * -(-rows // block_rows) * panels,
        items * (rows + 4) * panels * isa.tile_vectors * (terms + 8) / 2,
        multiply=program.address(kernels.multiply),
        items=program.offsets(batch, *(view.strides[:batch_rank] for view in operands)),
        interleaved=interleaved,
        row_count=rows,
        block_rows=block_rows,
        a=a,
        a_rows=a_rows,
        taps=list(taps),
        tap_count=len(taps),
        depth=depth,
        weights=weights,
        columns=columns,
        bias=bias,
        out=out,
        out_rows=out_rows,
        residual=residual,
        residual_rows=residual_rows,
        epilogue=epilogue(program, activation),
    )


def _block_rows(
    program: Program, rows: int, tasks_a_block: int, terms: int, fresh: int, columns: int
) -> int:
    """`fresh` is how many values a row reads that the row before it has not."""
    height, threads = program.isa.tile_rows, program.tuning.threads
    budget = LEVEL_1_BYTES if terms * columns * 4 <= 20_000 else LEVEL_2_BYTES
    tiles = -(-rows // height)
    blocks = -(-tiles // max(2, budget // (4 * height * max(1, fresh))))
    if threads > 1:
        blocks = max(blocks, -(-4 * threads // tasks_a_block))
    return -(-tiles // blocks) * height
