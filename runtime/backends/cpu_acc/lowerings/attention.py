"""Lowers attention to one call of a kernel: for many queries, for a few, or in bfloat16."""

import math
from typing import Any

from ....graph import Layer
from ....graph.sizes import example
from ...arena import rounded_up
from ..kernels.attention import BLOCK_TILES, attention
from ..kernels.decode_attention import decode_attention
from ..kernels.narrow.attention import PADDING_BYTES, bfloat16_attention
from ..kernels.narrow.dots import BFLOAT16, DOTS
from ..kernels.narrow.product import Conversion
from ..kernels.packing import pack_panel
from ..kernels.product import multiply
from ..program import Program
from ..view import View
from . import bfloat16
from .blocking import has_few_queries
from .narrow import row_packer
from .product import epilogue
from .rule import Lowering
from .strided import with_dense_rows


def _attention(program: Program, layer: Layer) -> None:
    q, k, v = map(program.view, layer.inputs[:3])
    q, lanes = with_dense_rows(program, q), program.isa.lanes
    length = k.shape[-1]
    mask = program.view(layer.inputs[3]) if layer.input(3) else program.zeros(length)
    mask = with_dense_rows(program, mask.broadcast((*mask.shape[:-1], length)))
    mask = mask.broadcast((*q.shape[:-1], length))
    # With the heads inside the tokens, the Transpose and Reshape that follow are free.
    name, order = layer.outputs[0], (0, 2, 1, 3) if q.rank == 4 else None
    if in_bfloat16 := bfloat16.attends(program, layer):
        k = with_dense_rows(program, k.transposed((*range(k.rank - 2), -1, -2)))
        v, out = with_dense_rows(program, v), bfloat16.output(program, name, order)
    else:
        out = program.output(name, order)
    if group_size := layer.attributes.get("group_size"):
        q, mask, out = (_in_groups(view, group_size) for view in (q, mask, out))
        k, v = (_shared_by_group(view, group_size) for view in (k, v))
    common = {
        "heads": program.offsets(q.shape[:-2], *(x.strides[:-2] for x in (q, k, v, mask, out))),
        "queries": q.shape[-2],
        "scale": layer.attributes.get("scale", 1.0),
        "hides_below": layer.attributes.get("hides_below", -math.inf),
        "zero_masked_rows": int(layer.attributes.get("zero_masked_rows", False)),
    }
    in_vectors = q.shape[-1] % lanes == 0 and v.shape[-1] % lanes == 0
    in_place = in_vectors and not in_bfloat16 and k.strides[-2] == v.strides[-1] == 4
    if in_bfloat16:
        _in_bfloat16(program, q, k, v, mask, out, common)
    elif in_place and has_few_queries(q.shape[-2], length):
        _few_queries(program, q, k, v, mask, out, common)
    else:
        _many_queries(program, q, k, v, mask, out, common)


