"""ONNX files as people have them, and files that are no models at all."""

import gzip
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from google.protobuf.message import EncodeError

from layertap.errors import ModelError, UnsupportedOperatorError
from layertap.runtime import InferenceSession, load_model
from tests.support.networks import floats, optimized_layers, parsed, rows_when_checked
from tests.support.pipe import RECORDINGS

X = {"x": floats(2, 300)}


def dense():
    return parsed("g (float[n,300] x) => (float[n,4] y) { y = MatMul (x, w) }", w=floats(300, 4))


def run(model):
    with InferenceSession(model, backends=["CpuRef"]) as session:
        return session.run(None, X)[0]


def test_the_stem_names_the_network_whatever_the_extension(tmp_path):
    path = tmp_path / "mon modèle.tflite"
    path.write_bytes(dense().SerializeToString())
    assert load_model(path).name == "mon modèle"
    assert load_model(path, name="other").name == "other"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><title>404</title>", "HTML"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b"PK\x03\x04....", "zip archive"),
        (bytes(8) + b"4TIE" + bytes(40), "layertap report"),
        ((RECORDINGS / "version-1.ltap").read_bytes()[:64], "layertap report"),
        (dense().SerializeToString()[:900], "cut short"),
    ],
)
def test_what_is_no_model_is_named_with_its_file(tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=f"m.onnx: .*{cause}"):
        load_model(tmp_path / "m.onnx")


def test_a_missing_file_a_folder_and_a_file_past_the_limit(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(3 << 30)
    for name, cause in [("absent", "No such file"), ("", "directory"), ("huge", "limit of 2 GiB")]:
        with pytest.raises(ModelError, match=cause):
            load_model(tmp_path / name)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder" / "m.onnx"
    path.parent.mkdir()
    onnx.save(dense(), path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_data_beside_the_model(external):
    np.testing.assert_array_equal(run(external), run(dense()))


def test_external_data_in_a_download_cache_of_links(external, tmp_path):
    for file in external.parent.iterdir():
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    np.testing.assert_array_equal(run(tmp_path / "snapshot" / "m.onnx"), run(dense()))


@pytest.mark.parametrize("way", ["../secret", "absolute", "link"])
def test_external_data_never_comes_from_outside_the_folder(external, tmp_path, way):
    secret = (external.parent / "weights.bin").rename(tmp_path / "secret")
    (external.parent / "link").symlink_to(secret)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = str(secret) if way == "absolute" else way
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        load_model(external)


def test_external_data_that_is_short_or_absent(external):
    (external.parent / "weights.bin").write_bytes(b"1234")
    with pytest.raises(ModelError, match=r"'weights\.bin', which is cut short"):
        load_model(external)
    (external.parent / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"'weights\.bin', which is missing"):
        load_model(external)


def function(name, body):
    return f'<domain: "my", opset_import: ["": 17, "my": 1]> {name} (a) => (b) {{ {body} }}'


def with_functions(*functions):
    text = "g (float[n,300] x) => (float[n,300] y) { y = my.f0 (x) }" + " ".join(functions)
    return parsed(text, domains=', "my": 1')


def test_functions_are_expanded_into_rows():
    model = with_functions(
        function("f0", "t = my.f1 (a)  b = Tanh (t)"), function("f1", "b = Abs (a)")
    )
    assert [row.op for row in rows_when_checked(model, X)] == ["Abs", "Tanh"]


@pytest.mark.parametrize("opset", [16, 17, 18])
def test_a_function_with_a_default_attribute_and_an_opset_of_its_own(opset):
    head = f'<domain: "my", opset_import: ["": {opset}]> f0 <slope: float = 0.5> (a) => (b)'
    assert rows_when_checked(
        with_functions(head + "{ b = LeakyRelu <alpha: float = @slope> (a) }"), X
    )


def test_functions_that_recur_or_multiply_are_refused_at_once():
    with pytest.raises(ModelError, match="nest deeper"):
        load_model(with_functions(function("f0", "b = my.f0 (a)")))
    doubling = [function(f"f{i}", f"t = my.f{i + 1} (a)  b = my.f{i + 1} (t)") for i in range(22)]
    with pytest.raises(ModelError, match="more nodes than the limit"):
        load_model(with_functions(*doubling, function("f22", "b = Abs (a)")))


def test_nameless_duplicate_and_unsorted_nodes_get_stable_names():
    model = parsed("""g (float[n,300] x) => (float[n,300] y) {
        b = Neg (a)  a = Abs (x)  c = Tanh (b)  y = Exp (c) }""")
    for node, name in zip(model.graph.node, ["twin", "twin", "", ""], strict=True):
        node.name = name
    assert [x.name for x in optimized_layers(model)] == ["twin", "twin_2", "Tanh_2", "Exp_3"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Add (x, ghost)", "reads 'ghost'"),
        ("a = Abs (y)  y = Abs (a)", "cycle"),
        ("y = Abs (x)  y = Neg (x)", "writes 'y'"),
        ("z = Abs (x)", "nothing makes its output 'y'"),
        ("y = MatMul (x, x)", r"layer 'y' \(MatMul\).*cannot be multiplied"),
        ("y = Add (x, vast)", r"layer 'y' \(Add\).*type"),
        ("y = Transpose <perm = [0, 0]> (x)", "perm"),
        ("y = ConstantOfShape (vast)", "limit is 16 GiB"),
    ],
)
def test_an_inconsistent_model_is_refused_with_the_place(body, cause):
    model = parsed(f"g (float[2,300] x) => (float[?,?] y) {{ {body} }}", vast=[1 << 40])
    with pytest.raises(ModelError, match=cause):
        run(model)


def test_one_error_lists_every_unsupported_operator():
    text = "g (float[2] x) => (float[2] y) { a = my.One (x)  b = my.One (a)  y = Other (b) }"
    with pytest.raises(UnsupportedOperatorError, match=r"my\.One at 'a' and 1 more .*Other at 'y'"):
        run(parsed(text, domains=', "my": 1'))


def test_the_error_names_the_backend_for_onnxruntime_s_operators():
    text = "g (float[2, 2] x) => (float[2, 2] y) { y = com.microsoft.Inverse (x) }"
    with pytest.raises(UnsupportedOperatorError, match="add the backend OnnxRuntime"):
        run(parsed(text, domains=', "com.microsoft": 1'))


def test_a_message_too_large_for_protobuf():
    model = Mock(SerializeToString=Mock(side_effect=EncodeError))
    with pytest.raises(ModelError, match="saved with external data"):
        load_model(model)
