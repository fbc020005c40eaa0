"""Float32 products in bfloat16 pieces, on AMX: real here, or else emulated."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest

from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_acc.lowerings import split
from tests.support.guard_pages import guard_pages
from tests.support.networks import assert_close, by_onnxruntime, floats, parsed

SIGNALLING_NAN = np.uint32(0x7F800001).view(np.float32)


@contextmanager
def session_of(model, threads=1, at_end=True, **options):
    """Yields a session, and a spy on the steps that it takes in pieces."""
    options = {"CpuAcc": {"instruction_set": "amx", "split_products": True, **options}}
    with (
        patch.object(split, "level_2_budget", lambda: 200_000),  # so that there are many blocks
        patch.object(split, "step", wraps=split.step) as step,
        guard_pages(at_end),
        InferenceSession(model, threads=threads, backend_options=options) as session,
    ):
        yield session, step


def product(x, weights, **options):
    """The result, and whether it was taken in pieces."""
    shape = ",".join(map(str, x.shape))
    model = parsed(f"g (float[{shape}] x) => (float[] y) {{ y = MatMul (x, w) }}", w=weights)
    with session_of(model, **options) as (session, step):
        return session.run(None, {"x": x})[0], step.called


@pytest.mark.parametrize(
    ("depth", "columns", "threads"), [(128, 130, 1), (576, 191, 2), (1600, 128, 1), (224, 384, 6)]
)
def test_any_count_of_rows_with_a_bias_a_residual_and_an_activation(depth, columns, threads):
    text = f"""g (float[n,{depth}] x, float[n,{columns}] z) => (float[] y) {{ r = Neg (z)
        p = MatMul (x, w)  q = Add (p, bias)  s = Add (q, r)  y = LeakyRelu (s) }}"""
    model = parsed(text, w=floats(depth, columns) / 9, bias=floats(columns))
    with session_of(model, threads, at_end=threads != 2) as (session, step):
        for rows in (331, 197, 96, 81, 65, 64, 49, 33, 1):
            feed = {"x": floats(rows, depth), "z": floats(rows, columns)}
            assert_close(session.run(None, feed), by_onnxruntime(model, feed), 3e-6)
    assert step.called


@pytest.mark.parametrize(("channels", "side"), [(128, 1), (32, 3), (288, 3)])
def test_a_strided_convolution_of_any_size_of_image(channels, side):
    text = f"""g (float[2,{channels},h,w] x) => (float[] y) {{
        c = Conv <strides = [2,2], pads = [1,0,1,1]> (x, filters, bias)  y = Relu (c) }}"""
    model = parsed(text, filters=floats(136, channels, side, side), bias=floats(136))
    with session_of(model) as (session, step):
        for size in (13, 12), (11, 17):
            feed = {"x": floats(2, channels, *size)}
            assert_close(session.run(None, feed), by_onnxruntime(model, feed), 3e-6)
    assert step.called


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("spread", [0, 30])
def test_it_is_as_accurate_as_plain_sums_however_the_values_are_scaled(signed, spread):
    random = np.random.default_rng(0)
    x, weights = (
        (random.normal(size=shape) * 2 ** random.uniform(-spread, spread, shape)).astype("f4")
        for shape in ((64, 768), (768, 128))
    )
    x, weights = (x, weights) if signed else (abs(x), abs(weights))
    wanted, scale = x.astype(float) @ weights, abs(x).astype(float) @ abs(weights)
    (pieces, is_used), (plain, is_still_used) = (
        product(x, weights, split_products=on) for on in (True, False)
    )
    assert is_used and not is_still_used
    assert (abs(pieces - wanted) / scale).max() <= (abs(plain - wanted) / scale).max()


def test_all_24_bits_of_either_factor_are_kept():
    values, identity = floats(128, 128), np.eye(128, dtype=np.float32)
    extremes = values.copy()
    extremes[0, :2] = np.finfo(np.float32).max, np.finfo(np.float32).min
    for *operands, wanted in (extremes, identity, extremes), (identity, values, values):
        found, is_used = product(*operands)
        assert is_used
        np.testing.assert_array_equal(found, wanted)


def test_products_of_whole_numbers_stay_exact():
    x, weights = np.rint(floats(64, 128) * 300), np.rint(floats(128, 128) * 150)
    found, is_used = product(x, weights)
    assert is_used
    np.testing.assert_array_equal(found, x.astype(float) @ weights)


@pytest.mark.parametrize("value", [np.nan, SIGNALLING_NAN, np.inf, -np.inf])
def test_an_input_that_is_not_finite_acts_as_in_plain_arithmetic(value):
    x, weights = floats(64, 256), floats(256, 128)
    x[9, 200], weights[200, :3] = value, (0, 1, -0.5)  # whose other pieces are zero
    found, is_used = product(x, weights)
    assert is_used
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, x @ weights, atol=1e-4)


def test_a_product_that_overflows_is_infinite():
    x, weights = floats(64, 128), floats(128, 128) * 1000
    x[9, 100] = -3e38
    found, is_used = product(x, weights)
    assert is_used
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found[9], x[9, 100] * weights[100], rtol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e20])
def test_weights_that_are_huge_or_not_finite_are_multiplied_plainly(value):
    weights = floats(256, 128)
    weights[3, 40] = value
    assert not product(floats(64, 256), weights)[1]


def test_it_needs_amx_and_many_rows():
    weights = floats(128, 128)
    assert not product(floats(200, 128), weights, instruction_set="avx512_bf16")[1]
    assert not product(floats(20, 128), weights)[1]
