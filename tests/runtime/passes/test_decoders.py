"""The blocks of a language model are recognised, and give onnxruntime's results."""

import numpy as np
import pytest

from layertap.runtime import InferenceSession
from tests.support.decoders import TRANSPOSED, TRANSPOSED_FLAT, decoder, step_inputs
from tests.support.guard_pages import guard_pages
from tests.support.networks import (
    assert_close,
    by_onnxruntime,
    floats,
    optimized_layers,
    parsed,
    rows_when_checked,
)

BLOCKS = {"FusedRmsNorm": 2, "FusedRotary": 2, "FusedGroupedAttention": 1, "FusedGate": 1}


@pytest.mark.parametrize("transposed", [TRANSPOSED, TRANSPOSED_FLAT], ids=["plain", "flattened"])
@pytest.mark.parametrize("backends", [["CpuAcc", "CpuRef"], ["CpuRef"]], ids=["fast", "reference"])
def test_a_decoder_s_blocks_are_fused(transposed, backends):
    model = decoder(transposed=transposed)
    ops = [layer.op for layer in optimized_layers(model)]
    assert {op: ops.count(op) for op in BLOCKS} == BLOCKS
    assert "Expand" not in ops
    rows = rows_when_checked(model, step_inputs(3, 5, batch=2), backends)
    assert {row.backend for row in rows} == {backends[0]}


def test_heads_that_are_tiled_are_not_grouped():
    model = decoder(repeat_axis=1)
    assert "FusedGroupedAttention" not in [layer.op for layer in optimized_layers(model)]
    rows_when_checked(model, step_inputs(2, 5), ["CpuAcc", "CpuRef"])


def test_heads_that_are_also_repeated_along_the_batch_are_not_grouped():
    text = """g (float[1,4,3,2] q, float[1,2,3,2] x) => (float[2,4,3,2] y) {
        a = Unsqueeze (x, axis)  b = Expand (a, spread)  k = Reshape (b, joined)
        c = Unsqueeze (x, axis)  d = Expand (c, spread)  v = Reshape (d, joined)
        t = Transpose <perm = [0, 1, 3, 2]> (k)
        s = MatMul (q, t)  p = Softmax (s)  y = MatMul (p, v) }"""
    model = parsed(text, axis=[2], spread=[2, 2, 2, 3, 2], joined=[2, 4, 3, 2])
    assert rows_when_checked(model, {"q": floats(1, 4, 3, 2), "x": floats(1, 2, 3, 2)})


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("size", [6, 16, 144])
def test_any_count_of_new_and_past_tokens_stays_inside_its_buffers(size, at_end):
    model = decoder(size=size)
    with guard_pages(at_end), InferenceSession(model, threads=1) as session:
        for tokens, past, batch in [(1, 0, 1), (7, 0, 1), (1, 7, 1), (1, 8, 2), (4, 29, 3)]:
            feeds = step_inputs(tokens, past, batch, size=size)
            feeds["attention_mask"][-1, : past // 2] = 0
            assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))


def test_a_past_that_is_continued_twice_changes_no_earlier_result():
    with InferenceSession(decoder(), threads=1) as session:
        _, key, value = session.run(None, step_inputs(4, 0))
        feeds = step_inputs(1, 4) | {"past_key": key, "past_value": value}
        first = session.run(None, feeds)
        kept = [x.copy() for x in (key, value, *first)]
        second = session.run(None, feeds | {"input_ids": (feeds["input_ids"] + 1) % 50})
    assert not np.array_equal(first[1], second[1])
    assert all(map(np.array_equal, kept, (key, value, *first)))


@pytest.mark.parametrize(
    "body",
    [
        # the halves are not swapped; the cut is not in the middle; the mean is over another axis
        "a = Slice (x, i0, i4, last)  b = Slice (x, i4, i8, last)  n = Neg (a) ROTATE",
        "b = Slice (x, i0, i2, last)  a = Slice (x, i2, i8, last)  n = Neg (a) ROTATE",
        "s = Mul (x, x) m = ReduceMean (s, i0) e = Add (m, tiny) r = Sqrt (e) d = Div (x, r) "
        "y = Mul (d, w)",
    ],
)
def test_near_misses_are_left_alone(body):
    rotate = "c = Concat <axis = -1> (n, b)  p = Mul (x, w)  q = Mul (c, w)  y = Add (p, q)"
    text = f"g (float[3,8] x) => (float[3,8] y) {{ {body.replace('ROTATE', rotate)} }}"
    numbers = {f"i{i}": [i] for i in (0, 2, 4, 8)}
    model = parsed(text, 18, last=[-1], tiny=1e-5, w=floats(8), **numbers)
    assert not BLOCKS.keys() & {layer.op for layer in optimized_layers(model)}
    rows_when_checked(model, {"x": floats(3, 8)}, ["CpuAcc"])
