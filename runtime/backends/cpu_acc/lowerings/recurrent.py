"""LSTM, GRU and RNN with their default activations: one product for all steps, then the loop."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....graph import Layer, Tensors
from ....graph.quantised import rounds_state
from ....graph.variables import CELL_CLIP
from ...arena import rounded_up
from ..jit import FLOAT32, INT32
from ..kernels import product
from ..kernels.recurrent import recurrence
from ..program import Program
from ..view import View
from ..weights import pack_in_panels
from .product import epilogue, multiply
from .rule import Lowering
from .strided import copy, dense, with_dense_rows

_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_BACKWARDS = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}


def _pad_gates(array: NDArray[Any], size: int, width: int) -> NDArray[Any]:
    """Pad each gate along the last axis with zeros, from `size` to `width`."""
    gates = array.reshape(*array.shape[:-1], -1, size)
    return np.pad(gates, [*[(0, 0)] * array.ndim, (0, width - size)]).reshape(*array.shape[:-1], -1)


def _recurrence(program: Program, layer: Layer) -> None:
    x, gates = with_dense_rows(program, program.view(layer.inputs[0])), _GATES[layer.op]
    (steps, batch, _), (ways, _, size) = x.shape, program.tensors[layer.inputs[2]].dims
    width = rounded_up(size, program.isa.panel)

    def panels(name: str) -> NDArray[Any]:
        return pack_in_panels(_pad_gates(program.value(name).mT, size, width), program.isa.panel)

    def biases() -> NDArray[Any]:
        both = (
            program.value(layer.input(3)) if layer.input(3) else np.zeros(2 * ways * gates * size)
        )
        return _pad_gates(both.reshape(ways, 2, -1).astype(np.float32), size, width)

    w, r = (program.packed(("gates", size), [n], partial(panels, n)) for n in layer.inputs[1:3])
    bias = program.packed(("gate biases", ways, gates, size), [layer.input(3)], biases)
    inputs = View.dense((ways, steps, batch, gates * width), FLOAT32)
    multiply(program, x.broadcast((ways, *x.shape)), w, inputs, batch_rank=1, bias=bias)

    out = View.dense((steps, ways, batch, size), FLOAT32, (0, 2, 1, 3))
    state, memory = (View.dense((ways, batch, size), FLOAT32) for _ in range(2))
    for view, name in ((state, layer.input(5)), (memory, layer.input(6))):
        copy(program, program.view(name) if name else program.scalar(0), view)
    state_bias = bias.sliced(1, range(1, 2))
    by_way = inputs, r, state_bias, state, memory, out.transposed((1, 0, 2, 3))
    directions = _BACKWARDS[layer.attributes.get("direction", "forward")]
    resets_first = layer.op == "GRU" and not layer.attributes.get("linear_before_reset")
    row_bytes = 4 * width * (gates + 1)
    program.need_scratch(batch * row_bytes)
    program.call(
        recurrence,
        ways,
        inputs.size * size / 4,
        multiply=program.address(product.multiply),
        ways=[
            word
            for way, backwards in enumerate(directions)
            for word in (backwards, *(view.sliced(0, range(way, way + 1)) for view in by_way))
        ],
        steps=steps,
        batch=batch,
        size=size,
        gate_bytes=4 * width,
        lengths=dense(program, program.view(layer.input(4))) if layer.input(4) else None,
        state_rows=program.offsets((batch,), (4 * size,)),
        gate_rows=program.offsets((batch,), (row_bytes,)),
        inputs_step=inputs.strides[1],
        out_strides=[out.strides[0], out.strides[2]],
        zeros=program.zeros(2),
        plain=epilogue(program),
        cell_limit=layer.attributes.get(CELL_CLIP, math.inf),
        cell="GRU, reset first" if resets_first else layer.op,
        rounds_state=rounds_state(layer),
    )
    program.may_fail(f"a sequence length is not between 0 and {steps}")
    for name, view in zip(layer.outputs, (out, state, memory), strict=False):
        if name:
            program.bind(name, view)


def _check(layer: Layer, tensors: Tensors) -> str | None:
    get = layer.attributes.get
    ways = len(_BACKWARDS.get(get("direction", "forward"), ()))
    usual = get("activations") in (None, _ACTIVATIONS[layer.op] * ways)
    if not usual or layer.input(7) or any(map(get, ("clip", "input_forget", "layout"))):
        return "it has no kernel for peepholes, clipping, another layout or other activations"
    (_, batch, depth), (_, _, size) = (tensors[layer.inputs[slot]].dims for slot in (0, 2))
    rows, state = _GATES[layer.op] * size, (ways, batch, size)
    shapes = [(ways, rows, depth), (ways, rows, size), (ways, 2 * rows), (batch,), state, state]
    for slot, (name, shape) in enumerate(zip(layer.inputs[1:], shapes, strict=False), 1):
        wanted = shape, INT32 if slot == 4 else FLOAT32
        if name and (tensors[name].dims, tensors[name].dtype) != wanted:
            return f"input {slot} is not {wanted[1]} {shape}"
    return None


LOWERINGS = dict.fromkeys(
    _GATES, Lowering(_recurrence, {FLOAT32, INT32}, (1, 2, 3), _check, many_outputs=True)
)
