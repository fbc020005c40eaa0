"""Symbolic shapes, fallbacks and the rows that they give."""

import numpy as np
import pytest

from layertap.errors import InputError, UnsupportedOperatorError
from layertap.runtime import load_model
from tests.support.backends import Spy, negation
from tests.support.networks import floats, parsed, rows_when_checked, small_network

BOTH = ["CpuAcc", "CpuRef"]


def plan_for(runtime, network, feeds):
    capture = runtime.get_profiler(network).capture(1)
    runtime.enqueue_workload(network, feeds)
    return capture.inferences(60)[0].plan


def test_each_shape_has_a_plan_and_weights_are_packed_once(runtime, load):
    network = load(small_network(), ["CpuAcc"])
    one, five, again = (plan_for(runtime, network, {"x": floats(n, 3, 8, 8)}) for n in (1, 5, 1))
    assert again.guid == one.guid != five.guid
    assert five.input_shapes == (("x", (5, 3, 8, 8)),)
    assert five.prepare_ns > 0
    assert five.memory[0].weight_bytes == one.memory[0].weight_bytes > 0
    assert five.memory[0].working_bytes > one.memory[0].working_bytes


def test_the_least_recently_used_plan_makes_way(runtime, load):
    network = load(negation("n"), [Spy], max_plans=2)
    calls, made = runtime.device_spec.backend("Spy").calls, []
    for n in (1, 2, 1, 3, 1, 2):
        runtime.enqueue_workload(network, {"x": floats(n)})
        made.append(calls.count(("create_workload", network)))
    assert made == [1, 2, 2, 3, 3, 4]


def test_shape_arithmetic_has_no_rows():
    model = parsed(
        """g (float[n,m] x) => (float[m,n] y, int64 count) {
        s = Shape (x)  back = Gather (s, order)  y = Reshape (x, back)  count = Size (x) }""",
        order=[1, 0],
    )
    assert [row.op for row in rows_when_checked(model, {"x": floats(2, 3)}, BOTH)] == ["Reshape"]


def test_sizes_of_one_name_need_not_be_equal():
    model = parsed(
        "g (float[n,n] x) => (float[?,?] y) { s = Shape (x)  y = Expand (one, s) }", one=1.0
    )
    assert rows_when_checked(model, {"x": floats(2, 3)}) == []


@pytest.mark.parametrize("x", [floats(3, 4), np.zeros((3, 4), np.float32), floats(0, 4)])
def test_shapes_that_depend_on_the_data(x):
    model = parsed("""g (float[n,4] x) => (float[?,?] y) {
        r = Relu (x)  i = NonZero (r)  f = Cast <to = 1> (i)  y = Tanh (f) }""")
    rows = {row.op: row for row in rows_when_checked(model, {"x": x}, BOTH)}
    assert (rows["NonZero"].backend, rows["Tanh"].backend) == ("CpuRef", "CpuAcc")
    assert rows["NonZero"].fallbacks[0].reason == "its shapes are known only when it runs"


@pytest.mark.parametrize("width", [1, 3])
def test_layers_after_an_if_on_shapes_stay_on_the_fast_backend(width):
    text = """g (float[2,n] x) => (float[] y) {
        s = Shape <start = 1> (x)  thin = Equal (s, one)
        z = If (thin) <
            then_branch = a () => (float[?] p) { k = Constant <value_ints = [1]> ()
                                                 p = Squeeze (x, k) },
            else_branch = b () => (float[?,?] q) { q = Identity (x) }>
        y = Tanh (z) }"""
    assert (
        rows_when_checked(parsed(text, one=[1]), {"x": floats(2, width)}, BOTH)[-1].backend
        == "CpuAcc"
    )


def test_a_size_that_onnx_infers_otherwise_is_not_folded_in():
    text = """g (float[n,1,5,5] x) => (int64[] y) {
        p = MaxPool <kernel_shape = [2,2], strides = [2,2], pads = [1,1,1,1], ceil_mode = 1> (x)
        s = Shape (p)  y = Gather (s, last) }"""
    assert rows_when_checked(parsed(text, last=[3]), {"x": floats(2, 1, 5, 5)}, BOTH)


def test_an_empty_batch(runtime, load):
    assert runtime.enqueue_workload(load(), {"x": floats(0, 3, 8, 8)})["y"].shape == (0, 5)


def test_shapes_that_the_layers_cannot_take_are_the_caller_s_error(runtime, load):
    network = load(
        load_model(parsed("g (float[n] a, float[n] b) => (float[n] y) {y = Add (a, b)}"))
    )
    with pytest.raises(InputError, match=r"cannot run on a \[2\], b \[3\]: layer 'y' \(Add\)"):
        runtime.enqueue_workload(network, {"a": floats(2), "b": floats(3)})


def test_only_listed_backends_are_used(load):
    with pytest.raises(UnsupportedOperatorError, match=r"Conv at 'conv' \(Spy: only Neg\)"):
        load(small_network(), [Spy])


def test_fallbacks_and_copies_are_rows_that_add_up_to_the_inference(runtime, load):
    model = parsed("g (float[64] x) => (float[64] y) { a = Tanh (x)  b = Neg (a)  y = Relu (b) }")
    network = load(load_model(model), [Spy, *BOTH])
    for _ in range(20):
        runtime.enqueue_workload(network, {"x": floats(64)})
    summary = runtime.get_profiler(network).statistics()
    rows = {row.name: row for row in summary.layers}
    assert [rows[name].backend for name in "aby"] == ["CpuAcc", "Spy", "CpuAcc"]
    assert [(x.backend, x.reason) for x in rows["a"].fallbacks] == [("Spy", "only Neg")]
    assert (rows["b from Spy"].op, rows["b from Spy"].bytes) == ("MemCopy", 2 * 64 * 4)
    assert sum(row.total_ns for row in summary.layers) + summary.remainder_ns == summary.total_ns
    assert summary.remainder_ns == sum(summary.overhead_ns.values())
