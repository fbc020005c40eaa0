"""The part of an LSTM, a GRU or a plain RNN that has to go step by step."""

from typing import Literal

from ..jit import FLOAT32, INT32, Code, Float, Int, Span, Value, Words, flushing_kernel, fma, where
from .maths import sigmoid, tanh

Cell = Literal["LSTM", "GRU", "GRU, reset first", "RNN"]


@flushing_kernel
def recurrence(
    k: Code,
    multiply: Int,
    ways: Words,
    steps: Int,
    batch: Int,
    size: Int,
    gate_bytes: Int,
    lengths: Int,
    state_rows: Words,
    gate_rows: Words,
    inputs_step: Int,
    out_strides: Words,
    zeros: Int,
    plain: Words,
    cell_limit: Float,
    *,
    cell: Cell,
    rounds_state: bool,
) -> None:
    """Run a recurrent cell over all time steps.

    A task is a direction: [runs backwards, inputs, weights, bias, state, memory, output].

    Its inputs are x @ W for all steps. Those, its weights and its bias have each gate filled up to
    `gate_bytes`, a whole number of panels. The scratch takes one step's state @ weights, and one
    gate more. `lengths` is 0, or an int32 for each sequence.
    """
    count, width = {"LSTM": 4, "RNN": 1}.get(cell, 3), k.isa.panel
    for task in k.tasks():
        backwards, inputs, weights, bias, state, memory, out = (
            ways[7 * task + i] for i in range(7)
        )
        way = weights, bias

        def times(a: Value, rows: Words, gates: range, way: tuple[Value, Value] = way) -> None:
            for offset in k.range(gates.start * gate_bytes, gates.stop * gate_bytes, 4 * width):
                panel = way[0] + offset * size
                k.call(
                    multiply,
                    *(batch, a, rows, zeros, 1, size, panel, panel + size * (4 * width), width),
                    *(
                        way[1] + offset,
                        k.scratch + offset,
                        gate_rows,
                        0,
                        0,
                        plain,
                        0,
                        size * (4 * width),
                    ),
                )

        for step in k.range(0, steps):
            time = where(backwards.equals(0), step, steps - 1 - step)
            given = inputs + time * inputs_step
            if rounds_state:
                spare = k.scratch + count * gate_bytes
                _round_state(k, (state, state_rows), (spare, gate_rows), batch, size)
                times(spare, gate_rows, range(count))
            else:
                times(state, state_rows, range(2 if cell == "GRU, reset first" else count))
            if cell == "GRU, reset first":
                for i in k.range(0, batch):
                    sums, own = k.scratch + gate_rows[i], given + i * count * gate_bytes
                    for span in k.spans(size):
                        reset = sigmoid(span.load(sums + gate_bytes) + span.load(own + gate_bytes))
                        span.store(sums + 3 * gate_bytes, reset * span.load(state + state_rows[i]))
                times(k.scratch + 3 * gate_bytes, gate_rows, range(2, 3))
            for i in k.range(0, batch):
                length = k.variable(steps)
                with k.when(lengths.differs(0)):
                    length.value = k.load(lengths + 4 * i, INT32).to(steps.dtype)
                    k.fail_if((length.value < 0) | (length.value > steps))
                is_live = time < length.value
                target = out + time * out_strides[0] + i * out_strides[1]
                rows = given + i * count * gate_bytes, k.scratch + gate_rows[i]
                for span in k.spans(size):
                    mine, theirs = (
                        [span.load(row + g * gate_bytes) for g in range(count)] for row in rows
                    )
                    old = span.load(state + state_rows[i])
                    place = memory + state_rows[i]
                    new = _cell(cell, span, mine, theirs, old, place, cell_limit, is_live)
                    span.store(state + state_rows[i], where(is_live, new, old))
                    span.store(target, where(is_live, new, 0))


def _round_state(
    k: Code, source: tuple[Value, Words], target: tuple[Value, Words], batch: Value, size: Value
) -> None:
    """Copy rows, rounded to the values that DynamicQuantizeLinear would stand for."""
    low, high = (k.variable(k.constant(0, FLOAT32, k.isa.lanes)) for _ in range(2))
    for i in k.range(0, batch):
        for span in k.spans(size):
            x = span.load(source[0] + source[1][i])
            low.value, high.value = low.value.at_most(x), high.value.at_least(x)
    least = k.reduce_lanes(low.value, Value.at_most)
    width = k.reduce_lanes(high.value, Value.at_least) - least
    scale = where(width > 0, width / 255, 1)
    zero = (-least / scale).intrinsic("rint")
    for i in k.range(0, batch):
        for span in k.spans(size):
            steps = (span.load(source[0] + source[1][i]) / scale).intrinsic("rint")
            span.store(target[0] + target[1][i], steps.clip(-zero, 255 - zero) * scale)


def _cell(
    cell: Cell,
    span: Span,
    own: list[Value],
    sums: list[Value],
    state: Value,
    memory: Value,
    limit: Value,
    is_live: Value,
) -> Value:
    """The next state, from the gates in ONNX's order: the input's part and the state's."""
    gates = [x + y for x, y in zip(own, sums, strict=True)]
    if cell == "RNN":
        return tanh(gates[0])
    if cell == "LSTM":
        old = span.load(memory)
        kept = fma(sigmoid(gates[2]), old, sigmoid(gates[0]) * tanh(gates[3]))
        kept = where(kept > limit, limit, where(kept < -limit, -limit, kept))
        span.store(memory, where(is_live, kept, old))
        return sigmoid(gates[1]) * tanh(kept)
    candidate = tanh(fma(sigmoid(gates[1]), sums[2], own[2]) if cell == "GRU" else gates[2])
    return fma(sigmoid(gates[0]), state - candidate, candidate)
