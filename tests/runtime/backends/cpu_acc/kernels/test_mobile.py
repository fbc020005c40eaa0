"""The kernels for the 1x1 and the 3x3 depthwise convolutions of mobile networks."""

from unittest.mock import patch

import pytest

from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_acc.lowerings import depthwise, pointwise
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case


def check(case, y, threads, module, function):
    """The result goes into a Concat, so that its pixels have gaps between them."""
    case.outputs = [case.node("Concat", y, y, axis=1)]
    options = {"threads": threads, "backend_options": {"CpuAcc": {"instruction_set": "avx2"}}}
    with (
        patch.object(module, function, wraps=getattr(module, function)) as lower,
        guard_pages(at_end=threads != 2),
        InferenceSession(case.model(), **options) as session,
    ):
        case.check(session.run(None, case.feed))
    lower.assert_called_once()


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("x", "stride", "pads", "activation"),
    [
        ((1, 328, 7, 7), 1, [1, 1, 1, 1], "HardSwish"),
        ((2, 16, 31, 20), 1, [1, 0, 0, 1], "Sigmoid"),
        ((1, 24, 1, 16), 1, [1, 1, 1, 1], "Relu"),
        ((1, 160, 14, 28), 2, [0, 0, 1, 1], "Relu"),
        ((2, 8, 9, 29), 2, [1, 1, 1, 1], "HardSwish"),
    ],
)
def test_depthwise_strips_agree_with_onnxruntime(x, stride, pads, activation, threads):
    case, channels = Case(0), x[1]
    operands = case.given(case.values(x)), case.weights(channels, 1, 3, 3), case.weights(channels)
    y = case.node("Conv", *operands, group=channels, pads=pads, strides=[stride] * 2)
    check(case, case.node(activation, y), threads, depthwise, "_in_strips")


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("x", "columns", "activation"),
    [((1, 16, 7, 7), 96, "HardSwish"), ((2, 96, 13, 11), 24, "Sigmoid"), ((3, 8, 67), 72, "Relu")],
)
def test_pointwise_with_a_residual_agrees_with_onnxruntime(x, columns, activation, threads):
    case, kernel = Case(0), [1] * (len(x) - 2)
    given = case.given(case.values(x))
    residual = case.node(
        "Conv", given, case.weights(columns, x[1], *[3] * len(kernel)), pads=kernel * 2
    )
    y = case.node("Conv", given, case.weights(columns, x[1], *kernel), case.weights(columns))
    # The residual comes first, so that the Add is fused into the 1x1 convolution.
    check(case, case.node(activation, case.node("Add", y, residual)), threads, pointwise, "lower")
