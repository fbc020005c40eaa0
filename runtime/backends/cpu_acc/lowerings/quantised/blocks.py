"""Lowers QuantisedBlockMatMul: packs the weights at their own width, and picks a kernel."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .....graph import Activation, Layer, Tensors
from ....arena import rounded_up
from ...kernels.product import multiply
from ...kernels.quantised.blocks import Operands, few_rows_by_blocks, many_rows_by_blocks
from ...program import Program
from ...weights import pack_in_panels
from ..blocking import level_2_budget
from ..product import epilogue, packed_bias
from ..rule import Lowering
from ..strided import by_row, with_dense_rows

_FEW_ROWS = 2
"""More rows than this share one unpacking of each panel."""
_MIN_BLOCK_ROWS = 64
"""Unpacking a panel costs about as much as multiplying three rows by it."""


def _bits(stored: NDArray[Any]) -> int:
    return 4 if stored.dtype.name.endswith("4") else 8


def _packed(program: Program, layer: Layer) -> NDArray[np.uint32]:
    """The weights in the layout that `kernels.quantised.blocks` describes."""
    stored, scales = program.value(layer.inputs[1]), program.value(layer.inputs[2])
    (depth, columns), size, bits = stored.shape, layer.attributes["block_size"], _bits(stored)
    # Flipping the sign bit adds half the range, which makes a signed value unsigned.
    half = 0 if stored.dtype.name.startswith("u") else 1 << (bits - 1)
    values = np.zeros((columns, len(scales) * size), np.uint8)
    values[:, :depth] = (stored.view(np.uint8).T ^ half) & ((1 << bits) - 1)
    if bits == 4:
        values = values[:, ::2] | (values[:, 1::2] << 4)
    words = values.view("<u4").T.reshape(len(scales), -1, columns)
    zeros = program.value(layer.inputs[3]).astype(np.float32) if layer.input(3) else 0
    heads = np.stack([scales, -(zeros + half) * scales], axis=1).view(np.uint32)
    return pack_in_panels(np.concatenate([heads, words], axis=1), program.isa.panel, depth_axes=2)


def _block_product(program: Program, layer: Layer) -> None:
    x, isa = with_dense_rows(program, program.view(layer.inputs[0])), program.isa
    residual = with_dense_rows(program, program.view(layer.input(5))) if layer.input(5) else None
    out, size = program.output(layer.outputs[0]), layer.attributes["block_size"]
    weights = program.packed(("blocks", size), layer.inputs[1:4], lambda: _packed(program, layer))
    rows, (depth, columns) = math.prod(out.shape[:-1]), program.tensors[layer.inputs[1]].dims
    panels, padded = weights.shape[0], rounded_up(depth, size)

    operands = Operands._make(
        [
            *(word for view in (x, out, residual) for word in by_row(program, view)),
            *(rows, depth, columns, size, weights, weights.strides[0]),
            packed_bias(program, layer.input(4), columns),
            epilogue(program, Activation.after(layer)),
        ]
    )
    arguments = {"operands": list(operands), "bits": _bits(program.value(layer.inputs[1]))}
    vectors = panels * isa.tile_vectors * depth
    if rows <= _FEW_ROWS:
        program.need_scratch(_FEW_ROWS * 4 * (padded + padded // size))
        program.call(few_rows_by_blocks, panels, rows * vectors, **arguments)
        return
    block_rows = rounded_up(max(_MIN_BLOCK_ROWS, level_2_budget() // (4 * depth)), isa.tile_rows)
    program.need_scratch(4 * isa.panel * padded)
    program.call(
        many_rows_by_blocks,
        -(-rows // block_rows) * panels,
        (rows + 4) * vectors / 2,
        multiply=program.address(multiply),
        block_rows=block_rows,
        taps=[0],
        **arguments,
    )


def _check(layer: Layer, tensors: Tensors) -> str | None:
    size = layer.attributes["block_size"]
    fits = size % 8 == 0 and size <= max(256, 2 * tensors[layer.inputs[1]].dims[0])
    return None if fits else f"it has no kernel for blocks of {size}"


LOWERINGS = {"QuantisedBlockMatMul": Lowering(_block_product, constants=(1, 2, 3, 4), check=_check)}
