"""Module paths, from each exporter's spelling to a network's rows."""

import onnx
import pytest

from layertap.pipe.module_paths import module_of_node, module_of_tflite_tensor
from layertap.runtime import InferenceSession, load_model
from tests.support.networks import floats, parsed

SCOPES = "pkg.torch.onnx.name_scopes"


@pytest.mark.parametrize(
    ("name", "op", "module"),
    [
        ("/encoder/layer.0/attention/query/MatMul", "MatMul", "encoder.layer.0.attention.query"),
        ("/layer2/layer2.0/downsample/downsample.0/Conv", "Conv", "layer2.0.downsample.0"),
        ("/Unsqueeze", "Unsqueeze", None),
        ("StatefulPartitionedCall/model/dense/MatMul", "MatMul", "model.dense"),
        ("layer1.0.conv1", "Conv", "layer1.0.conv1"),
        ("blocks.3.mlp.Gemm_2", "Gemm", "blocks.3.mlp"),
        ("p2o.Conv.12", "Conv", None),
        ("Conv_7", "Conv", None),
        ("", "Conv", None),
    ],
)  # fmt: skip
def test_names(name, op, module):
    assert module_of_node(name, op, {}) == module


@pytest.mark.parametrize(
    ("metadata", "module"),
    [
        ({SCOPES: "['', 'model', 'model.rotary_emb', '_to_copy_1']"}, "model.rotary_emb"),
        ({SCOPES: "['', 'add']"}, None),
        ({SCOPES: "['_empty_nn_module_stack_from_metadata_hook', 'sym_size_int_37']"}, None),
        ({SCOPES: "[" * 1000}, None),
        ({"namespace": ": m.Net/body: m.Body/body.norm: m.Norm/mul: aten.mul"}, "body.norm"),
    ],
)  # fmt: skip
def test_pytorch_s_metadata(metadata, module):
    assert module_of_node("node__to_copy_1", "Cast", metadata) == module


@pytest.mark.parametrize(
    ("name", "op", "module"),
    [
        ("m/act/Relu;m/bn/FusedBatchNormV3;m/conv_2/Conv2D;m/conv/Conv2D1", "CONV_2D", "m.conv"),
        ("m/act/Relu;m/dw/depthwise;m/dw/BiasAdd;m/conv_4/Conv2D", "DEPTHWISE_CONV_2D", "m.dw"),
        ("m/act/Relu;m/add/add", "ADD", "m.add"),
        ("m/act/Relu6", "RELU6", "m.act"),
        ("Identity", "SOFTMAX", None),
    ],
)
def test_tflite_tensors(name, op, module):
    assert module_of_tflite_tensor(name, op) == module


def modules(model, backends=("CpuAcc", "CpuRef"), **scopes):
    for node in model.graph.node:
        if node.name in scopes:
            node.metadata_props.add(key=SCOPES, value=str(["", scopes[node.name], node.name]))
    with InferenceSession(load_model(model), backends=backends) as session:
        return {x.name: x.module for x in session.runtime.get_structure(session.network_id).layers}


def block():
    text = """g (float[2,8] x) => (float[2,8] y) {
        q = MatMul (x, wq)  k = MatMul (x, wk)  s = Mul (q, k)  o = MatMul (s, wq)
        y = Relu (o) }"""
    return parsed(text, wq=floats(8, 8), wk=floats(8, 8, seed=1))


BLOCK = {"q": "b.0.attn.q", "k": "b.0.attn.k", "o": "b.0.out", "y": "b.0.act"}


def test_a_fused_layer_has_its_main_source_s_module_and_merged_ones_are_named_for_all():
    assert modules(block(), **BLOCK) == {"q": "b.0.attn.q+k", "s": None, "o": "b.0.out"}
    assert modules(block(), **BLOCK | {"k": "b.1.attn.k"})["q"] == "b"


def test_a_pre_compiled_layer_has_the_module_that_holds_its_members():
    assert list(modules(block(), ["OnnxRuntime"], **BLOCK).values()) == ["b.0"]


def test_an_expanded_operator_keeps_its_module():
    text = "g (float[2,8] x) => (float[2,8] y) { y = RMSNormalization (x, w) }"
    assert {*modules(parsed(text, opset=23, w=floats(8)), y="b.norm").values()} == {"b.norm"}


def test_an_inlined_function_is_in_the_module_of_each_call():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 17, "f" : 1]>
        g (float[4] x) => (float[4] y) {
            [one] a = f.Block (x)  [sin] b = Sin (a)  [two] y = f.Block (b) }
        <domain: "f", opset_import: ["" : 17]> Block (p) => (r) { q = Cos (p)  r = Softmax (q) }""")
    model.functions[0].node[0].name = "/blocks.0/cos/Cos"
    found = modules(model, ["CpuRef"], one="blocks.0", two="blocks.1")
    assert list(found.values()) == ["blocks.0.cos", "blocks.0", None, "blocks.1", "blocks.1"]
