"""QuantizeLinear, DequantizeLinear, and quantising to a range that is measured first."""

import numpy as np

from .....graph import Layer, Tensors
from ...jit import FLOAT32, INT32
from ...kernels.quantised.conversions import (
    RANGE_PIECE,
    choose_scale,
    dequantise,
    measure_range,
    quantise,
)
from ...kernels.quantised.vector_ops import (
    BYTES,
    INT16,
    lanes_for,
)
from ...program import Program
from ...view import View
from ..elementwise import output_like
from ..rule import FLOATS, Lowering
from ..strided import apply, dense

_STORED = BYTES | {INT16, np.dtype("uint16")}


def _along_axis(view: View, axis: int, rank: int) -> View:
    """View per-tensor or per-axis parameters so that they broadcast along `axis`."""
    if view.size == 1:
        return view.strided((), ())
    after = rank - 1 - axis % rank
    return view.strided((view.size, *[1] * after), (view.strides[0], *[0] * after))


def _convert(p: Program, layer: Layer) -> None:
    x, axis = p.view(layer.inputs[0]), layer.attributes.get("axis", 1)
    y = output_like(p, layer.outputs[0], [x])
    formula, stored = (quantise, y) if layer.op == "QuantizeLinear" else (dequantise, x)
    zero_point = p.view(layer.inputs[2]) if layer.input(2) else p.scalar(0, stored.dtype)
    parameters = (_along_axis(view, axis, x.rank) for view in (p.view(layer.inputs[1]), zero_point))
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


def _dynamic_quantise(p: Program, layer: Layer) -> None:
    """Measure the range of the tensor, or of each item of its batch, and quantise to it."""
    x, per_item = p.view(layer.inputs[0]), layer.op == "QuantisedRanges"
    order = [0, *(axis for axis in x.order if axis)] if per_item else x.order
    x, items = dense(p, x, order), x.shape[0] if per_item else 1
    y, size = p.output(layer.outputs[0], order), x.size // items
    scales, zero_points = (p.output(name, dense=True) for name in layer.outputs[1:])
    pieces, lanes = -(-size // RANGE_PIECE), lanes_for(p.isa, size)
    ranges = View.dense((items * pieces, 2), FLOAT32)
    arguments = {"ranges": ranges, "pieces": pieces}
    p.call(measure_range, items * pieces, x.size / 6, x=x, size=size, lanes=lanes, **arguments)
    p.call(choose_scale, items, items * 20, scales=scales, zero_points=zero_points, **arguments)
    parameters = (_along_axis(view, 0, x.rank) for view in (scales, zero_points))
    apply(p, quantise, y, x, *parameters, cycles=0.5)


LOWERINGS = {
    **dict.fromkeys(
        ("DequantizeLinear", "QuantizeLinear"),
        Lowering(_convert, FLOATS | _STORED | {INT32}, check=_check),
    ),
    **dict.fromkeys(
        ("DynamicQuantizeLinear", "QuantisedRanges"), Lowering(_dynamic_quantise, many_outputs=True)
    ),
}
