"""Each operator and option alone, beside LiteRT."""

import numpy as np
import pytest

from layertap.runtime import InferenceSession
from tests.support.tflite_cases import CASES
from tests.support.tflite_models import LiteRT

ONE_STEP = ("batch_matmul", "transposed-int8-(1,1)", "transposed-uint8-(1,1)")
"""Where LiteRT's rounding is not followed to the bit."""


def assert_agree(name, found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        assert np.abs(found - expected).max() <= 1e-5 * np.abs(expected).max()
    else:
        assert np.abs(found.astype(int) - expected).max() <= name.startswith(ONE_STEP)


@pytest.mark.parametrize("backend", ["CpuRef", "CpuAcc"])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_litert(name, backend):
    data = bytes(CASES[name]())
    litert = LiteRT(data)
    feeds = litert.random_inputs(np.random.default_rng(1))
    with InferenceSession(
        data, backends=[backend, "CpuRef"][: 1 + (backend != "CpuRef")], threads=1
    ) as session:
        for found, expected in zip(session.run(None, feeds), litert.run(feeds), strict=True):
            assert_agree(name, found, expected)
