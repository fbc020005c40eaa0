"""PreCompiled layers, through the OnnxRuntime backend that is their real user."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layertap.runtime import InferenceSession, load_model, optimize
from layertap.runtime.backends import PreCompiledDescriptor, PreCompiledLayer
from tests.support.backends import Spy
from tests.support.networks import floats, parsed, rows_when_checked, small_network

X = {"x": floats(2, 4)}


def model_of(body, **more):
    return parsed(f"g (float[n,4] x) => (float[?,?] y) {{ {body} }}", **more)


def test_the_layer_has_a_descriptor_shares_its_object_and_accepts_a_visitor():
    graph = optimize(small_network(), ["OnnxRuntime"]).graph
    (layer,) = graph.layers
    assert isinstance(layer, PreCompiledLayer)
    assert layer.clone(name="copy").pre_compiled_object is layer.pre_compiled_object
    visits = []
    visitor = type("Visitor", (), {"execute_strategy": lambda _, *seen: visits.append(seen)})()
    graph.execute_strategy(visitor)
    assert visits == [(layer, PreCompiledDescriptor(1, 1), "conv")]


def test_the_timeline_lists_the_members_and_times_only_the_whole():
    with InferenceSession(small_network(), backends=["OnnxRuntime"]) as session:
        session.run(None, {"x": floats(3, 3, 8, 8)})
        (layer,) = session.runtime.get_structure(session.network_id).layers
        assert layer.members == ("conv", "relu", "pool", "flatten", "dense", "softmax")
        assert [row.op for row in session.profiler.statistics().layers] == ["PreCompiled", "Output"]
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_it_takes_what_earlier_backends_declined():
    model = model_of(
        'a = Relu (x)  b = com.microsoft.CDist <metric = "euclidean"> (a, a)  y = Tanh (b)',
        domains=', "com.microsoft": 1',
    )
    rows = rows_when_checked(model, X, ["CpuAcc", "CpuRef", "OnnxRuntime"])
    assert [(row.name, row.backend) for row in rows] == [
        ("a", "CpuAcc"),
        ("b", "OnnxRuntime"),
        ("y", "CpuAcc"),
    ]
    assert [fallback.backend for fallback in rows[1].fallbacks] == ["CpuAcc", "CpuRef"]


@pytest.mark.parametrize("batch", ["n", "4"])
@pytest.mark.parametrize(
    "node",
    [
        "b = com.microsoft.Inverse (x)",
        "b = com.microsoft.CDist (x, w)",
        "u, i, c = com.microsoft.Unique (row)  b = Add (x, u)",
        "t = com.microsoft.ExpandDims (x, axis)  b = Squeeze (t)",
    ],
)
def test_layers_after_an_operator_of_its_own_return_to_the_first_backend(node, batch):
    text = f"g (float[{batch},4] x, float[4] row) => (float[?,?] y) {{ {node}  y = MatMul (b, w) }}"
    model = parsed(text, domains=', "com.microsoft": 1', w=floats(4, 4), axis=np.int32(0))
    feeds = {"x": floats(4, 4, seed=1), "row": floats(4)}
    rows = rows_when_checked(model, feeds, ["CpuAcc", "OnnxRuntime", "CpuRef"])
    assert [row.backend for row in rows if row.op in ("MatMul", "PreCompiled")] == [
        "OnnxRuntime",
        "CpuAcc",
    ]


def test_it_declines_a_type_for_which_it_has_no_kernel():
    model = parsed("g (double[2] x) => (double[2] y) { a = Neg (x)  y = Cosh (a) }")
    assignment = optimize(load_model(model), ["OnnxRuntime", "CpuRef"]).assignment
    assert list(assignment.values()) == ["OnnxRuntime", "CpuRef"]


def test_a_subgraph_that_would_make_a_cycle_is_cut_in_two():
    rows = rows_when_checked(
        model_of("a = Tanh (x)  b = Neg (a)  y = Add (a, b)"), X, [Spy, "OnnxRuntime"]
    )
    assert [row.op for row in rows] == ["PreCompiled", "Neg", "PreCompiled"]


def test_shape_arithmetic_does_not_cut_a_subgraph():
    body = """a = Tanh (x)  s = Shape (a)  t = Gather (s, order)  b = Reshape (a, t)
        c = Neg (b)  y = Reshape (c, s)"""
    rows = rows_when_checked(model_of(body, order=[1, 0]), X, [Spy, "OnnxRuntime"])
    assert [row.op for row in rows] == ["PreCompiled", "Neg", "PreCompiled"]


def test_a_backend_is_never_given_shape_arithmetic_that_it_declines():
    class Compiling(Spy):
        compiles_subgraphs = True

        def compile_subgraph(self, subgraph):
            return [layer.op for layer in subgraph.layers]

    graph = load_model(
        model_of("a = Neg (x)  s = Shape (a)  k = ConstantOfShape (s)  y = Neg (k)  ")
    )
    graph.add_output("a")
    compiled = [x.pre_compiled_object for x in optimize(graph, [Compiling]).assignment]
    assert compiled == [["Neg"]]


def test_old_control_flow_among_lifted_layers():
    body = """a = Softmax (x)  s = ReduceSum <keepdims = 0> (a)  c = Greater (s, zero)
        b = If (c) <then_branch = p () => (float[?,?] t) { t = ReduceSum <axes = [1]> (a) },
                    else_branch = q () => (float[?,?] e) { e = Neg (a) }>
        y = Clip (b, zero)"""
    assert len(rows_when_checked(model_of(body, opset=11, zero=0.0), X, ["OnnxRuntime"])) == 1


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.booleans(), st.integers(0, 99), st.integers(0, 99)), min_size=2, max_size=12
    )
)
def test_any_graph_is_partitioned_into_an_order_that_runs(steps):
    names, body = ["x"], ""
    for negate, first, second in steps:
        a, b = names[first % len(names)], names[second % len(names)]
        names.append(f"v{len(names)}")
        body += f"{names[-1]} = Neg ({a}) " if negate else f"{names[-1]} = Add ({a}, {b}) "
    rows = rows_when_checked(
        model_of(f"{body} y = Sum ({', '.join(names)})"), X, [Spy, "OnnxRuntime"]
    )
    assert np.sum([len(row.sources) for row in rows]) == len(steps) + 1
