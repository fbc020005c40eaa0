"""Products by Winograd's inner-product method: their error, and where they must not be used."""

from unittest.mock import patch

import numpy as np
import pytest

from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_acc.lowerings import paired
from tests.support import random_operators
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((23, 1104)), RNG.standard_normal((1104, 96))
UNUSED = np.arange(1104) % 3 > 0


def session_of(case, threads=1, **options):
    options = {"CpuAcc": {"instruction_set": "zen3", **options}}
    return InferenceSession(case.model(), threads=threads, backend_options=options)


def product(x, w, **options):
    """x @ w, and whether it was paired."""
    case = Case(0)
    case.outputs = [case.node("MatMul", case.given(x.astype("f4")), case.constant(w, "f4"))]
    with (
        patch.object(paired, "multiply", wraps=paired.multiply) as multiply,
        session_of(case, **options) as session,
    ):
        return session.run(None, case.feed)[0], multiply.called


def scattered(*shape):
    return 10 ** RNG.uniform(-8, 8, shape)


@pytest.mark.parametrize("seed", range(18))
def test_agrees_with_onnxruntime(seed):
    case = Case(seed)
    case.finish(random_operators.wide_product(case))
    with guard_pages(at_end=seed % 2 == 0), session_of(case, 1 + seed % 3) as session:
        case.check(session.run(None, case.feed))


@pytest.mark.parametrize(
    ("x", "w"),
    [
        pytest.param(X, W, id="ordinary"),
        pytest.param(X + 100, W, id="offset"),
        pytest.param(abs(X), abs(W), id="positive"),
        pytest.param(X * scattered(23, 1), W * scattered(96), id="rows and columns"),
        pytest.param(X * (terms := scattered(1104)), W / terms[:, None], id="terms"),
        pytest.param(X * 1e30, W * 1e-30, id="large by small"),
        pytest.param(X * 1e-30, W * 1e30, id="small by large"),
        pytest.param(X * 1e18, W * 1e17, id="near overflow"),
        pytest.param(X * 1e-15, W * 1e-15, id="near underflow"),
        pytest.param(X * (np.arange(23) % 7 > 0)[:, None], W * (np.arange(96) != 5), id="zeros"),
        pytest.param(X * np.where(UNUSED, 1e12, 1), W * ~UNUSED[:, None], id="unused terms"),
        pytest.param(X, W * (np.arange(96) % 48 > 15), id="the sampled panels are zero"),
    ],
)
def test_each_result_is_as_accurate_as_a_plain_sum_however_the_data_are_scaled(x, w):
    found, is_paired = product(x, w)
    assert is_paired
    assert (abs(found - x @ w) <= 3e-6 * (abs(x) @ abs(w))).all()


def test_outliers_leave_the_error_small_beside_their_own_row():
    x = X * np.where(np.arange(1104) // 2 == 4, 1e4, 1)
    found, wanted = product(x, W)[0], x @ W
    assert (abs(found - wanted) < 1e-5 * abs(wanted).max(axis=1, keepdims=True)).all()


def test_what_is_not_finite_stays_in_its_row_and_keeps_its_sign():
    x, w = X.copy(), W.copy()
    x[2, 7], x[9, 1100], x[16, 3], x[22, :2], w[7, 4] = np.inf, -np.inf, np.nan, np.inf, 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(product(x, w)[0], x @ w, atol=1e-3)


@pytest.mark.parametrize(
    "w",
    [
        pytest.param(np.rint(W * 50), id="whole numbers"),
        pytest.param(W * (abs(np.arange(1104)[:, None] - 11 * np.arange(96)) < 20), id="banded"),
        pytest.param(np.c_[W[:, 1:], np.eye(1104)[3] / 3], id="one column selects"),
        pytest.param(np.where(W[50, 70] == W, np.inf, W), id="infinite"),
        pytest.param(np.where(W[50, 0] == W, np.nan, W), id="NaN"),
    ],
)
def test_weights_that_pairing_would_blur_get_plain_sums(w):
    found, is_paired = product(X, w)
    assert not is_paired
    np.testing.assert_array_equal(found, product(X, w, instruction_set="avx2")[0])


def test_it_is_switched_off_with_winograd():
    assert not product(X, W, winograd=False)[1]


def test_every_number_of_rows_shares_one_copy_of_the_weights():
    case = Case(0)
    case.free, case.outputs = True, [case.node("MatMul", case.given(X.astype("f4")), "c0")]
    case.constant(W, "f4")
    with (
        patch.object(paired, "_scale", wraps=paired._scale) as scale,
        guard_pages(at_end=True),
        session_of(case, threads=2) as session,
    ):
        for rows in (*range(12, -1, -1), 99, 300):
            x = case.values([rows, len(W)])
            np.testing.assert_allclose(session.run(None, {"x0": x})[0], x @ W, atol=1e-3)
    scale.assert_called_once()
