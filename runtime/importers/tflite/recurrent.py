"""Import rules for the LSTMs, the RNNs and SVDF. Their states are variables.

They compute in float32, whatever the types of their weights and states.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...graph import Tensor
from ...graph.variables import CELL_CLIP
from .node import Node, Rule
from .subgraphs import append_control_flow, close_scope

_TIME_FIRST = (1, 0, 2)
_ABSENT = 99
"""An input slot that no operator has."""
_TANH = 4
_ONNX_ACTIVATIONS = {1: "Relu", _TANH: "Tanh"}

_Step = Callable[..., list[str]]
"""Writes one time step: takes the input and the states, and gives the new states, output first."""


@dataclass(frozen=True)
class _Lstm:
    """The input slots of one direction. Each run of gates is: input, forget, cell, output."""

    weights: int
    """Followed by 4 recurrent weights, 3 peepholes, 4 biases, a projection and its bias."""
    state: int
    """Followed by the cell's state."""
    norms: int = _ABSENT

    @property
    def recurrent(self) -> int:
        return self.weights + 4

    @property
    def peepholes(self) -> int:
        return self.weights + 8

    @property
    def biases(self) -> int:
        return self.weights + 11

    @property
    def projection(self) -> int:
        return self.weights + 15


def _real(node: Node, slot: int, transposed: bool = False) -> str:
    """An operand in float32, or "" if it is left out. A bias of 32 bits has its own scale."""
    if not node.has(slot) or 0 in node.shape(slot):
        return ""
    if node.input(slot).dtype == np.int32:
        return node.dequantised(node.stored(slot), node.input(slot).steps, np.int32)
    return node.real(slot, (1, 0) if transposed else ())


def _cell_limit(node: Node, slots: _Lstm) -> float:
    """The bound on the cell's state, by its option or by its 16 bits; 0 for none."""
    steps = node.input(slots.state + 1).quantization
    bounds = node.option("CellClip"), 32767 * np.max(steps.scale) if steps else 0
    return float(min((bound for bound in bounds if bound > 0), default=0))


def _clipped(node: Node, x: str, limit: float) -> str:
    return node.helper("Clip", x, -limit, limit) if limit > 0 else x


def _lstm_step(node: Node, slots: _Lstm) -> _Step:
    w, r = (
        [_real(node, i + gate, True) for gate in range(4)] for i in (slots.weights, slots.recurrent)
    )
    biases, norms = (
        [_real(node, i + gate) for gate in range(4)] for i in (slots.biases, slots.norms)
    )
    to_input, to_forget, to_output = (_real(node, slots.peepholes + i) for i in range(3))
    projection, shift = _real(node, slots.projection, True), _real(node, slots.projection + 1)
    helper, limit = node.helper, _cell_limit(node, slots)

    def step(x: str, h: str, c: str) -> list[str]:
        def total(gate: int, peephole: str = "", cell: str = c) -> str:
            y = helper("Add", helper("MatMul", x, w[gate]), helper("MatMul", h, r[gate]))
            y = helper("Add", y, helper("Mul", cell, peephole)) if peephole else y
            if norms[gate]:
                return helper("LayerNormalization", y, norms[gate], biases[gate], epsilon=1e-8)
            return helper("Add", y, biases[gate])

        keep = helper("Sigmoid", total(1, to_forget))
        admit = helper("Sigmoid", total(0, to_input)) if w[0] else helper("Sub", 1.0, keep)
        admitted = helper("Mul", admit, node.activated(total(2)))
        cell = _clipped(node, helper("Add", helper("Mul", keep, c), admitted), limit)
        y = helper("Mul", helper("Sigmoid", total(3, to_output, cell)), node.activated(cell))
        if projection:
            y = helper("MatMul", y, projection)
            y = _clipped(node, helper("Add", y, shift) if shift else y, node.option("ProjClip"))
        return [y, cell]

    return step


