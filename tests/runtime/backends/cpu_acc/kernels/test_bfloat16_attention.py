"""Attention with `fast_math`, on each instruction for bfloat16: real here, or else emulated."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_acc.kernels.narrow.attention import bfloat16_attention
from layertap.runtime.backends.cpu_acc.lowerings import bfloat16
from layertap.runtime.backends.cpu_acc.program import Program
from tests.support.decoders import decoder, step_inputs
from tests.support.guard_pages import guard_pages
from tests.support.networks import assert_close, by_onnxruntime, floats, parsed

pytestmark = pytest.mark.parametrize("name", ["amx", "avx512_bf16"])

ENCODER = """g (float[b,t,48] x) => (float[b,t,48] y) {
    q1 = MatMul (x, wq)  q2 = Reshape (q1, split)  q = Transpose <perm = [0,2,1,3]> (q2)
    k1 = MatMul (x, wk)  k2 = Reshape (k1, split)  k = Transpose <perm = [0,2,3,1]> (k2)
    v1 = MatMul (x, wv)  v2 = Reshape (v1, split)  v = Transpose <perm = [0,2,1,3]> (v2)
    s = MatMul (q, k)  p = Softmax (s)  h = MatMul (p, v)
    h1 = Transpose <perm = [0,2,1,3]> (h)  h2 = Reshape (h1, join)  y = MatMul (h2, wy) }"""


@contextmanager
def fast_session(model, name, threads=1, at_end=True):
    """Yields the session, and the arguments of each step of the kernel that has been planned."""
    steps, call = [], Program.call

    def noting_call(program, kernel, *fixed, **arguments):
        steps.extend([arguments] * (kernel is bfloat16_attention))
        call(program, kernel, *fixed, **arguments)

    options = {"CpuAcc": {"instruction_set": name, "fast_math": True}}
    with (
        patch.object(Program, "call", noting_call),
        guard_pages(at_end),
        InferenceSession(model, threads=threads, backend_options=options) as session,
    ):
        yield session, steps


@pytest.mark.parametrize(("depth", "width", "threads"), [(64, 64, 1), (3, 70, 2), (40, 1, 6)])
def test_any_count_of_queries_and_keys(name, depth, width, threads):
    text = f"""g (float[3,m,{depth}] q, float[3,{depth},n] k, float[3,n,{width}] v, float[m,n] mask)
        => (float[] y) {{ s = MatMul (q, k)  t = Mul (s, scale)  u = Add (t, mask)
        p = Softmax (u)  y = MatMul (p, v) }}"""
    model = parsed(text, scale=np.float32(depth**-0.5))
    with fast_session(model, name, threads, at_end=threads != 2) as (session, steps):
        for m, n in [(5, 1), (16, 33), (17, 32), (49, 7), (70, 97)]:
            shapes = {"q": (3, m, depth), "k": (3, depth, n), "v": (3, n, width), "mask": (m, n)}
            feed = {key: floats(*shape, seed=ord(key[0])) for key, shape in shapes.items()}
            feed["mask"][:, 1::3] = -np.inf
            feed["q"][1, 2, 0] = np.nan  # which must reach its own row, and no other
            assert_close(session.run(None, feed), by_onnxruntime(model, feed), 0.02)
    assert steps


def test_tensors_around_attention_are_stored_rounded_with_the_same_result(name):
    weights = {f"w{x}": floats(48, 48, seed=ord(x)) / 9 for x in "qkvy"}
    model = parsed(ENCODER, split=[0, 0, 3, 16], join=[0, 0, 48], **weights)
    feed, found = {"x": floats(2, 37, 48)}, []
    for rounds in (True, False):
        decide = bfloat16.is_only_read_rounded if rounds else lambda *_: False
        with (
            patch.object(bfloat16, "is_only_read_rounded", decide),
            fast_session(model, name, threads=2) as (session, steps),
        ):
            found += session.run(None, feed)
        views = [x for step in steps for x in (step["out"], step["keys"][1])]
        assert {view.dtype.itemsize for view in views} == {2 if rounds else 4}
    np.testing.assert_array_equal(*found)
    assert_close(found[:1], by_onnxruntime(model, feed), 0.02)


def test_a_decoder_with_grouped_heads_and_a_past(name):
    model = decoder()
    with fast_session(model, name) as (session, steps):
        for tokens, past in [(19, 0), (7, 30), (1, 30)]:
            feed = step_inputs(tokens, past, batch=2)
            feed["attention_mask"][-1, : past // 2] = 0
            assert_close(session.run(None, feed), by_onnxruntime(model, feed), 0.02)
    assert steps


def test_a_query_that_may_see_no_key_gives_zeros(name):
    text = """g (float[1,2,6,6] q, float[1,2,6,6] k, float[1,2,6,6] v) => (float[] y) {
        s = MatMul (q, k)  m = Add (s, blind)  u = Softmax (m)
        bad = IsNaN (u)  p = Where (bad, zero, u)  y = MatMul (p, v) }"""
    model = parsed(text, blind=np.where(np.tri(6, k=-1), 0, -np.inf).astype("f4"), zero=0.0)
    with fast_session(model, name) as (session, steps):
        (y,) = session.run(None, {x: floats(1, 2, 6, 6, seed=ord(x)) for x in "qkv"})
    assert steps
    assert not y[:, :, 0].any() and y[:, :, 1:].all() and np.isfinite(y).all()
