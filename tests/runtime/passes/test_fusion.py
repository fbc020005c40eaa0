"""Folding and fusion leave the results as onnxruntime has them, in fewer rows."""

import numpy as np
import pytest

from layertap.errors import ModelError
from layertap.runtime import load_model, optimize
from tests.support.networks import floats, optimized_layers, parsed, rows_when_checked

IMAGE = {"x": floats(2, 4, 6, 6)}
WEIGHTS = {
    "w": floats(4, 4, 3, 3),
    "gain": floats(4, seed=1),
    "shift": floats(4, seed=2),
    "mean": floats(4, seed=3),
    "variance": floats(4, seed=4) ** 2 + 0.1,
}


def image_model(body, outputs="float[] y", **more):
    text = f"g (float[n,4,h,w] x) => ({outputs.replace('[]', '[?,?,?,?]')}) {{ {body} }}"
    return parsed(text, **WEIGHTS, **more)


def test_a_residual_block_is_one_row_that_names_all_its_nodes():
    model = image_model("""
        conv = Conv <pads = [1,1,1,1]> (x, w)
        norm = BatchNormalization (conv, gain, shift, mean, variance)
        sum = Add (x, norm)
        y = Relu (sum)""")
    (row,) = rows_when_checked(model, IMAGE)
    assert (row.name, row.op, row.sources) == ("conv", "Conv", ("conv", "norm", "sum", "y"))
    assert row.flops == 2 * (2 * 4 * 6 * 6) * (4 * 3 * 3)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_scales_and_shifts_per_channel_fold_into_the_weights(op):
    body = f"c = {op} (x, w, shift)  m = Mul (k, c)  d = Div (m, two)  y = Sub (d, k)"
    model = image_model(body, k=floats(4, 1, 1), two=2.0)
    assert [row.op for row in rows_when_checked(model, IMAGE)] == [op]


@pytest.mark.filterwarnings("error")
def test_a_weight_that_overflows_as_it_is_scaled_gives_no_warning():
    model = image_model("c = Conv (x, w)  y = Mul (c, k)", k=3e38)
    assert [layer.op for layer in optimized_layers(model)] == ["Conv"]


def test_a_constant_along_the_width_is_not_mistaken_for_a_bias():
    model = image_model("c = Conv (x, w)  y = Mul (c, gain)")
    assert [row.op for row in rows_when_checked(model, IMAGE)] == ["Conv", "Mul"]


def test_a_value_that_the_user_wants_is_not_fused_away():
    model = image_model("c = Conv (x, w)  y = Relu (c)", "float[] y, float[] c")
    assert [row.op for row in rows_when_checked(model, IMAGE)] == ["Conv", "Relu"]


def test_a_residual_that_proves_to_broadcast_runs_as_its_parts():
    text = "g (float[n,4,h,w] x, float[a,4,b,c] r) => (float[?,?,?,?] y) {c=Conv(x,w) y=Add(c,r)}"
    model = parsed(text, **WEIGHTS)
    assert len(rows_when_checked(model, IMAGE | {"r": floats(2, 4, 4, 4)})) == 1
    assert len(rows_when_checked(model, IMAGE | {"r": floats(1, 4, 1, 1)})) == 2


@pytest.mark.parametrize(("value", "rows"), [(0.0, 1), (1.0, 2)])
def test_only_a_pad_of_zeros_moves_into_the_convolution(value, rows):
    body = "p = Pad (x, pads, value)  y = Conv <pads = [1,0,0,1], strides = [2,1]> (p, w)"
    model = image_model(body, pads=[0, 0, 1, 2, 0, 0, 0, 1], value=value)
    assert len(rows_when_checked(model, IMAGE)) == rows


def test_transposes_and_identities_that_cancel_are_gone():
    model = image_model("""
        a = Abs (x)  b = Transpose <perm = [0,2,3,1]> (a)  c = Identity (b)  d = Dropout (c)
        e = Cast <to = 1> (d)  y = Transpose <perm = [0,3,1,2]> (e)""")
    assert [row.op for row in rows_when_checked(model, IMAGE)] == ["Abs"]


def test_constants_fold_but_random_numbers_do_not():
    body = "k = Sqrt (variance)  r = RandomUniformLike (k)  s = Add (r, k)  y = Mul (x, s)"
    ops = [layer.op for layer in optimized_layers(image_model(body))]
    assert ops == ["RandomUniformLike", "Add", "Mul"]


@pytest.mark.parametrize(
    "product", ["Gemm (x, w, b)", "Gemm <transB = 1> (x, w, b)", "Gemm <alpha = 0.5> (x, w, b)"]
)
def test_gemm_with_a_batch_norm(product):
    text = f"""g (float[n,4] x) => (float[n,4] y) {{
        p = {product}  q = BatchNormalization (p, gain, shift, mean, variance)  y = Tanh (q) }}"""
    model = parsed(text, **(WEIGHTS | {"w": floats(4, 4), "b": floats(4)}))
    assert rows_when_checked(model, {"x": floats(3, 4)})[0].sources[:2] == ("p", "q")


def test_a_layer_scale_folds_into_the_product():
    body = "p = MatMul (x, w)  b = Add (p, shift)  s = Mul (gain, b)  y = Add (x, s)"
    text = f"g (float[n,4,4] x) => (float[n,4,4] y) {{ {body} }}"
    (row,) = rows_when_checked(
        parsed(text, **(WEIGHTS | {"w": floats(4, 4)})), {"x": floats(2, 4, 4)}
    )
    assert row.sources == ("p", "b", "s", "y")


def test_optimize_leaves_its_argument_alone():
    graph = load_model(image_model("c = Conv (x, w)  y = Relu (c)"))
    before = list(graph.layers), {name: value.copy() for name, value in graph.constants.items()}
    optimize(graph, ["CpuRef"])
    assert graph.layers == before[0]
    np.testing.assert_equal(graph.constants, before[1])


def test_optimize_says_how_to_get_a_graph_from_a_path():
    with pytest.raises(ModelError, match="not str; `load_model`"):
        optimize("model.onnx")
