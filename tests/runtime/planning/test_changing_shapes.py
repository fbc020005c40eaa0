"""Whole networks take seeded sequences of sizes, on both sides of each guard and each capacity."""

import gc
import threading
import tracemalloc
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest

from layertap.errors import InputError
from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession
from layertap.runtime.backends import BackendSettings, resizable
from layertap.runtime.backends.cpu_ref import CpuRef
from tests.support import decoders
from tests.support.changing_sizes import plans_made
from tests.support.guard_pages import guard_pages, guarded
from tests.support.networks import assert_close, by_onnxruntime, floats, parsed


def encoder():
    text = """g (int64[batch,length] ids) => (float[?,?,32] y) {
        size = Shape <start = 1> (ids)  places = Slice (table, zero, size)
        words = Gather (table, ids)  x = Add (words, places)  p = MatMul (x, w)
        h = Reshape (p, heads)
        q = Transpose <perm = [0,2,1,3]> (h)  k = Transpose <perm = [0,2,3,1]> (h)
        s = MatMul (q, k)  z = Mul (s, small)  a = Softmax (z)  c = MatMul (a, q)
        t = Transpose <perm = [0,2,1,3]> (c)  j = Reshape (t, joined)  r = Add (j, x)
        y = LayerNormalization (r, gain) }"""
    weights = {"table": floats(200, 32), "w": floats(32, 32) / 6, "gain": floats(32)}
    model = parsed(text, zero=[0], heads=[0, 0, 2, 16], joined=[0, 0, 32], small=0.25, **weights)

    def feed(batch, length):
        return {"ids": np.arange(batch * length).reshape(batch, length) % 200}

    return model, feed, [(1, 5), (1, 120)]


def decoder():
    return decoders.decoder(), decoders.step_inputs, [(1, 40), (0, 150), (1, 4)]


def u_net():
    text = """g (float[batch,3,height,width] x) => (float[?,?,?,?] y) {
        a = Conv <pads = [1,1,1,1]> (x, first)  r = Relu (a)
        p = MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]> (r)
        d = Conv <group = 16, pads = [1,1,1,1]> (p, depthwise)  size = Shape (r)
        u = Resize <mode = "linear"> (d, "", "", size)  c = Concat <axis = 1> (r, u)
        y = Conv <pads = [1,1,1,1]> (c, last) }"""
    weights = floats(16, 3, 3, 3), floats(16, 1, 3, 3), floats(16, 32, 3, 3)
    model = parsed(text, **dict(zip(("first", "depthwise", "last"), weights, strict=True)))
    return model, lambda n, *plane: {"x": floats(n, 3, *plane)}, [(0, 4), (1, 50), (1, 50)]


@contextmanager
def guarded_arenas():
    """Calls stay native. Arenas start small, so that they often grow, and end at a guard page."""
    with (
        patch.object(resizable, "_LEAST_ROOM", 64),
        patch.object(BackendSettings, "allocate", lambda _, size: guarded(size, at_end=True)),
    ):
        yield


def turning_points(plans, feed, sizes, axis, span):
    """The sizes along one axis on both sides of each change in a guard or in the room needed."""

    def state(size):
        shapes = tuple(x.shape for x in feed(*sizes[:axis], size, *sizes[axis + 1 :]).values())
        for index, plan in enumerate(plans):
            if plan.sizes and plan.sizes.admits(shapes, registers := plan.sizes.new_registers()):
                return index, [*map(resizable.room_for, registers[plan.working_registers])]
        return None

    states = {size: state(size) for size in range(*span)}
    return [n + side for n in range(*span)[:-1] if states[n] != states[n + 1] for side in (0, 1)]


