"""Random layers against onnxruntime, on CpuAcc alone and with every buffer behind guard pages."""

import platform
from contextlib import nullcontext

import numpy as np
import pytest

from layertap.errors import ExecutionError, UnsupportedOperatorError
from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_acc.jit import INSTRUCTION_SETS
from tests.support import random_operators
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case


def run(case, memory=None, threads=1, **options):
    arguments = {"backends": ["CpuAcc"], "threads": threads, "backend_options": {"CpuAcc": options}}
    with memory or nullcontext(), InferenceSession(case.model(), **arguments) as session:
        return session.run(None, case.feed)


def check_family(family, seeds, **options):
    for seed in seeds:
        case = Case(seed)
        case.finish(family(case))
        memory = [guard_pages(at_end=True), guard_pages(at_end=False), None][seed % 3]
        case.check(run(case, memory, threads=1 + seed // 3 % 3, **options))


@pytest.mark.parametrize("family", random_operators.FAMILIES, ids=lambda family: family.__name__)
def test_agrees_with_onnxruntime(family):
    check_family(family, range(30))


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_tile_shape_is_right_on_this_processor(name):
    for family in random_operators.FAMILIES:
        check_family(family, range(2), instruction_set=name)


@pytest.mark.parametrize("op", random_operators.UNARY)
def test_a_function_is_accurate_over_its_whole_range(op):
    case, sizes = Case(0), np.geomspace(1e-6, 80, 2000)
    case.outputs = [case.node(op, case.given(np.concatenate([sizes, -sizes, [0]], dtype="f4")))]
    (found,), (wanted,) = run(case), case.expected()
    np.testing.assert_allclose(found, wanted, rtol=2e-6, atol=1e-6)


def test_exp_and_log_reach_the_ends_of_float32():
    case, x = Case(0), np.array([-200, -100, -87.5, 1e-42, 88.7, 89, 3e38, np.inf, -np.inf], "f4")
    case.outputs = [case.node(op, case.given(x)) for op in ("Exp", "Log")]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(case), [np.exp(x), np.log(x)], rtol=1e-6, atol=2e-45)


def test_sine_and_cosine_keep_their_digits_far_from_zero():
    case, x = Case(0), np.geomspace(1, 1e8, 5000, dtype="f4")
    case.outputs = [case.node(op, case.given(x)) for op in ("Sin", "Cos")]
    np.testing.assert_allclose(
        run(case), [np.sin(x, dtype=float), np.cos(x, dtype=float)], atol=3e-7
    )


def test_padding_may_go_round_more_than_once():
    case, x = Case(0), np.arange(6, dtype="f4").reshape(2, 3)
    modes, pads = ("reflect", "wrap", "edge"), case.constant([3, 7, 0, 4])
    case.outputs = [case.node("Pad", case.given(x), pads, mode=mode) for mode in modes]
    np.testing.assert_array_equal(run(case), [np.pad(x, [(3, 0), (7, 4)], mode) for mode in modes])


def test_resize_finds_the_end_of_an_axis_that_float32_cannot_count():
    case, x = Case(0), np.zeros(2**24 + 4, "u1")
    x[-1], mode = 7, {"coordinate_transformation_mode": "align_corners"}
    case.outputs = [case.node("Resize", case.given(x), "", "", case.constant([2]), **mode)]
    assert run(case)[0].tolist() == [0, 7]


def test_a_norm_that_has_no_kernel_is_not_taken_for_another():
    case = Case(0)
    case.outputs = [case.node("LpNormalization", case.given(case.values([2, 3])), p=3)]
    with pytest.raises(UnsupportedOperatorError, match="a p of 1 or 2"):
        run(case)


def test_no_integer_division_kills_the_process():
    case, least = Case(0), np.iinfo("int64").min
    x, y = case.given(np.array([7, least, -7] * 4)), case.given(np.array([0, -1, 2] * 4))
    case.outputs = [case.node("Div", x, y), case.node("Mod", x, y)]
    assert [out[:3].tolist() for out in run(case)] == [[0, least, -3], [0, 0, 1]]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_winograd_keeps_what_is_not_finite_within_its_window(poison):
    case = Case(0)
    x = case.values([1, 16, 16, 16])
    x[0, 3, 6, 9] = poison
    case.outputs = [case.node("Conv", case.given(x), case.weights(16, 16, 3, 3), pads=[1] * 4)]
    found = run(case)
    case.check(found)
    assert np.count_nonzero(~np.isfinite(found[0])) == 16 * 9


@pytest.mark.parametrize(("side", "threads"), [(18, 1), (7, 1), (18, 3)])
def test_winograd_among_scattered_nans_and_infinities(side, threads):
    case = Case(0)
    x = case.values([2, 20, side, side])
    for poison in [np.nan] * (side // 2) + [np.inf, -np.inf]:
        x[tuple(case.rng.integers(x.shape))] = poison
    x[0, :2, 0, 0] = np.inf, -np.inf
    y = case.node("Conv", case.given(x), case.weights(24, 20, 3, 3), pads=[1] * 4)
    case.outputs = [y]
    (found,), (wanted,) = run(case, guard_pages(at_end=True), threads), case.expected()
    np.testing.assert_allclose(found, wanted, atol=1e-3)
    assert 0.2 < np.isfinite(found).mean() < 0.9


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 is slow on subnormals")
def test_products_flush_subnormals_and_leave_the_callers_mode_alone():
    case, x = Case(0), np.full([8, 8], 1e-40, "f4")
    given, large = case.given(x), case.constant(np.full([8, 8], 1e30, "f4"))
    case.outputs = [case.node(op, given, large) for op in ("MatMul", "Mul")]
    product, elementwise = run(case)
    assert not product.any()
    np.testing.assert_array_equal(elementwise, x * np.float32(1e30))
    assert elementwise.all()


def test_winograd_keeps_its_digits_over_many_channels():
    case = Case(0)
    x, weights = case.given(case.values([1, 256, 20, 20])), case.weights(64, 256, 3, 3)
    case.outputs = [case.node("Conv", x, weights, pads=[1] * 4)]
    case.check(run(case), tolerance=6e-6)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_winograd_can_be_switched_off(name):
    case = Case(0)
    x, weights = (
        case.values(shape, "int8").astype("f4") for shape in [[1, 32, 24, 24], [32, 32, 3, 3]]
    )
    case.outputs = [case.node("Conv", case.given(x), case.constant(weights))]
    (exact,) = case.expected()
    assert np.array_equal(run(case, instruction_set=name, winograd=False)[0], exact)
    assert not np.array_equal(run(case, instruction_set=name)[0], exact)


def test_empty_tensors_pass_through():
    case = Case(0)
    y = case.node("Conv", case.given(np.zeros([0, 3, 5, 5], "f4")), case.weights(4, 3, 3, 3))
    y = case.node("Softmax", case.node("Transpose", case.node("Relu", y), perm=[0, 2, 3, 1]))
    case.outputs = [y, case.node("Concat", y, case.given(case.values([1, 3, 3, 4])), axis=0)]
    case.check(run(case, guard_pages(at_end=True)))


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("index", [50, -51, 2**62])
def test_an_index_out_of_range_is_an_error_and_the_next_run_is_sound(op, index):
    case = Case(0)
    indices = case.rng.integers(-50, 50, [20_000, 1])
    case.outputs = [case.node(op, case.weights(50, 8), case.given(indices))]
    indices[-1] = index
    with (
        guard_pages(at_end=True),
        InferenceSession(case.model(), backends=["CpuAcc"], threads=2) as session,
    ):
        with pytest.raises(ExecutionError, match=rf"'n0_0' \({op}\).*out of range .* 50"):
            session.run(None, {"x0": indices})
        case.check(session.run(None, case.feed))
