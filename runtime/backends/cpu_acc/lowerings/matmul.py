"""MatMul, Gemm, and their fused forms with constant weights."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Activation, Layer
from ..jit import FLOAT32
from ..kernels.formulas import weighted_sum
from ..kernels.narrow.dots import BFLOAT16
from ..kernels.packing import pack, pack_panel
from ..program import Program
from ..view import View
from ..weights import aligned_zeros, pack_in_panels
from . import bfloat16, paired
from .product import multiply, packed_bias
from .rule import ALL_BUT_FIRST_INPUT, Lowering
from .strided import apply, with_dense_rows


def _dense_layer(program: Program, layer: Layer) -> None:
    x = with_dense_rows(program, program.view(layer.inputs[0]))
    residual = with_dense_rows(program, program.view(layer.input(3))) if layer.input(3) else None
    name = layer.outputs[0]
    can_round = bfloat16.applies(program, *program.tensors[layer.inputs[1]].dims)
    out = bfloat16.output(program, name) if can_round else program.output(name)
    bias = packed_bias(program, layer.input(2), out.shape[-1])
    activation = Activation.after(layer)
    _times_constants(
        program, x, layer.inputs[1:2], out, bias=bias, residual=residual, activation=activation
    )


def _times_constants(
    program: Program, x: View, names: Sequence[str], out: View, **ending: Any
) -> None:
    """Multiply by constant matrices that are joined side by side."""

    def joined() -> NDArray[np.float32]:
        parts = [program.value(name) for name in names]
        return np.hstack(parts) if parts[1:] else parts[0]

    if bfloat16.applies(program, x.shape[-1], out.shape[-1]):
        bfloat16.multiply(program, x, names, joined, out, **ending)
        return
    shape = 1, x.shape[-1], out.shape[-1]
    panels, scales = paired.packed(
        program, "panels", names, shape, lambda: pack_in_panels(joined(), program.isa.panel)
    )
    if scales:
        paired.multiply(program, x, panels, scales, out, **ending)
    else:
        multiply(program, x, panels, out, **ending)


def _projections(program: Program, layer: Layer) -> None:
    """Lower several products of one input as a single product, of which each output is a view."""
    x = with_dense_rows(program, program.view(layer.inputs[0]))
    biases, widths = layer.inputs[2::2], [program.tensors[n].dims[-1] for n in layer.outputs]
    edges = list(itertools.accumulate(widths, initial=0))

    def joined_bias() -> NDArray[np.float32]:
        bias = aligned_zeros((edges[-1] + program.isa.panel,))
        for name, start, end in zip(biases, edges, edges[1:], strict=False):
            bias[start:end] = program.value(name) if name else 0
        return bias

    rounds = bfloat16.applies(program, x.shape[-1], edges[-1]) and all(
        bfloat16.is_only_read_rounded(program, name) for name in layer.outputs
    )
    out = View.dense((*x.shape[:-1], edges[-1]), BFLOAT16 if rounds else FLOAT32)
    bias = program.packed(("biases", *widths), biases, joined_bias)
    _times_constants(program, x, layer.inputs[1::2], out, bias=bias)
    for name, start, end in zip(layer.outputs, edges, edges[1:], strict=False):
        program.bind(name, out.sliced(out.rank - 1, range(start, end)))


def _pack_at_run_time(program: Program, b: View) -> View:
    """Add a step that packs a right side which is not a constant, and return its panels."""
    *items, depth, columns = b.shape
    width = program.isa.panel
    panels = View.dense((*items, -(-columns // width), depth, width), FLOAT32)
    program.call(
        pack,
        panels.size // (depth * width),
        panels.size,
        pack_panel=program.address(pack_panel),
        target=panels,
        source=b,
        items=program.offsets(b.shape[:-2], b.strides[:-2]),
        depth=depth,
        columns=columns,
        down=b.strides[-2],
        across=b.strides[-1],
    )
    return panels


def batched_product(program: Program, a: View, b: View, out: View, b_name: str) -> None:
    """Add the steps of out = a @ b, broadcast as in numpy. `b` is a view of tensor `b_name`."""
    items, batch, constant = b.shape[:-2], out.shape[:-2], b.buffer.array
    if constant is None or program.tensors[b_name].value is None:
        panels = _pack_at_run_time(program, b)
    else:
        matrices = np.ndarray(b.shape, b.dtype, constant.data, b.offset, b.strides)
        how = "panels", b.shape, b.strides
        panels = program.packed(how, [b_name], lambda: pack_in_panels(matrices, program.isa.panel))
    a = with_dense_rows(program, a).broadcast((*batch, *a.shape[-2:]))
    if items:
        panels = panels.broadcast((*batch, *panels.shape[-3:]))
    multiply(program, a, panels, out, batch_rank=len(batch) if items else 0)


def _with_unit_axis(view: View, axis: int) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape.insert(axis, 1)
    strides.insert(axis, 0)
    return view.strided(shape, strides)


def _matmul(program: Program, layer: Layer) -> None:
    (a, b), out = map(program.view, layer.inputs), program.output(layer.outputs[0])
    if b.rank == 1:
        b, out = _with_unit_axis(b, 1), _with_unit_axis(out, out.rank)
    if a.rank == 1:
        a, out = _with_unit_axis(a, 0), _with_unit_axis(out, out.rank - 1)
    batched_product(program, a, b, out, layer.inputs[1])


def _gemm(program: Program, layer: Layer) -> None:
    get, out = layer.attributes.get, program.output(layer.outputs[0])
    a, b = (
        program.view(name).transposed((1, 0) if get(flag) else (0, 1))
        for name, flag in zip(layer.inputs, ("transA", "transB"), strict=False)
    )
    batched_product(program, a, b, out, layer.inputs[1])
    alpha, beta = get("alpha", 1.0), get("beta", 1.0)
    if layer.input(2) and beta:
        addend = program.view(layer.inputs[2])
        apply(program, weighted_sum, out, out, program.scalar(alpha), addend, program.scalar(beta))
    elif alpha != 1:
        apply(program, operator.mul, out, out, program.scalar(alpha))


LOWERINGS = {
    "FusedMatMul": Lowering(_dense_layer, constants=(1, 2)),
    "FusedProjections": Lowering(_projections, constants=ALL_BUT_FIRST_INPUT, many_outputs=True),
    "MatMul": Lowering(_matmul),
    "Gemm": Lowering(_gemm),
}
