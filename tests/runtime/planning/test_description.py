"""Plans for many shapes share a few descriptions, which give each shape's sizes and costs."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest

from layertap.pipe import ProfilingOptions
from layertap.runtime import (
    CreationOptions,
    Graph,
    NetworkProperties,
    Runtime,
    load_model,
    optimize,
)
from layertap.runtime.graph import cost
from layertap.runtime.planning import description, shared_description
from layertap.runtime.planning.planner import Planner
from tests.support.backends import Spy, negation
from tests.support.changing_sizes import plan_for_each_shape
from tests.support.networks import floats, parsed
from tests.support.pipe import Kept

BOTH = ["CpuAcc", "CpuRef"]


class Symbolic(Kept):
    symbolic_plans = True


def cnn():
    graph = Graph("cnn")
    x = graph.add_input("x", ["batch", 3, "height", "width"])
    for channels in (3, 8):
        x = graph.add_layer("Conv", x, floats(8, channels, 3, 3), pads=[1] * 4, strides=[2, 2])
        x = graph.add_layer("Relu", x)
    x = graph.add_layer("Flatten", graph.add_layer("GlobalAveragePool", x))
    graph.add_output(graph.add_layer("MatMul", x, floats(8, 5)), "y")
    return graph, lambda rng, _: {"x": (rng.integers(1, 5), 3, *rng.integers(8, 64, 2))}


def encoder():
    text = """g (float[batch,length,16] x) => (float[?,16] y) {
        q = MatMul (x, wq)  k = MatMul (x, wk)  t = Transpose <perm = [0,2,1]> (k)
        s = MatMul (q, t)  p = Softmax (s)  a = MatMul (p, x)  f = Reshape (a, rows)
        y = Tanh (f) }"""
    model = parsed(text, wq=floats(16, 16), wk=floats(16, 16, seed=1), rows=[-1, 16])
    return load_model(model), lambda rng, _: {"x": (rng.integers(1, 9), rng.integers(1, 99), 16)}


def growing_cache():
    text = """g (float[1,1,64] x, float[1,n,64] past) => (float[1,1,64] y) {
        k = Concat <axis = 1> (past, x)  t = Transpose <perm = [0,2,1]> (k)  s = MatMul (x, t)
        p = Softmax (s)  y = MatMul (p, k) }"""
    return load_model(parsed(text)), lambda _, step: {"x": (1, 1, 64), "past": (1, step, 64)}


def data_dependent():
    text = """g (float[n,m] x) => (float[?,?] y) {
        r = Relu (x)  i = NonZero (r)  y = Cast <to = 1> (i) }"""
    return load_model(parsed(text)), lambda rng, _: {"x": rng.integers(0, 30, 2)}


def traffic(graph, shapes, backends=BOTH, reload=False, **properties):
    """Run the shapes. Gives the symbolic batches up to the unload, and each run's fixed plan."""
    symbolic, plain = Symbolic(), Kept()
    options = CreationOptions(threads=1, profiling=ProfilingOptions(sinks=[symbolic, plain]))
    with Runtime(options) as runtime:
        optimized, network = optimize(graph, backends, runtime.device_spec), None
        for feed in shapes:
            if network is None or reload:
                network = runtime.load_network(optimized, NetworkProperties(**properties))
            runtime.enqueue_workload(network, {k: np.ones(x, np.float32) for k, x in feed.items()})
        runtime.profiling_service.flush()
        before_unload = Kept(symbolic.batches)
    runs = [(x, block.plan) for block in plain.all("inferences") for x in block.start_ns.tolist()]
    return before_unload, [plan for _, plan in sorted(runs, key=lambda run: run[0])]


def figures(plan):
    rows = [
        (x.layer.name, x.backend, x.fallbacks, x.input_shapes, x.output_shapes, x.flops, x.bytes)
        for x in plan.workloads
    ]
    return plan.input_shapes, rows


def vectors(*lengths):
    return [{"x": (n,)} for n in lengths]


@pytest.mark.parametrize("case", [cnn, encoder, growing_cache, data_dependent])
@pytest.mark.parametrize("planning", [nullcontext, plan_for_each_shape])
def test_500_shapes_send_a_few_descriptions_that_are_exact(case, planning):
    (graph, draw), rng = case(), np.random.default_rng(0)
    shapes = [draw(rng, step) for step in range(500)]
    with planning():
        symbolic, plans = traffic(graph, shapes)
    assert len(plans) == 500 and len(symbolic.all("plans")) <= 8
    with plan_for_each_shape(), patch.object(Planner, "_plan_sequel", Planner.for_shapes):
        separate, alone = traffic(graph, shapes[::7], reload=True)
    assert not any(plan.symbols for plan in separate.all("plans"))
    for shared, own in zip(plans[::7], alone, strict=True):
        assert figures(shared) == figures(own)
        for stated, needed in zip(shared.memory, own.memory, strict=True):
            assert stated.working_bytes >= needed.working_bytes