def _in_groups(view: View, size: int) -> View:
    """[batch, heads, ...] as [batch, groups, heads of a group, ...]."""
    (batch, heads, *rest), (outer, step, *inner) = view.shape, view.strides
    return view.strided((batch, heads // size, size, *rest), (outer, size * step, step, *inner))


def _shared_by_group(view: View, size: int) -> View:
    """[batch, groups, ...] as [batch, groups, heads of a group, ...], the same for each head."""
    shape, strides = view.shape, view.strides
    return view.strided((*shape[:2], size, *shape[2:]), (*strides[:2], 0, *strides[2:]))


def _few_queries(
    program: Program, q: View, k: View, v: View, mask: View, out: View, common: dict[str, Any]
) -> None:
    lanes, (depth, length), width = program.isa.lanes, k.shape[-2:], v.shape[-1]
    program.need_scratch(4 * (length + lanes))
    program.call(
        decode_attention,
        math.prod(q.shape[:-1]),
        mask.size * (2 + (depth + width) / lanes),
        length=length,
        depth=depth,
        width=width,
        q=[q, q.strides[-2]],
        keys=[k, k.strides[-1]],
        values=[v, v.strides[-2]],
        mask=[mask, mask.strides[-2]],
        out=[out, out.strides[-2]],
        vectors=next(count for count in range(8, 0, -1) if width % (count * lanes) == 0),
        **common,
    )


def _many_queries(
    program: Program, q: View, k: View, v: View, mask: View, out: View, common: dict[str, Any]
) -> None:
    isa, queries, length = program.isa, q.shape[-2], k.shape[-1]
    block_rows = BLOCK_TILES * isa.tile_rows
    row_bytes = rounded_up(4 * length) | 64  # an odd count of lines spreads over the cache
    keys_at = block_rows * row_bytes
    values_at = keys_at + 4 * k.shape[-2] * rounded_up(length, isa.panel)
    program.need_scratch(values_at + 4 * length * rounded_up(v.shape[-1], isa.panel))
    program.call(
        attention,
        math.prod(q.shape[:-2]) * -(-queries // block_rows),
        mask.size * (2 + (q.shape[-1] + v.shape[-1]) / isa.lanes / 2),
        multiply=program.address(multiply),
        pack_panel=program.address(pack_panel),
        head_count=math.prod(q.shape[:-2]),
        q=q,
        q_rows=program.offsets((queries,), q.strides[-2:-1]),
        keys=[k, *k.shape[-2:], *k.strides[-2:], keys_at],
        values=[v, *v.shape[-2:], *v.strides[-2:], values_at],
        mask=mask,
        mask_stride=mask.strides[-2],
        score_rows=program.offsets((block_rows,), (row_bytes,)),
        out=out,
        out_rows=program.offsets((queries,), out.strides[-2:-1]),
        zeros=program.zeros(isa.panel),
        epilogue=epilogue(program),
        **common,
    )


def _in_bfloat16(
    program: Program, q: View, k: View, v: View, mask: View, out: View, common: dict[str, Any]
) -> None:
    """Here `k` has a row for each key. Heads are cut just enough to divide among the threads."""
    name, threads = program.isa.bfloat16_dot or "", program.config.threads
    dot, heads, (length, width) = DOTS[name], math.prod(q.shape[:-2]), v.shape[-2:]
    padded_length, used = rounded_up(length, dot.panel), 0

    def reserve(rows: int, row_bytes: int) -> list[int]:
        nonlocal used
        size = rounded_up(row_bytes, PADDING_BYTES)
        start, stride = used, size | 64  # an odd count of lines spreads over the cache
        used += rows * stride
        return [start, stride, size]

    def packed(x: View, rows: int) -> list[Any]:
        run = x.shape[-1] * (2 if x.dtype == BFLOAT16 else 1)
        conversion: Conversion = "none" if x.dtype == BFLOAT16 else "bfloat16"
        packer = row_packer(program, dot, conversion, run, PADDING_BYTES)
        starts = program.offsets(x.shape[-2:-1], x.strides[-2:-1])
        return [packer, x, starts, run, [0], *reserve(rows, 2 * x.shape[-1])]

    parts = {
        "q": packed(q, dot.rows),
        "keys": packed(k, length),
        "values": packed(v, padded_length),
        "panels": [reserve(padded_length, 2 * x.shape[-1])[0] for x in (k, v)],
        "scores": reserve(dot.rows, 4 * padded_length),
        "weights": reserve(dot.rows, 2 * padded_length),
        "sums": reserve(dot.rows, 4 * rounded_up(width, dot.panel)),
    }
    program.need_scratch(used)
    shares = threads // math.gcd(threads, example(heads))
    program.call(
        bfloat16_attention,
        heads * shares,
        mask.size,
        pack_panel=program.address(pack_panel),
        shares=shares,
        length=length,
        width=width,
        **parts,
        mask=mask,
        mask_stride=mask.strides[-2],
        out=out,
        out_stride=out.strides[-2],
        dot=name,
        rounds=out.dtype == BFLOAT16,
        **common,
    )


LOWERINGS = dict.fromkeys(("FusedAttention", "FusedGroupedAttention"), Lowering(_attention))
