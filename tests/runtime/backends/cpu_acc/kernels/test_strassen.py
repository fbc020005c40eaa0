"""Strassen's method, on AVX-512: real here, or else emulated."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from llvmlite import binding

from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_acc.jit import INSTRUCTION_SETS, compiler
from layertap.runtime.backends.cpu_acc.kernels.strassen import multiply_pairs
from layertap.runtime.backends.cpu_acc.lowerings import blocking, strassen
from layertap.runtime.backends.cpu_acc.processors import CacheSizes
from tests.support.guard_pages import guard_pages
from tests.support.networks import assert_close, by_onnxruntime, floats, parsed


@contextmanager
def session_of(model, threads=1, at_end=True, **options):
    """Yields a session that takes the method even for small products, and a spy on its steps."""
    options = {"CpuAcc": {"instruction_set": "avx512", **options}}
    with (
        patch.object(strassen, "_SAVING", 9),
        patch.object(strassen, "level_2_budget", lambda: 350_000),  # so that there are many blocks
        patch.object(strassen, "step", wraps=strassen.step) as step,
        guard_pages(at_end),
        InferenceSession(model, threads=threads, backend_options=options) as session,
    ):
        yield session, step


def product(x, weights, **options):
    """The result, and whether the method was planned."""
    shape = ",".join(map(str, x.shape))
    model = parsed(f"g (float[{shape}] x) => (float[] y) {{ y = MatMul (x, w) }}", w=weights)
    with session_of(model, **options) as (session, step):
        return session.run(None, {"x": x})[0], step.called


@pytest.mark.parametrize(
    ("depth", "columns", "threads"), [(128, 64, 1), (576, 192, 2), (1024, 128, 1), (224, 384, 6)]
)
def test_any_count_of_rows_with_a_bias_a_residual_and_an_activation(depth, columns, threads):
    text = f"""g (float[n,{depth}] x, float[n,{columns}] z) => (float[] y) {{ r = Neg (z)
        p = MatMul (x, w)  q = Add (p, bias)  s = Add (q, r)  y = LeakyRelu (s) }}"""
    model = parsed(text, w=floats(depth, columns) / 9, bias=floats(columns))
    with session_of(model, threads, at_end=threads != 2) as (session, step):
        for rows in (331, 197, 96, 73, 50, 49, 48, 47, 25, 1):
            feed = {"x": floats(rows, depth), "z": floats(rows, columns)}
            assert_close(session.run(None, feed), by_onnxruntime(model, feed), 3e-6)
    assert step.called


def test_every_count_of_rows_can_be_cut_into_tiles():
    model = parsed("g (float[n,128] x) => (float[] y) { y = MatMul (x, w) }", w=floats(128, 64))
    with session_of(model) as (session, step):
        for rows in range(130, 40, -1):
            x = floats(rows, 128)
            assert_close(session.run(None, {"x": x}), [x @ floats(128, 64)], 3e-6)
    assert step.called


def test_a_strided_convolution_of_one_pixel():
    text = "g (float[2,128,13,12] x) => (float[] y) { y = Conv <strides = [2,2]> (x, w, bias) }"
    model = parsed(text, w=floats(64, 128, 1, 1), bias=floats(64))
    feed = {"x": floats(2, 128, 13, 12)}
    with session_of(model) as (session, step):
        assert_close(session.run(None, feed), by_onnxruntime(model, feed), 3e-6)
    assert step.called


@pytest.mark.parametrize("extreme", [1e12, 1e30])
def test_a_row_s_error_does_not_depend_on_its_neighbour_s_size(extreme):
    x, weights = floats(64, 256), floats(256, 64)
    x[::3] *= extreme
    x[1::3] /= extreme
    x[6] = 0
    (found, is_used), wanted = product(x, weights), x.astype(float) @ weights
    assert is_used
    assert (np.abs(found - wanted).max(1) <= 3e-6 * np.abs(wanted).max(1)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_row(value):
    x, weights = floats(64, 256), floats(256, 64)
    x[9, 200] = value
    found, is_used = product(x, weights)
    assert is_used
    assert_close([found], [x @ weights], 3e-6)


@pytest.mark.parametrize(
    ("place", "factor"),
    [
        pytest.param(np.s_[3], 1e-3, id="a short row"),
        pytest.param(np.s_[:, 40], 1e3, id="a long column"),
        pytest.param(np.s_[3, 40], np.inf, id="an infinity"),
        pytest.param(np.s_[3, 40], np.nan, id="a NaN"),
        pytest.param(np.add(*np.indices((256, 64))) % 2 == 0, 0, id="half zeros"),
    ],
)
def test_weights_on_which_it_would_lose_digits_are_multiplied_plainly(place, factor):
    weights = floats(256, 64)
    weights[place] *= factor
    assert not product(floats(64, 256), weights)[1]


def test_products_of_whole_numbers_stay_exact():
    x, weights = np.rint(floats(64, 256) * 9), np.rint(floats(256, 64) * 9)
    x[::2] = np.rint(x[::2] * 101)
    np.testing.assert_array_equal(product(x, weights)[0], x.astype(float) @ weights)


@pytest.mark.parametrize(
    ("rows", "threads", "is_used"),
    [(200, 1, True), (200, 4, True), (200, 16, False), (20, 1, False)],
)
def test_it_is_chosen_for_many_rows_on_few_threads(rows, threads, is_used):
    model = parsed(
        f"g (float[{rows},512] x) => (float[] y) {{ y = MatMul (x, w) }}", w=floats(512, 2048)
    )
    options = {"CpuAcc": {"instruction_set": "avx512"}}
    with (
        patch.object(blocking, "cache_sizes", lambda: CacheSizes(48 << 10, 2 << 20)),
        patch.object(strassen, "step", wraps=strassen.step) as step,
        InferenceSession(model, threads=threads, backend_options=options),
    ):
        assert step.called == is_used


def test_the_winograd_option_turns_it_off():
    x, weights = floats(64, 256), floats(256, 64)
    (fast, is_used), (plain, is_still_used) = (
        product(x, weights, winograd=on) for on in (True, False)
    )
    assert is_used and not is_still_used
    assert not np.array_equal(fast, plain)


def test_no_sum_spills_on_a_xeon():
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("x86_64-linux-gnu")
    machine = target.create_target_machine("sapphirerapids", opt=2)
    text = multiply_pairs.emit("f", INSTRUCTION_SETS["avx512"], {})
    assembly = machine.emit_assembly(compiler.optimised(text, machine))
    assert re.search(r"vfmadd.*zmm", assembly)
    assert not re.search(r"zmm.*(Spill|Reload)", assembly)
