"""Softmax, and the normalisations whose statistics come from the data."""

import math
from collections.abc import Sequence

from ....graph import Layer, Tensors, operands
from ....graph.sizes import Indices
from ..kernels import normalisation as kernels
from ..kernels.formulas import divide_by_norm, local_response_norm
from ..program import Program
from ..view import View
from .elementwise import output_like
from .reduction import reduce
from .rule import Lowering
from .strided import apply, dense, pad_into


def _rows(program: Program, layer: Layer, axes: Sequence[int]) -> tuple[View, View]:
    """The input and the output, both dense and with these axes innermost."""
    x = program.view(layer.inputs[0])
    order = [*(axis for axis in x.order if axis not in axes), *axes]
    return dense(program, x, order), program.output(layer.outputs[0], order, dense=True)


def _axis(layer: Layer, tensors: Tensors) -> int:
    return operands.axis_of(layer.attributes.get("axis", -1), len(tensors[layer.inputs[0]].dims))


def _softmax(program: Program, layer: Layer) -> None:
    axis = _axis(layer, program.tensors)
    x, out = _rows(program, layer, [axis])
    size, logarithm = x.shape[axis], layer.op == "LogSoftmax"
    rows = x.size // size
    program.call(kernels.softmax, rows, 2 * x.size, x=x, out=out, size=size, logarithm=logarithm)


def _layer_norm(program: Program, layer: Layer) -> None:
    axis, rank = _axis(layer, program.tensors), len(program.tensors[layer.inputs[0]].dims)
    x, out = _rows(program, layer, range(axis, rank))
    row = (*[1] * axis, *x.shape[axis:])
    size = math.prod(row)
    scale, bias = (
        dense(program, program.view(name).broadcast(row)) if name else program.zeros(size)
        for name in (layer.inputs[1], layer.input(2))
    )
    program.call(
        kernels.layer_norm,
        x.size // size,
        x.size / 2,
        x=x,
        out=out,
        size=size,
        scale=scale,
        bias=bias,
        epsilon=layer.attributes.get("epsilon", 1e-5),
        centred=layer.op == "LayerNormalization",
    )


def _check_layer_norm(layer: Layer, tensors: Tensors) -> str | None:
    row = tensors[layer.inputs[0]].dims[_axis(layer, tensors) :]
    if any(math.prod(tensors[name].dims[: -len(row)]) != 1 for name in layer.reads[1:]):
        return "its scale or bias differs from row to row"
    return None


def _group_norm(program: Program, layer: Layer) -> None:
    x, scale, bias = (dense(program, program.view(name)) for name in layer.inputs)
    groups = layer.attributes.get("num_groups", x.shape[1])
    program.call(
        kernels.group_norm,
        x.shape[0] * groups,
        x.size / 2,
        x=x,
        out=program.output(layer.outputs[0], dense=True),
        groups=groups,
        members=x.shape[1] // groups,
        pixels=math.prod(x.shape[2:]),
        scale=scale,
        bias=bias,
        epsilon=layer.attributes.get("epsilon", 1e-5),
    )


def _check_group_norm(layer: Layer, tensors: Tensors) -> str | None:
    x, scale, bias = (tensors[name].dims for name in layer.inputs)
    groups = layer.attributes.get("num_groups", 1)
    fits = len(x) > 1 and scale == bias == x[1:2] and groups > 0 and x[1] % groups == 0
    return None if fits else "its scale, bias or groups do not suit the channels"


def _lp_norm(program: Program, layer: Layer) -> None:
    x, kind = program.view(layer.inputs[0]), "L1" if layer.attributes.get("p") == 1 else "L2"
    norms = reduce(program, kind, x, [_axis(layer, program.tensors)])
    apply(program, divide_by_norm, output_like(program, layer.outputs[0], [x]), x, norms)


def _check_lp_norm(layer: Layer, tensors: Tensors) -> str | None:
    return None if layer.attributes.get("p", 2) in (1, 2) else "it takes a p of 1 or 2"


def _local_response(program: Program, layer: Layer) -> None:
    x, get, size = program.view(layer.inputs[0]), layer.attributes.get, layer.attributes["size"]
    channels = x.shape[1]
    wide = View.dense((x.shape[0], channels + size - 1, *x.shape[2:]), x.dtype, x.order)
    pad_into(program, x, (0, (size - 1) // 2, *[0] * (x.rank - 2)), wide)
    numbers = map(program.scalar, (get("alpha", 1e-4) / size, get("beta", 0.75), get("bias", 1.0)))
    window = (wide.sliced(1, Indices(i, channels)) for i in range(size))
    out = output_like(program, layer.outputs[0], [x])
    apply(program, local_response_norm, out, x, *numbers, *window, cycles=4)


def _check_local_response(layer: Layer, tensors: Tensors) -> str | None:
    fits = 1 <= layer.attributes.get("size", 0) <= 15 and len(tensors[layer.inputs[0]].dims) > 1
    return None if fits else "it takes windows of 1 to 15 channels"


_LAYER_NORM = Lowering(_layer_norm, check=_check_layer_norm)
_GROUP_NORM = Lowering(_group_norm, check=_check_group_norm)

LOWERINGS = {
    **dict.fromkeys(("LogSoftmax", "Softmax"), Lowering(_softmax)),
    **dict.fromkeys(("FusedRmsNorm", "LayerNormalization", "RMSNormalization"), _LAYER_NORM),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _GROUP_NORM),
    "LRN": Lowering(_local_response, check=_check_local_response),
    "LpNormalization": Lowering(_lp_norm, check=_check_lp_norm),
}
