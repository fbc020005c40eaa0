"""Lowers attention: to one kernel, or for very large heads to two products and a softmax."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....graph import Layer, Tensor, Tensors
from ....graph.sizes import example
from ..builder import Builder
from ..devices import Device
from ..launch import Launch
from ..product import Precision
from ..programs import Program, type_macros
from ..views import FLOAT, HALF, View
from .matmul import batched_matmul, swapped
from .reductions import softmax
from .rule import Rule, largest, padded_size

_MAX_HEAD_SIZE = 128
"""The largest head size that the kernels can keep in registers."""
_HEADS_INSIDE = 0, 2, 1, 3
"""A layout of attention's result that makes the usual Transpose and Reshape after it free."""


class _Blocking(NamedTuple):
    """A work-group's size, its number of queries, and how many keys it takes at a time.

    On the tensor cores, `stages` such tiles are in flight, and `slices` warps share each.
    """

    group: int
    queries: int
    keys: int
    stages: int = 1
    slices: int = 1


class _Weighting(NamedTuple):
    """How scores become weights."""

    scale: float
    hides_below: float
    zero_masked_rows: bool


def _attention(builder: Builder, layer: Layer) -> View:
    q, k, v = (x.broadcast((1, *x.shape)[-4:]) for x in map(builder.view, layer.inputs[:3]))
    mask, get = None, layer.attributes.get
    if layer.input(3):
        mask = builder.view_as(layer.inputs[3], FLOAT).broadcast((*q.shape[:3], k.shape[3]))
    scale, hides_below = float(get("scale", 1.0)), float(get("hides_below", -math.inf))
    how = _Weighting(scale, hides_below, bool(get("zero_masked_rows")))
    precision, shape = builder.precision(layer), builder.output_shape(layer)
    out = None
    if max(q.shape[3], v.shape[3]) <= _MAX_HEAD_SIZE:
        horizon = _horizon(
            builder.tensors[layer.inputs[3]] if mask else None, q.shape[2], k.shape[3]
        )
        out = _in_one_launch(builder, precision, q, swapped(k), v, mask, how, horizon)
    out = out or _in_steps(builder, precision, q, k, v, mask, how)
    return builder.reshaped(out.first(3, shape[-1]), shape)


def _horizon(mask: Tensor | None, m: int, n: int) -> int:
    """Return how far past its own index a query can see: less than `n` for a causal mask."""
    if mask is None or mask.value is None or mask.dims[-2:] != (m, n) or m > n:
        return n
    future = ~np.tri(m, n, n - m, np.bool_)
    return n - m if np.isneginf(mask.value[..., future]).all() else n


def _in_one_launch(
    builder: Builder,
    precision: Precision,
    q: View,
    k: View,
    v: View,
    mask: View | None,
    how: _Weighting,
    horizon: int,
) -> View | None:
    """Launch a fused kernel and return its result, or None if none fits the device."""
    (dtype, tensor), lanes = precision, precision.lanes
    result_type = dtype
    if k.dtype == v.dtype == FLOAT:  # converting a whole cache would cost more than it saves
        dtype, lanes = FLOAT, 4
    q = builder.aligned(q, q.dtype if dtype == FLOAT else dtype, lanes)
    k, v = (builder.aligned(view, dtype, lanes) for view in (k, v))
    (outer, heads, m, depth), (n, width) = q.shape, v.shape[2:]
    out = View.ordered((outer, heads, m, width), _HEADS_INSIDE, result_type)
    views, quads = (out, q, k, v, mask), (depth // lanes, width // lanes)
    arguments = (
        *views,
        *(view.strides if view else (0,) * 4 for view in views),
        *(heads, heads // k.shape[1], m, n, horizon, *how),
    )

    def launch(blocking: _Blocking) -> Launch:
        group, queries, keys, stages, slices = blocking
        program = Program.of(
            *("attention_parts", "attention_tensor" if tensor else "attention"),
            GROUP=group,
            QUERIES=queries,
            KEYS=keys,
            STAGES=stages,
            SLICES=slices,
            MASK=0 if mask is None else 1 + bool(m > 1 and mask.strides[2]),
            HALVES=int(dtype == HALF),
            HEAD_QUADS=quads[0],
            VALUE_QUADS=quads[1],
            **type_macros(T=dtype, Q=q.dtype, OUT=out.dtype),
        )
        return Launch(
            program, "attention", outer * heads * -(-m // queries) * group, arguments, group
        )

    if tensor:
        sizes = example(outer * heads), example(m), sum(quads)
        blockings = iter([_tensor_blocking(builder.device, *sizes, dtype == HALF)])
    else:
        blockings = _portable_blockings(builder.device, example(outer * heads * m), *quads)
    return out if builder.launch_first_that_fits(map(launch, blockings)) else None


def _tensor_blocking(device: Device, heads: int, m: int, quads: int, half: bool) -> _Blocking:
    """Choose the blocking for the tensor cores. `quads` is the size of a key plus a value."""
    stages = 2 if quads <= 32 else 1
    if m <= 16 or 2 * heads * -(-m // 64) < device.compute_units:
        return _Blocking(64, 16, 64 if quads <= 16 else 32, stages, slices=2)
    return _Blocking(128, 64 if half or quads > 32 else 128, 32, stages)


def _portable_blockings(device: Device, rows: int, depth: int, width: int) -> Iterator[_Blocking]:
    """Yield those that fit local memory, largest first. `depth` and `width` count quads."""
    for group in (size for size in device.group_sizes if size >= 8):
        for each, keys in ((4, 32), (2, 32), (1, 32), (1, 16)):
            queries = each * group // 8
            quads = (queries + keys) * (depth | 1) + keys * width + queries * ((keys // 4 | 1) + 2)
            fills_device = each == 1 or rows >= queries * device.compute_units
            if fills_device and 16 * quads < device.local_bytes:
                yield _Blocking(group, queries, keys)
                break


def _in_steps(
    builder: Builder,
    precision: Precision,
    q: View,
    k: View,
    v: View,
    mask: View | None,
    how: _Weighting,
) -> View:
    """Compute the scores in memory. Heads that share their keys become more rows of one head."""
    shape, stacked = q.shape[:3], (*k.shape[:2], q.shape[1] // k.shape[1] * q.shape[2])
    # Scores that are not yet scaled could overflow float16.
    wide = Precision(FLOAT, precision.tensor)
    scores = batched_matmul(builder, wide, builder.reshaped(q, (*stacked, q.shape[3])), k)
    weights = softmax(builder, scores.viewed(*shape, k.shape[3]), 3, mask=mask, **how._asdict())
    weights = builder.reshaped(weights, (*stacked, k.shape[3]))
    return batched_matmul(builder, precision, weights, v).viewed(*shape, v.shape[3])


def _largest_temporary(layer: Layer, tensors: Tensors) -> int:
    """Bound the padded operands, and the scores if they will be in memory."""
    q, k, v = (tensors[name].dims for name in layer.inputs[:3])
    scores = (*q[:-1], k[-1] * (max(q[-1], v[-1]) > _MAX_HEAD_SIZE))
    return largest(padded_size(shape, -2, -1) for shape in (q, k, v, scores, (*q[:-1], v[-1])))


RULES = dict.fromkeys(
    ("FusedAttention", "FusedGroupedAttention"), Rule(_attention, temporary=_largest_temporary)
)