def _scanned(node: Node, step: _Step, x: str, states: list[str], backwards: bool) -> list[str]:
    """Run `step` along the first axis. Give the outputs of all steps, then the last states."""
    translation = node.translation
    likes, (steps, *item) = [translation.tensors[name] for name in states], node.shape_of(x)
    with translation.in_scope(repeats=True) as scope:
        held = [translation.add_tensor(f"{node.name}.state", like) for like in likes]
        one = translation.add_tensor(f"{node.name}.item", Tensor(tuple(item), likes[0].dtype))
        results = step(one, *held)
        body = close_scope(node, [*held, one], [*results, results[0]])
    likes.append(Tensor((steps, *likes[0].dims), likes[0].dtype))
    ways = {f"scan_{side}_directions": [int(backwards)] for side in ("input", "output")}
    *lasts, y = append_control_flow(
        node, "Scan", [*states, x], likes, [scope], body=body, num_scan_inputs=1, **ways
    )
    return [y, *lasts]


def _on_onnx(
    node: Node, op: str, x: str, weights: list[str], states: list[str], **attributes: object
) -> list[str]:
    """Like `_scanned`, by ONNX's own operator. `weights` are its W, R and first half of B."""
    w, r, bias = (node.helper("Unsqueeze", name, [0]) for name in weights)
    bias = node.helper("Concat", bias, np.zeros(node.shape_of(bias), np.float32), axis=1)
    firsts = [node.helper("Unsqueeze", state, [0]) for state in states]
    attributes["hidden_size"] = node.shape_of(r)[-1]
    inputs = x, w, r, bias, "", *firsts
    y, *lasts = node.append(op, inputs, attributes, 1 + len(states), main=not node.is_named)
    return [node.helper("Squeeze", y, [1]), *(node.helper("Squeeze", x, [0]) for x in lasts)]


def _lstm(node: Node, slots: _Lstm, x: str, backwards: bool) -> str:
    """One direction over a sequence that has time first."""
    states = [node.real(slots.state + i) for i in range(2)]
    extras = slots.peepholes + 1, slots.projection, slots.norms + 1
    if node.option("DiagonalRecurrentTensors"):
        raise NotImplementedError("diagonal recurrent weights")
    if node.option("FusedActivationFunction") != _TANH or any(_real(node, i) for i in extras):
        y, *lasts = _scanned(node, _lstm_step(node, slots), x, states, backwards)
    else:
        weights = [_in_onnx_order(node, i) for i in (slots.weights, slots.recurrent, slots.biases)]
        attributes = {"direction": "reverse" if backwards else "forward"}
        limit = {CELL_CLIP: limit} if (limit := _cell_limit(node, slots)) else {}
        y, *lasts = _on_onnx(node, "LSTM", x, weights, states, **attributes, **limit)
    for slot, state in enumerate(lasts, slots.state):
        node.update(slot, state)
    return y


def _in_onnx_order(node: Node, first: int) -> str:
    """The four gates as one tensor. A coupled input gate is the forget gate of negated weights."""
    admit, keep, cell, emit = (_real(node, first + gate) for gate in range(4))
    return node.helper("Concat", admit or node.helper("Neg", keep), emit, keep, cell, axis=0)


def _rnn_step(node: Node, first: int) -> _Step:
    w, r, bias = _real(node, first, True), _real(node, first + 1, True), _real(node, first + 2)

    def step(x: str, h: str) -> list[str]:
        y = node.helper("Add", node.helper("MatMul", x, w), bias)
        return [node.activated(node.helper("Add", y, node.helper("MatMul", h, r)))]

    return step


def _rnn(node: Node, first: int, x: str, backwards: bool) -> str:
    """One direction. From the slot `first` come its weights, recurrent weights, bias and state."""
    states = [node.real(first + 3)]
    if activation := _ONNX_ACTIVATIONS.get(node.option("FusedActivationFunction")):
        weights = [_real(node, first + i) for i in range(3)]
        attributes = {
            "direction": "reverse" if backwards else "forward",
            "activations": [activation],
        }
        y, last = _on_onnx(node, "RNN", x, weights, states, **attributes)
    else:
        y, last = _scanned(node, _rnn_step(node, first), x, states, backwards)
    node.update(first + 3, last)
    return y


