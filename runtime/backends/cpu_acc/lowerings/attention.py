"""Lowers FusedAttention to one call of the attention kernel."""

import math

from ....graph import Layer
from ...arena import rounded_up
from ..kernels.attention import attention
from ..kernels.product import multiply
from ..program import Program
from .product import epilogue
from .rule import Lowering
from .strided import with_dense_rows

_BLOCK_TILES = 4


def _attention(program: Program, layer: Layer) -> None:
    q, k, v = map(program.view, layer.inputs[:3])
    q, isa = with_dense_rows(program, q), program.isa
    heads, queries, length = q.shape[:-2], q.shape[-2], k.shape[-1]
    mask = program.view(layer.inputs[3]) if layer.input(3) else program.zeros(length)
    mask = with_dense_rows(program, mask.broadcast((*mask.shape[:-1], length)))
    mask = mask.broadcast((*heads, queries, length))
    # With the heads inside the tokens, the Transpose and Reshape that follow are free.
    out = program.output(layer.outputs[0], (0, 2, 1, 3) if q.rank == 4 else None)

    block_rows = _BLOCK_TILES * isa.tile_rows
    row_bytes = rounded_up(4 * length) | 64  # an odd count of lines spreads over the cache
    keys_at = block_rows * row_bytes
    values_at = keys_at + 4 * k.shape[-2] * rounded_up(length, isa.panel)
    program.need_scratch(values_at + 4 * length * rounded_up(v.shape[-1], isa.panel))
    program.call(
        attention,
        math.prod(heads) * -(-queries // block_rows),
        mask.size * (2 + (q.shape[-1] + v.shape[-1]) / isa.lanes / 2),
        multiply=program.address(multiply),
        heads=program.offsets(heads, *(view.strides[:-2] for view in (q, k, v, mask, out))),
        queries=queries,
        block_rows=block_rows,
        q=q,
        q_rows=program.offsets((queries,), q.strides[-2:-1]),
        keys=[k, *k.shape[-2:], *k.strides[-2:], keys_at],
        values=[v, *v.shape[-2:], *v.strides[-2:], values_at],
        mask=mask,
        mask_stride=mask.strides[-2],
        scale=layer.attributes.get("scale", 1.0),
        hides_below=layer.attributes.get("hides_below", -math.inf),
        zero_masked_rows=int(layer.attributes.get("zero_masked_rows", False)),
        score_rows=program.offsets((block_rows,), (row_bytes,)),
        out=out,
        out_rows=program.offsets((queries,), out.strides[-2:-1]),
        zeros=program.zeros(isa.panel),
        epilogue=epilogue(program),
    )


LOWERINGS = {"FusedAttention": Lowering(_attention)}
