"""The unrolled convolution for few terms and channels."""

from unittest.mock import patch

import pytest

from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_acc.jit import INSTRUCTION_SETS
from layertap.runtime.backends.cpu_acc.lowerings import small_conv
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("x", "kernel", "vectors", "window"),
    [
        ((2, 3, 41, 35), (3, 3), 1, {"strides": [2, 2], "pads": [0, 0, 1, 1]}),
        ((1, 3, 50, 47), (7, 7), 8, {"strides": [2, 2], "pads": [3] * 4}),
        ((1, 2, 4, 12, 17), (2, 3, 2), 4, {"pads": [0, 1, 1] * 2}),
        ((1, 8, 40, 13), (1, 1), 2, {}),
        ((3, 2, 200), (5,), 2, {"dilations": [3]}),
    ],
)
def test_agrees_with_onnxruntime(name, x, kernel, vectors, window):
    case, columns = Case(0), vectors * INSTRUCTION_SETS[name].lanes
    operands = case.given(case.values(x)), case.weights(columns, x[1], *kernel)
    y = case.node("Relu", case.node("Conv", *operands, case.weights(columns), **window))
    case.outputs, options = [case.node("Concat", y, y, axis=1)], {"instruction_set": name}
    with (
        patch.object(small_conv, "lower", wraps=small_conv.lower) as lower,
        guard_pages(at_end=True),
        InferenceSession(case.model(), backend_options={"CpuAcc": options}) as session,
    ):
        case.check(session.run(None, case.feed))
    lower.assert_called_once()