def _sequence(ways: list[Callable[[Node, str, bool], str]], auxiliary: int, node: Node) -> None:
    """Import an operator over a sequence, forwards and perhaps backwards.

    `auxiliary` is the slot of a bidirectional operator's second input.
    """
    if len(ways) > 1 and _real(node, auxiliary + 2):
        raise NotImplementedError("weights for an auxiliary input")
    order = () if node.option("TimeMajor") else _TIME_FIRST
    slots = 0, auxiliary if node.has(auxiliary) else 0  # without weights, it is the second's input
    results = [
        way(node, node.real(slots[backwards], order), bool(backwards))
        for backwards, way in enumerate(ways)
    ]
    if node.option("MergeOutputs"):
        results = [node.helper("Concat", *results, axis=2)]
    for slot, y in enumerate(results):
        y = node.helper("Transpose", y, perm=list(order)) if order else y
        node.set_output(node.quantised(y, slot), slot=slot)


def _lstm_way(slots: _Lstm) -> Callable[[Node, str, bool], str]:
    return lambda node, x, backwards: _lstm(node, slots, x, backwards)


def _rnn_way(first: int) -> Callable[[Node, str, bool], str]:
    return lambda node, x, backwards: _rnn(node, first, x, backwards)


def _one_step(node: Node, step: _Step, slots: range) -> None:
    states = step(node.real(0), *map(node.real, slots))
    node.name_last_layer()
    for slot, state in zip(slots, states, strict=True):
        node.update(slot, state)
    node.set_output(node.quantised(states[0]))


def _lstm_cell(node: Node) -> None:
    if node.option("KernelType"):
        _basic_lstm_cell(node)
    else:
        _one_step(node, _lstm_step(node, _Lstm(1, 18, 20)), range(18, 20))


def _basic_lstm_cell(node: Node) -> None:
    """Import TensorFlow 1's BasicLSTMCell, whose states are plain inputs and outputs."""
    joined = node.helper("Concat", node.real(0), node.real(1), axis=-1)
    sums = node.helper("Add", node.main("MatMul", joined, _real(node, 2, True)), _real(node, 3))
    admit, new, keep, emit = node.append("Split", (sums,), {"axis": -1, "num_outputs": 4}, 4)

    def gated(gate: str, x: str) -> str:
        return node.helper("Mul", node.helper("Sigmoid", gate), x)

    cell = node.helper("Add", gated(admit, node.helper("Tanh", new)), gated(keep, node.real(4)))
    for slot, y in enumerate([gated(emit, node.helper("Tanh", cell)), cell, joined, sums]):
        node.set_output(node.quantised(y, slot), slot=slot)


def _svdf(node: Node) -> None:
    """Import SVDF: each filter weighs its own last few projections of the input."""
    filters, memory, rank = node.size(2, 0), node.size(2, 1), node.option("Rank")
    newest = node.helper("Unsqueeze", node.main("MatMul", node.real(0), _real(node, 1, True)), [2])
    kept = node.helper("Reshape", node.real(4), [0, filters, memory])
    kept = node.helper("Concat", node.helper("Slice", kept, [1], [memory], [2]), newest, axis=2)
    node.update(4, node.helper("Reshape", kept, [0, -1]))
    terms = node.helper("Mul", kept, _real(node, 2))
    y = node.helper("Reshape", terms, [0, filters // rank, rank * memory])
    y = node.helper("ReduceSum", y, [2], keepdims=0)
    node.finish(node.helper("Add", y, bias) if (bias := _real(node, 3)) else y)


RULES: dict[str, Rule] = {
    "LSTM": _lstm_cell,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": partial(_sequence, [_lstm_way(_Lstm(1, 18, 20))], _ABSENT),
    "BIDIRECTIONAL_SEQUENCE_LSTM": partial(
        _sequence, [_lstm_way(_Lstm(1, 35)), _lstm_way(_Lstm(18, 37))], 39
    ),
    "RNN": lambda node: _one_step(node, _rnn_step(node, 1), range(4, 5)),
    "UNIDIRECTIONAL_SEQUENCE_RNN": partial(_sequence, [_rnn_way(1)], _ABSENT),
    "BIDIRECTIONAL_SEQUENCE_RNN": partial(_sequence, [_rnn_way(1), _rnn_way(5)], 9),
    "SVDF": _svdf,
}
