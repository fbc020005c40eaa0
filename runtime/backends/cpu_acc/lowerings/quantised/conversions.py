"""QuantizeLinear, DequantizeLinear, and quantising to a range that is measured first."""

import numpy as np

from .....graph import Layer, Tensors
from ...jit import FLOAT32, INT32, Code, Int, Value, kernel, where
from ...kernels.quantised.vector_ops import BYTES, INT16, UINT8, covering, rounded, width_for
from ...program import Program
from ...view import View
from ..elementwise import output_like
from ..rule import FLOATS, Lowering
from ..strided import apply, dense

_STORED = BYTES | {INT16, np.dtype("uint16")}
_PIECE = 8192
"""How many values a task takes the range of."""


def _quantised(x: Value, scale: Value, zero_point: Value) -> Value:
    limits, zero = np.iinfo(zero_point.dtype), zero_point.to(FLOAT32)
    return rounded(x / scale, limits.min - zero, limits.max - zero) + zero_point.to(INT32)


def _dequantised(x: Value, scale: Value, zero_point: Value) -> Value:
    return (x.to(INT32) - zero_point.to(INT32)).to(FLOAT32) * scale


def _along(view: View, axis: int, rank: int) -> View:
    if view.size == 1:
        return view.strided((), ())
    after = rank - 1 - axis % rank
    return view.strided((view.size, *[1] * after), (view.strides[0], *[0] * after))


def _convert(p: Program, layer: Layer) -> None:
    x, axis = p.view(layer.inputs[0]), layer.attributes.get("axis", 1)
    y = output_like(p, layer.outputs[0], [x])
    formula, stored = (_quantised, y) if layer.op == "QuantizeLinear" else (_dequantised, x)
    zero_point = p.view(layer.inputs[2]) if layer.input(2) else p.scalar(0, stored.dtype)
    parameters = (_along(view, axis, x.rank) for view in (p.view(layer.inputs[1]), zero_point))
    apply(p, formula, y, x, *parameters, cycles=0.5)


def _check(layer: Layer, tensors: Tensors) -> str | None:
    x, scale, y = (tensors[name] for name in (*layer.inputs[:2], layer.outputs[0]))
    real, stored = (x, y) if layer.op == "QuantizeLinear" else (y, x)
    known = _STORED if stored is y else _STORED | {INT32}
    if not real.dtype == scale.dtype == FLOAT32 or stored.dtype not in known:
        return f"it has no {layer.op} kernel from {x.dtype} to {y.dtype}"
    axis, rank = layer.attributes.get("axis", 1), len(x.dims)
    along = (x.dims[axis],) if -rank <= axis < rank else None
    fits = all(tensors[name].dims in ((), (1,), along) for name in layer.reads[1:])
    if not fits or layer.attributes.get("block_size") or layer.attributes.get("precision", 0) > 1:
        return "it quantises per tensor or per axis only, in float32"
    return None


def _lower(a: Value, b: Value) -> Value:
    return where(b < a, b, a)


def _higher(a: Value, b: Value) -> Value:
    return where(b > a, b, a)


@kernel
def measure_range(k: Code, x: Int, size: Int, pieces: Int, ranges: Int, *, lanes: int) -> None:
    """A task writes the least and the greatest value of one piece of an item, 0 included."""
    for task in k.tasks():
        item, start = x + task // pieces * size * 4, task % pieces * _PIECE
        low, high = (k.variable(k.constant(0, FLOAT32, lanes)) for _ in range(2))
        for index in covering(k, start, (start + _PIECE).at_most(size), lanes):
            values = k.load(item, FLOAT32, lanes, offset=index * 4)
            low.value, high.value = _lower(low.value, values), _higher(high.value, values)
        k.store(ranges, k.across(low.value, _lower).lane(0), offset=task * 8)
        k.store(ranges, k.across(high.value, _higher).lane(0), offset=task * 8 + 4)


@kernel
def choose_scale(k: Code, ranges: Int, pieces: Int, scales: Int, zero_points: Int) -> None:
    """A task is an item."""
    for item in k.tasks():
        low, high = (k.variable(k.constant(0, FLOAT32)) for _ in range(2))
        for piece in k.range(item * pieces, (item + 1) * pieces):
            low.value = _lower(low.value, k.load(ranges, offset=piece * 8))
            high.value = _higher(high.value, k.load(ranges, offset=piece * 8 + 4))
        scale = where(high.value > low.value, (high.value - low.value) / 255, 1)
        k.store(scales, scale, offset=item * 4)
        zero_point = _quantised(-low.value, scale, k.constant(0, UINT8))
        k.store(zero_points, zero_point.to(UINT8), offset=item)


def _dynamic(p: Program, layer: Layer) -> None:
    x, per_item = p.view(layer.inputs[0]), layer.op == "QuantisedRanges"
    order = [0, *(axis for axis in x.order if axis)] if per_item else x.order
    x, items = dense(p, x, order), x.shape[0] if per_item else 1
    y, size = p.output(layer.outputs[0], order), x.size // items
    scales, zero_points = (p.output(name, dense=True) for name in layer.outputs[1:])
    pieces, lanes = -(-size // _PIECE), width_for(p.isa, size)
    ranges = View.dense((items * pieces, 2), FLOAT32)
    arguments = {"ranges": ranges, "pieces": pieces}
    p.call(measure_range, items * pieces, x.size / 6, x=x, size=size, lanes=lanes, **arguments)
    p.call(choose_scale, items, items * 20, scales=scales, zero_points=zero_points, **arguments)
    parameters = (_along(view, 0, x.rank) for view in (scales, zero_points))
    apply(p, _quantised, y, x, *parameters, cycles=0.5)


LOWERINGS = {
    **dict.fromkeys(
        ("DequantizeLinear", "QuantizeLinear"),
        Lowering(_convert, FLOATS | _STORED | {INT32}, check=_check),
    ),
    **dict.fromkeys(
        ("DynamicQuantizeLinear", "QuantisedRanges"), Lowering(_dynamic, many_outputs=True)
    ),
}
