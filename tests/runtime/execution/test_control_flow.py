"""If, Loop and Scan: their results, their backends and their rows."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest

from layertap.errors import ExecutionError, UnsupportedOperatorError
from layertap.pipe import ProfilingOptions, read_capture
from layertap.runtime import InferenceSession, load_model, optimize, ort
from layertap.runtime.planning.control_flow import SubgraphPlans
from tests.support.networks import assert_close, by_onnxruntime, floats, parsed, rows_when_checked

BOTH = ["CpuAcc", "CpuRef"]


def one_input(body, x, opset=17, **constants):
    text = f"g (float{list(x.shape)} x) => (float[] y) {{ {body} }}"
    return parsed(text, opset, **constants), {"x": x}


def rows_after(model, feeds, backends=BOTH):
    """Compare each feed's results with onnxruntime's, and give the rows by name."""
    with InferenceSession(model, backends=backends, threads=1) as session:
        for feed in feeds:
            assert_close(session.run(None, feed), by_onnxruntime(model, feed))
        return {row.name: row for row in session.profiler.statistics().layers}


LOOP = """g (int64 n, float[2,3] x) => (float[2,3] last, float[?,2,3] all) {{
    twice = Add (x, x)
    last, all = Loop (n, {condition}, x) <body = b (int64 i, bool go, float[2,3] s)
        => (bool more, float[2,3] next, float[2,3] seen) {{
        next = Add (s, twice)  seen = Identity (s)  more = Less (i, limit) }}> }}"""


@pytest.mark.parametrize(("condition", "trips"), [('""', 2), ("yes", 0), ("yes", 9)])
def test_loop_reads_outer_values_and_stacks_its_results(condition, trips):
    model = parsed(LOOP.format(condition=condition), yes=True, limit=3)
    assert rows_when_checked(model, {"n": np.array(trips), "x": floats(2, 3)})


def test_scan_along_other_axes_and_backwards():
    model = parsed("""g (float[2] s, float[2,5] x) => (float[2] total, float[2,5] sums) {
        total, sums = Scan (s, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[2] a, float[2] item) => (float[2] next, float[2] out) {
                next = Add (a, item)  out = Identity (next) }> }""")
    assert rows_when_checked(model, {"s": floats(2), "x": floats(2, 5)})


@pytest.mark.parametrize("choice", [True, False])
def test_the_branches_of_an_if_may_differ_in_shape(choice):
    model = parsed("""g (bool c, float[2,3] x) => (float[?,?] y) {
        r = Relu (x)  same = Identity (r)
        z = If (c) <then_branch = a () => (float[2,3] p) { p = Neg (same) },
                    else_branch = b () => (float[3,2] q) { q = Transpose (same) }>
        y = Tanh (z) }""")
    assert rows_when_checked(
        model, {"c": np.array(choice), "x": floats(2, 3)}, ["CpuAcc", "CpuRef"]
    )


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "Softmax <axis = 1> (x)"),
        (11, "Unsqueeze <axes = [2, 0]> (x)"),
        (13, "BatchNormalization (x, k, k, k, k)"),
        (17, "MaxPool <kernel_shape = [2, 2], pads = [0, 0, 1, 1]> (x)"),
    ],
)
def test_a_subgraph_keeps_the_meaning_of_its_opset(opset, node):
    body = f"""s = ReduceSum <keepdims = 0> (x)  c = Equal (s, s)
        y = If (c) <then_branch = a () => (float[] p) {{ p = {node} }},
                    else_branch = b () => (float[] q) {{ q = Neg (x) }}>"""
    assert rows_when_checked(*one_input(body, floats(1, 4, 5, 5), opset, k=floats(4) ** 2), BOTH)


def test_a_loop_appends_to_a_sequence():
    body = """empty = SequenceEmpty ()
        all = Loop (n, "", empty) <body = b (int64 i, bool go, seq(float[]) s)
            => (bool more, seq(float[]) t) {
            more = Identity (go)  f = Cast <to = 1> (i)  a = Add (x, f)
            t = SequenceInsert (s, a, i) }>
        y = ConcatFromSequence <axis = 0> (all)"""
    assert rows_when_checked(*one_input(body, floats(2), n=3))


NESTED = """g (int64 n, float[b,8] x) => (float[b,8] y) {
    z = Loop (n, "", x) <body = l (int64 i, bool go, float[] s) => (bool more, float[] next) {
        more = Identity (go)  m = MatMul (s, w)  r = Mod (i, three)  c = Equal (r, zero)
        next = If (c) <then_branch = a () => (float[] p) { [yes] p = Tanh (m) },
                       else_branch = b () => (float[] p) { [no] p = Sigmoid (m) }> }>
    y = Neg (z) }"""


def nested():
    return parsed(NESTED, w=floats(8, 8), three=3, zero=0)


def test_rows_nest_on_the_fast_backend_with_their_calls():
    rows = rows_after(nested(), [{"n": np.array(n), "x": floats(2, 8)} for n in (1, 7, 0)])
    found = {name: (x.backend, x.parent, x.count) for name, x in rows.items()}
    assert found["z"] == ("Runtime", None, 3)
    assert found["y"] == ("CpuAcc", None, 3)
    by_op = {x.op: (x.backend, x.count) for x in rows.values()}
    assert (by_op["MatMul"], by_op["If"]) == (("CpuAcc", 8), ("Runtime", 8))
    assert (by_op["Tanh"], by_op["Sigmoid"]) == (("CpuAcc", 4), ("CpuAcc", 4))
    assert rows[rows["yes"].parent].op == "If" and rows[rows["yes"].parent].parent == "z"
    assert not any(x.fallbacks for x in rows.values() if x.op in ("If", "Loop"))


def test_own_times_and_planning_add_up_to_the_call(tmp_path, monkeypatch):
    get = SubgraphPlans.get
    monkeypatch.setattr(SubgraphPlans, "get", lambda *given: time.sleep(0.1) or get(*given))
    with InferenceSession(nested(), profiling=ProfilingOptions(record=tmp_path / "c.ltap")) as x:
        for n in 1, 50, 50:
            x.run(None, {"n": np.array(n), "x": floats(2, 8)})
    runs = [x for batch in read_capture(tmp_path / "c.ltap") for x in batch.inferences]
    assert sum(map(len, runs)) == 3
    for x in runs:
        named = x.layer_ns.sum(1) + x.fact("planning_ns") + x.fact("inputs_ns")
        assert (x.layer_ns >= 0).all() and (named <= x.duration_ns).all()
    assert runs[0].fact("planning_ns")[0] >= 2 * 10**8  # the body, and a branch
    assert runs[-1].fact("planning_ns")[-1] == 0
    product = next(i for i, x in enumerate(runs[-1].plan.workloads) if x.layer.op == "MatMul")
    assert runs[-1].layer_calls[-1, product] == 50
    assert runs[-1].plan.workloads[product].flops == 2 * 2 * 8 * 8


def test_a_value_that_grows_in_a_loop_needs_few_plans_and_has_no_one_cost():
    text = """g (int64 n, float[1,4] x) => (float[?,4] y) {
        y = Loop (n, "", x) <body = l (int64 i, bool go, float[] s) => (bool more, float[] t) {
            more = Identity (go)  [grown] m = MatMul (s, w)  t = Concat <axis = 0> (m, x) }> }"""
    model, feed = parsed(text, w=floats(4, 4) / 4), {"n": np.array(100), "x": floats(1, 4)}
    with InferenceSession(model) as session:
        assert_close(session.run(None, feed), by_onnxruntime(model, feed))
        planned_ns = session.profiler.statistics().overhead_ns["planning"]
        session.run(None, feed)
        after = session.profiler.statistics()
    assert after.overhead_ns["planning"] == planned_ns
    (row,) = (x for x in after.layers if x.name == "grown")
    assert (row.backend, row.count, row.flops) == ("CpuAcc", 200, None)


def test_a_carried_value_may_change_its_rank():
    text = """g (int64 n, float[3] x) => (float[] y) {
        y = Loop (n, "", x) <body = l (int64 i, bool go, float[] s) => (bool more, float[] t) {
            more = Identity (go)  a = Softmax (s)  t = Unsqueeze (a, k) }> }"""
    with InferenceSession(parsed(text, k=[0])) as session:
        assert session.run(None, {"n": np.array(3), "x": floats(3)})[0].shape == (1, 1, 1, 3)


def test_a_constant_condition_leaves_only_its_branch():
    body = """a = Neg (x)  y = If (yes) <then_branch = t () => (float[] p) { p = Tanh (a) },
        else_branch = e () => (float[] p) { p = Sigmoid (a) }>"""
    model, feed = one_input(body, floats(3), yes=True)
    assert [x.op for x in optimize(load_model(model)).assignment] == ["Neg", "Tanh"]
    assert rows_when_checked(model, feed)


BY_RATE = """g (float[1,n] x, int64 rate) => (float[] y, float[] z) {
    c = Equal (rate, wide)
    a, z = If (c) <
        then_branch = t () => (float[] p, float[] k) {
            [yes] p = Tanh (x)  k = Constant <value = float[1] {2}> () },
        else_branch = e () => (float[] p, float[] k) {
            [no] p = Sigmoid (x)  k = Constant <value = float[1] {3}> () }>
    y = Mul (a, z) }"""


def test_a_small_input_chooses_a_plan_without_the_if():
    rates = 16000, 16000, 8000, 8000, 44100, 16000, 8000
    feeds = [{"x": floats(1, 5 + i // 4), "rate": np.array(x)} for i, x in enumerate(rates)]
    rows = rows_after(parsed(BY_RATE, wide=16000), feeds)
    assert [(rows[x].backend, rows[x].count) for x in ("yes", "no")] == [
        ("CpuAcc", 3),
        ("CpuAcc", 4),
    ]
    assert not any(x.op in ("If", "Equal") for x in rows.values())


def test_a_setting_that_is_changed_in_place_is_noticed():
    model = parsed(BY_RATE.replace(", float[] z)", ")"), wide=16000)
    feed = {"x": floats(1, 5), "rate": np.array(16000)}
    with InferenceSession(model) as session:
        for rate in 16000, 16000, 16000, 16000 + 2**40, 8000, 8000, 16000:
            feed["rate"][...] = rate
            assert_close(session.run(None, feed), by_onnxruntime(model, feed))


@pytest.mark.parametrize("condition", ["rate", "total"])
def test_layers_after_a_data_dependent_size_in_a_branch_stay_fast(condition):
    text = f"""g (float[n] x, int64 rate) => (float[] y) {{
        s = ReduceSum <keepdims = 0> (x)  total = Cast <to = 7> (s)  c = Less ({condition}, wide)
        a = If (c) <then_branch = t () => (float[] p) {{
                above = Greater (x, zero)  some = Compress (x, above)  [in] p = Tanh (some) }},
            else_branch = e () => (float[] q) {{ q = Neg (x) }}>
        [after] y = Exp (a) }}"""
    feeds = [{"x": floats(20, seed=i), "rate": np.array(1)} for i in range(6)]
    rows = rows_after(parsed(text, wide=100, zero=0.0), feeds)
    assert [(rows[x].backend, rows[x].count) for x in ("in", "after")] == [("CpuAcc", 6)] * 2


def test_branches_may_use_one_name_for_different_weights():
    weights = "w = Constant <value = float[2,2] {{{0}, 0, 0, {0}}}> ()  p = MatMul (x, w)"
    text = f"""g (float[1,2] x) => (float[1,2] y) {{
        s = ReduceSum <keepdims = 0> (x)  c = Greater (s, zero)
        y = If (c) <then_branch = t () => (float[] p) {{ {weights.format(2)} }},
                    else_branch = e () => (float[] p) {{ {weights.format(3)} }}> }}"""
    feeds = [{"x": np.float32([[sign, sign]])} for sign in (1, -1, 1)]
    rows = rows_after(parsed(text, zero=0.0), feeds)
    assert sorted(x.count for x in rows.values() if x.op == "MatMul") == [1, 2]


def test_a_faulty_branch_fails_only_when_it_is_taken():
    text = """g (float[n] x) => (float[] y) {
        s = ReduceSum <keepdims = 0> (x)  c = Greater (s, zero)
        y = If (c) <then_branch = t () => (float[] p) { [odd] p = Reshape (x, pairs) },
                    else_branch = e () => (float[] q) { q = Neg (x) }> }"""
    with InferenceSession(parsed(text, zero=0.0, pairs=[-1, 2])) as session:
        with pytest.raises(ExecutionError, match=r"'y' \(If\).*'odd' \(Reshape\)"):
            session.run(None, {"x": np.float32([1, 1, 1])})
        assert session.run(None, {"x": np.float32([-1, -1, -1])})[0].tolist() == [1, 1, 1]
        assert session.profiler.statistics().failures == 1


def test_an_operator_that_no_backend_has_is_refused_at_load():
    body = """s = ReduceSum <keepdims = 0> (x)  c = Equal (s, s)
        y = If (c) <then_branch = t () => (float[] p) { p = my.Odd (x) },
                    else_branch = e () => (float[] q) { q = Neg (x) }>"""
    with pytest.raises(UnsupportedOperatorError, match=r"my\.Odd"):
        InferenceSession(parsed(f"g (float[2] x) => (float[] y) {{ {body} }}", 17, ', "my": 1'))


def test_a_result_is_never_the_caller_s_input():
    x = floats(2, 3)
    with InferenceSession(parsed(LOOP.format(condition="yes"), yes=True, limit=3)) as session:
        last, _ = session.run(None, {"n": np.array(0), "x": x})
    assert not np.may_share_memory(last, x)


def test_an_endless_loop_can_be_stopped():
    session, options = ort.InferenceSession(nested().SerializeToString()), ort.RunOptions()
    session.run(None, feed := {"n": np.array(3), "x": floats(2, 8)})
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(ExecutionError, match="terminate"):
        session.run(None, feed | {"n": np.array(2**60)}, options)
    assert_close(session.run(None, feed), by_onnxruntime(nested(), feed))


def test_closing_frees_the_weights_without_a_garbage_collection():
    graph = load_model(nested())
    weights = weakref.ref(graph.constants["w"])
    gc.disable()
    try:
        with InferenceSession(graph) as session:
            session.run(None, {"n": np.array(3), "x": floats(2, 8)})
        del graph, session
        assert weights() is None
    finally:
        gc.enable()


def test_quantised_branches_that_share_weights_keep_their_own_biases():
    then, otherwise = (
        f"""{n} () => (float[2,4] {n}y) {{
            {n}q, {n}s, {n}z = DynamicQuantizeLinear(x)
            {n}m = MatMulInteger({n}q, W, {n}z)
            {n}c = Cast<to=1>({n}m)
            {n}k = Mul({n}s, scale)
            {n}p = Mul({n}c, {n}k)
            {n}y = Add({n}p, {n}bias) }}"""
        for n in "ab"
    )
    model = parsed(
        f"""g (float[2,4] x, bool c) => (float[2,4] y) {{
            y = If(c)<then_branch={then}, else_branch={otherwise}> }}""",
        W=np.eye(4, dtype=np.int8),
        scale=0.5,
        abias=floats(4),
        bbias=floats(4, seed=3),
    )
    rows_after(model, [{"x": floats(2, 4), "c": np.array(c)} for c in (True, False)])