def test_symbols_have_the_model_s_names():
    graph, _ = encoder()
    symbolic, _ = traffic(graph, [{"x": (2, 3, 16)}, {"x": (5, 11, 16)}])
    first, second = sorted(symbolic.all("plans"), key=lambda plan: plan.guid)
    assert (first.symbols, second.symbols) == (("length",), ("batch", "length"))
    assert second.input_shapes == (("x", (-1, -1, 16)),)
    assert str(second.workloads[-1].formulas.flops) == "16*batch*length"


def test_an_evicted_shape_is_not_described_again_and_only_unused_descriptions_retire():
    symbolic, plans = traffic(negation("n"), vectors(1, 2, 3, 4, 1, 2, 3), [Spy], max_plans=1)
    plain, shared = sorted(symbolic.all("plans"), key=lambda plan: plan.guid)
    assert [plan.guid for plan in symbolic.all("retired")] == [plain.guid]
    assert shared.symbols == ("n",)
    assert [plan.input_shapes[0][1] for plan in plans] == [(n,) for n in (1, 2, 3, 4, 1, 2, 3)]


def test_a_description_stays_while_a_cached_plan_has_it():
    symbolic, _ = traffic(negation("n"), vectors(1, 2, 3, 1), [Spy])
    assert not symbolic.all("retired")


def test_each_fixed_plan_has_rows_of_its_own():
    _, plans = traffic(negation("n"), vectors(2, 3, 4), [Spy])
    guids = [row.guid for plan in plans for row in plan.workloads]
    assert len(set(guids)) == len(guids) >= 3


class Picky(Spy):
    """Declines for a reason that depends on the size, so each remainder has rows of its own."""

    name = "Picky"

    def decline(self, layer, tensors):
        (size,) = tensors[layer.reads[0]].shape
        return f"remainder {size % 3}" if isinstance(size, int) else None


def test_each_list_of_rows_has_descriptions_of_its_own():
    symbolic, plans = traffic(negation("n"), vectors(*range(1, 31)), [Picky, Spy], max_plans=1)
    assert len(symbolic.all("plans")) == 6
    reasons = [row.fallbacks[0].reason for x in plans for row in x.workloads if row.fallbacks]
    assert reasons == [f"remainder {n % 3}" for n in range(1, 31)]


def test_the_lists_of_rows_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(description, "MAX_ROW_LISTS", 2)
    symbolic, _ = traffic(negation("n"), vectors(*range(1, 31)), [Picky, Spy], max_plans=1)
    assert len(symbolic.all("plans")) - len(symbolic.all("retired")) == 2


def test_with_too_many_symbols_a_plan_is_described_by_itself(monkeypatch):
    monkeypatch.setattr(shared_description, "MAX_SYMBOLS", 1)
    graph, _ = encoder()
    with plan_for_each_shape():
        symbolic, _ = traffic(graph, [{"x": (2, 3, 16)}, {"x": (5, 11, 16)}])
    assert [plan.symbols for plan in symbolic.all("plans")] == [(), ()]


def test_a_cost_that_its_formula_does_not_give_is_still_exact(monkeypatch):
    monkeypatch.setitem(cost._FLOPS, "Neg", lambda _, x, y: 0 if y.size == 4 else y.size)
    _, plans = traffic(negation("n"), vectors(2, 3, 4, 5), [Spy])
    flops = [row.flops for plan in plans for row in plan.workloads if row.layer.op == "Neg"]
    assert flops == [2, 3, 0, 5]


def test_only_a_layer_whose_weights_differ_has_another_checksum():
    def checksums(last):
        weights, graph = floats(3, 64, 64), Graph("g")
        weights[1, -1, -1] = last
        x = graph.add_input("x", [1, 64])
        for each in weights:
            x = graph.add_layer("Softmax", graph.add_layer("MatMul", x, each))
        graph.add_output(x)
        described = description.NetworkDescriber(optimize(graph, BOTH), "g", lambda: 1)
        return [layer.weights_hash for layer in described.network.layers]

    old, new = checksums(1), checksums(2)
    assert [a != b for a, b in zip(old, new, strict=True)] == [0, 0, 1, 0, 0, 0]
    assert old[1] is None