@pytest.mark.parametrize("network", [encoder, decoder, u_net])
@pytest.mark.parametrize(
    ("memory", "threads"),
    [(guarded_arenas, 1), (partial(guard_pages, True), 2), (partial(guard_pages, False), 1)],
    ids=["arenas", "ends", "starts"],
)
def test_every_size_gives_onnxruntimes_result(network, memory, threads):
    (model, feed, spans), rng = network(), np.random.default_rng(threads)
    peer, sizes = onnxruntime.InferenceSession(model.SerializeToString()), [3] * len(spans)
    with memory(), plans_made() as plans, InferenceSession(model, threads=threads) as session:
        for _ in range(20):
            axis = rng.integers(len(spans))
            turns = turning_points(plans, feed, sizes, axis, spans[axis])
            pairs = np.reshape(turns, (-1, 2))[rng.permutation(len(turns) // 2)[:1]]
            for size in [spans[axis][0], *pairs.flat, rng.integers(*spans[axis])]:
                sizes[axis] = size
                given = feed(*sizes)
                assert_close(session.run(None, given), peer.run(None, given))
    assert len(plans) <= 36


def built_decoder():
    """As onnxruntime's model builder writes one: a head's size is free in the past."""
    text = """g (float[batch,n,32] x, int64[batch,total] attention_mask,
                 float[batch,2,past,head] past_key, float[batch,2,past,head] past_value)
            => (float[?,?,?] y, float[batch,2,total,head] k, float[batch,2,total,head] v) {
        sums = ReduceSum <keepdims = 0> (attention_mask, axes)  ends = Sub (sums, one)
        last = Cast <to = 6> (ends)  shape = Shape (attention_mask)  whole = Gather (shape, one)
        total = Cast <to = 6> (whole)
        y, k, v = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 2>
            (x, x, x, past_key, past_value, last, total) }"""
    model = parsed(text, axes=[1], one=np.int64(1))
    model.opset_import.add(domain="com.microsoft", version=1)

    def feed(tokens, past):
        given = decoders.step_inputs(tokens, past)
        kept = "attention_mask", "past_key", "past_value"
        return {"x": floats(1, tokens, 32), **{name: given[name] for name in kept}}

    return model, feed, None


@pytest.mark.parametrize(
    ("network", "sizes"),
    [(encoder, [(1, 9), (1, 150)]), (decoder, [(9, 0), (1, 9)]), (built_decoder, [(9, 0), (1, 9)])],
)
def test_the_first_requests_need_no_planning(network, sizes):
    model, feed, _ = network()
    with InferenceSession(model, threads=1) as session, plans_made() as plans:
        for each in sizes:
            session.run(None, feed(*each))
    assert not plans


@pytest.mark.parametrize("scale", [0.6, 0.7, 0.75, 1.3, 1 / 3, 1 / 300, 2.3, 300])
def test_one_plan_rounds_a_scaled_size_as_float32_does(scale):
    text = 'g (float[1,n] x) => (float[?,?] y) { y = Resize (x, "", scales) }'
    model, rng = parsed(text, scales=np.float32([1, scale])), np.random.default_rng(0)
    peer, least = onnxruntime.InferenceSession(model.SerializeToString()), int(2 / scale) + 2
    large = rng.integers(1, int(2000 / max(scale, 1)), 40) * 300
    with InferenceSession(model, threads=1) as session, plans_made() as plans:
        for size in [*range(least, least + 1000), *(large + least // 300 * 300)]:
            feed = {"x": np.zeros((1, size), np.float32)}
            assert session.run(None, feed)[0].shape == peer.run(None, feed)[0].shape
    assert len(plans) <= 4


def test_a_size_that_the_model_cannot_take_is_refused_and_costs_no_symbols():
    model, feed, _ = encoder()
    with InferenceSession(model, threads=1) as session, plans_made() as plans:
        with pytest.raises(InputError, match=r"cannot run on ids \[1, 201\]"):
            session.run(None, feed(1, 201))
        for length in range(20, 30):
            session.run(None, feed(2, length))
    assert [bool(plan.sizes) for plan in plans] == [True]


def mixed():
    """Tan is not CpuAcc's. The shape arithmetic around it joins a compiled subgraph."""
    text = """g (float[n,m] x) => (float[?,?] y) {
        r = Relu (x)  t = Tan (r)  size = Shape (t)  turned = Gather (size, swap)  u = Tan (t)
        v = Reshape (u, turned)  at = NonZero (r)  f = Cast <to = 1> (at)  top = ReduceSum (f)
        y = Add (v, top) }"""
    return parsed(text, swap=[1, 0]), [{"x": floats(n, 41 - n) / 5} for n in range(2, 40)]


def test_layers_on_onnxruntime_need_no_plan_for_each_shape():
    (model, feeds), backends = mixed(), ["CpuAcc", "OnnxRuntime", "CpuRef"]
    with plans_made() as plans, InferenceSession(model, backends=backends, threads=1) as session:
        for feed in feeds:
            assert_close(session.run(None, feed), by_onnxruntime(model, feed))
        assert {x.backend for x in session.profiler.statistics().layers} == {*backends[:2]}
    assert len(plans) <= 8 and all(plan.sizes for plan in plans)


@pytest.mark.parametrize("place", [0, 1])
def test_a_third_party_backend_is_given_only_numbers(place):
    (model, feeds), planned = mixed(), []

    class Tangents(CpuRef):
        name, needs_static_shapes, takes_fused_layers = "Tangents", True, False

        def decline(self, layer, tensors):
            sizes = [n for name in layer.reads for n in tensors[name].shape or ()]
            planned.extend(map(type, sizes))
            return None if layer.op == "Tan" else "only Tan"

    backends = ["CpuAcc", "CpuRef"]
    backends.insert(place, Tangents)
    with InferenceSession(model, backends=backends, threads=1) as session:
        for feed in feeds[:4]:
            assert_close(session.run(None, feed), by_onnxruntime(model, feed))
        assert "Tangents" in {x.backend for x in session.profiler.statistics().layers}
    assert int in planned and set(planned) <= {int, str, type(None)}


def test_threads_that_share_a_session_each_get_their_own_sizes():
    model, feed, _ = encoder()
    feeds, found = [feed(1 + n % 3, n) for n in range(1, 60)], [[] for _ in range(3)]
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    with InferenceSession(model, threads=1) as session:

        def run(results, order):
            results += [(x, session.run(None, feeds[x])) for x in order]

        orders = (np.random.default_rng(seed).permutation(len(feeds)) for seed in range(3))
        threads = [threading.Thread(target=run, args=x) for x in zip(found, orders, strict=True)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [len(results) for results in found] == [len(feeds)] * 3
    for index, outputs in (pair for results in found for pair in results):
        assert_close(outputs, peer.run(None, feeds[index]))


def test_new_shapes_leave_nothing_behind():
    (model, feed, _), held = encoder(), []
    shapes = np.random.default_rng(0).permutation(
        [(n, m) for n in range(2, 30) for m in range(5, 40)]
    )
    with InferenceSession(model, threads=1, profiling=ProfilingOptions(enabled=False)) as session:
        session.run(None, feed(30, 40))
        tracemalloc.start()
        for half in np.array_split(shapes, 2):
            for sizes in half:
                session.run(None, feed(*sizes))
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[1] - held[0] < 16 * len(shapes)
