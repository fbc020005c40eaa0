"""The corners of ONNX's IR: versions, scopes, functions, sparse and external tensors."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from layertap.errors import ModelError, UnsupportedOperatorError
from layertap.runtime import InferenceSession, load_model
from tests.support.networks import parsed, rows_when_checked

X = {"x": np.float32([1, -2, 3])}
MINE = ', "my": 1'


def model_of(body, opset=17, domains="", functions="", **constants):
    text = f"g (float[3] x) => (float[] y) {{ {body} }} {functions}"
    return parsed(text, opset, domains, **constants)


def in_a_branch(body, *options, before="", **constants):
    """`body` makes p."""
    text = f"""{before}  s = ReduceSum <keepdims = 0> (x)  c = Equal (s, s)
        y = If (c) <then_branch = a () => (float[] p) {{ {body} }},
                    else_branch = b () => (float[] q) {{ q = Neg (x) }}>"""
    return model_of(text, *options, **constants)


def run(model):
    with InferenceSession(model, backends=["CpuRef"]) as session:
        return session.run(None, X)[0].tolist()


def test_of_a_domain_that_is_imported_twice_the_higher_version_counts():
    body = "row = Unsqueeze (x, k)  y = Hardmax <axis = 0> (row)"
    model = model_of(body, 13, ', "ai.onnx": 11', k=[0])
    assert run(model) == [[1, 1, 1]]


def test_the_default_domain_is_imported_without_being_named():
    model = model_of("y = Softmax (x)", domains=', "ai.onnx.ml": 1')
    del model.opset_import[0]
    assert rows_when_checked(model, X)


def test_an_opset_must_be_known_only_if_it_is_used():
    assert run(model_of("y = Abs (x)", domains=', "ai.onnx.ml": 999')) == [1, 2, 3]
    with pytest.raises(ModelError, match=r"ai\.onnx\.ml opset 999 is newer"):
        load_model(model_of("y = ai.onnx.ml.Binarizer (x)", domains=', "ai.onnx.ml": 999'))
    with pytest.raises(ModelError, match="no opset 0"):
        load_model(model_of("y = Abs (x)", 0))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('y = Sum (x, "")', "not optional"),
        ("x = Constant <value = float {1}> ()  y = Abs (x)", "input 'x' already has a value"),
        ("y = Elu <alpha = 1.0, alpha = 2.0> (x)", "two attributes of one name"),
    ],
)
def test_a_node_that_breaks_the_rules_on_names(body, cause):
    with pytest.raises(ModelError, match=cause):
        run(model_of(body))


@pytest.mark.parametrize("op", ["layertap.FusedSteps", "layertap.Relu", "QuantisedRanges"])
def test_a_file_cannot_name_the_operators_that_passes_make(op):
    with pytest.raises(UnsupportedOperatorError, match="no ONNX operator"):
        load_model(model_of(f"y = {op} (x)", domains=', "layertap": 1'))


def test_a_subgraph_s_names_are_not_hidden_by_those_made_for_it():
    body = 'unused = Abs (x)  d, "", i = LayerNormalization (x, x)  p = Add (d, unused)'
    assert rows_when_checked(in_a_branch(body), X)
    body = 'a = Unsqueeze <axes = [0]> (x)  p = Add (a, "Unsqueeze_0.axes")'
    assert rows_when_checked(in_a_branch(body, 11, before='"Unsqueeze_0.axes" = Abs (x)'), X)


def test_a_subgraph_has_all_the_model_s_operator_sets():
    model = in_a_branch("p = com.microsoft.Gelu (x)", 17, ', "com.microsoft": 1')
    assert rows_when_checked(model, X, ["CpuRef", "OnnxRuntime"])


def test_the_body_of_a_sequence_map_reads_outer_values():
    body = """s = SequenceConstruct (x, x)  n = Neg (x)
        r = SequenceMap (s, n) <body = b (float[3] e, float[3] f) => (float[3] o) {
            m = Mul (e, f)  o = Add (m, x) }>
        y = ConcatFromSequence <axis = 0> (r)"""
    assert rows_when_checked(model_of(body), X)


def function(signature, body, opsets='"": 17, "my": 1', overload=""):
    head = f'domain: "my", overload: "{overload}", opset_import: [{opsets}]'
    return f"<{head}> {signature} (a) => (b) {{ {body} }}"


def test_overloads_of_one_function():
    functions = function("f", "b = Abs (a)", overload="one")
    functions += function("f", "b = Neg (a)", overload="two")
    assert run(model_of("t = my.f:one (x)  y = my.f:two (t)", 17, MINE, functions)) == [-1, -2, -3]


def test_an_attribute_that_is_left_out_and_handed_on_takes_the_inner_default():
    functions = function("f <s>", "b = my.h <s: float = @s> (a)")
    functions += function("h <s: float = 0.5>", "b = LeakyRelu <alpha: float = @s> (a)")
    body = "t = my.f (x)  y = my.f <s = 4.0> (t)"
    assert run(model_of(body, 17, MINE, functions)) == [1, -4, 3]


def test_a_domain_that_only_a_function_imports():
    body = "b = ai.onnx.ml.LabelEncoder <keys_floats = [1.0], values_floats = [9.0]> (a)"
    functions = function("f", body, '"ai.onnx.ml": 2')
    assert rows_when_checked(model_of("y = my.f (x)", 17, MINE, functions), X)


def test_a_subgraph_given_to_a_function_must_not_grow():
    either = "b = If (c) <then_branch: graph = @g, else_branch: graph = @g>"
    functions = function("f <g>", "c = Constant <value = bool {1}> () " + either)
    call = "y = my.f <g = k () => (float[] p) {{ p = {} (x) }}> (x)"
    assert run(model_of(call.format("Abs"), 17, MINE, functions)) == [1, 2, 3]
    with pytest.raises(ModelError, match="given to a function"):
        load_model(model_of(call.format("my.f"), 17, MINE, functions))


def sparse(indices, shape=(3,), values=(5,), dtype=np.float32):
    stored = numpy_helper.from_array(np.array(values, dtype), "w")
    return helper.make_sparse_tensor(stored, numpy_helper.from_array(np.int64(indices)), shape)


def with_sparse(tensor):
    model = model_of("y = Identity (w)")
    model.graph.sparse_initializer.append(tensor)
    return model


def test_sparse_tensors_in_both_forms_and_of_text():
    assert run(with_sparse(sparse([2], (2, 2)))) == [[0, 0], [5, 0]]
    assert run(with_sparse(sparse([[0, 1]], (2, 2)))) == [[0, 5], [0, 0]]
    assert run(with_sparse(sparse([1], values=["a"], dtype=object))) == ["", "a", ""]


@pytest.mark.parametrize("indices", [[-1], [6], [0, 1], [[1]], [[0, -1]], [[0, 3]]])
def test_sparse_indices_that_do_not_fit(indices):
    with pytest.raises(ModelError, match="indices of sparse tensor 'w'"):
        load_model(with_sparse(sparse(indices, (2, 3))))


def test_sparse_tensors_in_a_subgraph():
    model = in_a_branch("p = Sum (x, w, k)")
    branch = model.graph.node[-1].attribute[0].g
    branch.sparse_initializer.append(sparse([1]))
    branch.node.insert(0, helper.make_node("Constant", [], ["k"], sparse_value=sparse([2])))
    assert run(model) == [1, 3, 8]


def test_external_data_is_read_from_its_offset_and_must_have_its_shape_s_length(tmp_path):
    (tmp_path / "w.bin").write_bytes(np.float32([9, 1, 2, 3, 9]).tobytes())
    model, path = model_of("y = Add (x, w)"), tmp_path / "m.onnx"
    w = model.graph.initializer.add(name="w", dims=[3], data_type=TensorProto.FLOAT)
    w.data_location = TensorProto.EXTERNAL
    w.external_data.add(key="location", value="w.bin")
    w.external_data.add(key="offset", value="4")
    path.write_bytes(model.SerializeToString())
    assert run(path) == [2, 0, 6]
    w.external_data.add(key="length", value="16")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="length of 16"):
        load_model(path)
