"""Images that go through a depthwise convolution and its neighbours in bands of lines."""

import numpy as np
import pytest

from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_acc import bands
from layertap.runtime.backends.cpu_acc.processors import CacheSizes
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case


@pytest.fixture
def band_heights(monkeypatch):
    """The output lines of each band that is lowered, on a processor with a tiny cache."""
    heights, lower = [], bands._lower_band
    monkeypatch.setattr(bands, "cache_sizes", lambda: CacheSizes(level_2=8192))
    monkeypatch.setattr(bands, "_lower_band", lambda *x: (heights.append(len(x[3])), lower(*x)))
    return heights


def run(case, threads=1, at_end=True, **options):
    arguments = {"backends": ["CpuAcc"], "threads": threads, "backend_options": {"CpuAcc": options}}
    with guard_pages(at_end=at_end), InferenceSession(case.model(), **arguments) as session:
        return session.run(None, case.feed), session.profiler.statistics().layers


def depthwise(case, x, lines=3, **attributes):
    return case.node("Conv", x, case.weights(16, 1, lines, 3), group=16, **attributes)


def inverted_residual(case):
    x = case.given(case.values([1, 8, 41, 20]))
    expanded = case.node("Relu", case.node("Conv", x, case.weights(16, 8, 1, 1)))
    y = case.node("Conv", depthwise(case, expanded, pads=[1] * 4), case.weights(8, 16, 1, 1))
    return expanded, case.node("Add", y, x)


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("seed", range(16))
def test_any_strides_pads_and_dilations_give_the_right_result(
    seed, is_whole, band_heights, monkeypatch
):
    monkeypatch.setattr(bands, "_may_be_whole", lambda *_: is_whole)
    case = Case(seed)
    x = case.given(case.values([1, 1, int(case.rng.integers(90, 130)), 40]))
    x = case.node("Conv", x, case.weights(16, 1, 3, 3), auto_pad="SAME_UPPER")
    for _ in range(2):
        lines, stride, dilation = map(int, case.rng.integers(1, [6, 4, 3]))
        top, bottom = map(int, case.rng.integers(0, lines, 2))
        window = {"strides": [stride, 1], "dilations": [dilation, 1], "pads": [top, 1, bottom, 1]}
        x = case.node("Conv", depthwise(case, x, lines, **window), case.weights(16, 16, 1, 1))
    case.outputs = [x]
    case.check(run(case, threads=1 + seed % 2, at_end=seed % 4 > 1)[0])
    assert len(band_heights) > 15


def test_each_layer_keeps_its_row_and_no_line_is_computed_twice(band_heights):
    case = Case(0)
    case.outputs = [inverted_residual(case)[1]]
    whole, whole_rows = run(case, slice_batches=False)
    assert not band_heights
    found, rows = run(case)
    assert len(band_heights) > 3
    assert sum(band_heights) == 3 * 41
    np.testing.assert_allclose(found, whole, atol=1e-5)
    assert [(row.name, row.count) for row in rows] == [(row.name, 1) for row in whole_rows]
    assert all(row.total_ns for row in rows)


def test_a_tensor_that_is_wanted_elsewhere_is_kept_whole(band_heights):
    case = Case(0)
    case.outputs = list(inverted_residual(case))
    case.check(run(case)[0])
    assert sum(band_heights) == 2 * 41
