"""A model with nonsense in it is refused, or else runs without touching what is not its own."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from layertap.errors import LayertapError, UnsupportedOperatorError
from layertap.runtime import InferenceSession
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case
from tests.support.random_operators import FAMILIES


def damage(case):
    """Change one attribute, one constant or one input's shape."""
    numbers = [x for node in case.nodes for x in node.attribute if x.ints or x.HasField("i")]
    odd, target = case.pick(-7, -1, 0, 1, 2, 3, 5, 41), case.pick("number", "constant", "input")
    if target == "number" and numbers:
        attribute = case.pick(*numbers)
        if attribute.ints:
            attribute.ints[case.int(0, len(attribute.ints) - 1)] = odd
        else:
            attribute.i = odd
    elif target == "constant" and case.constants:
        constant = case.pick(*case.constants)
        value = numpy_helper.to_array(constant).copy()
        if value.dtype.kind == "i" and value.size and case.chance(0.8):
            value.flat[case.int(0, value.size - 1)] = odd
        else:
            value = misshapen(case, value)
        constant.CopyFrom(numpy_helper.from_array(value, constant.name))
    else:
        name = case.pick(*case.feed)
        case.feed[name] = misshapen(case, case.feed[name])


def misshapen(case, value):
    shape = list(value.shape)
    if case.chance(0.2):
        return np.ones(shape, case.pick("int8", "float64", "float16"))
    if not shape or case.chance(0.2):
        shape = case.pick(shape[1:], [2, *shape])
    else:
        axis = case.int(0, len(shape) - 1)
        shape[axis] = max(0, case.pick(0, 1, shape[axis] - 1, shape[axis] + 1))
    return np.resize(value, shape)


def survives(family, seed):
    case = Case(seed)
    case.special = False
    case.finish(family(case))
    damage(case)
    with (
        suppress(LayertapError),
        guard_pages(at_end=seed % 4 > 0),
        InferenceSession(case.model(), backends=["CpuAcc"], threads=1) as session,
    ):
        return bool(session.run(None, case.feed))
    return False


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_damaged_model_is_refused_or_stays_in_bounds(family):
    assert {survives(family, seed) for seed in range(30)} == {True, False}


def far_reaching(distance):
    """Its last tap is over the input, and the others lie far to the right."""
    case = Case(0)
    window = {"dilations": [distance // 2], "pads": [distance - 1, 0], "group": 8}
    x, weights = case.given(case.values([1, 8, 200])), case.weights(8, 1, 3)
    case.outputs = [case.node("ConvTranspose", x, weights, **window)]
    return case, x, numpy_helper.to_array(case.constants[0])


def test_a_window_whose_positions_would_overflow_is_declined():
    with pytest.raises(UnsupportedOperatorError, match="dilations reach beyond 16,777,216"):
        InferenceSession(far_reaching(2**63)[0].model(), backends=["CpuAcc"])


def test_the_farthest_window_that_is_taken_stays_in_bounds():
    case, x, weights = far_reaching(2**24)
    with guard_pages(at_end=True), InferenceSession(case.model(), backends=["CpuAcc"]) as session:
        (y,) = session.run(None, case.feed)
    np.testing.assert_array_equal(
        y, np.pad(case.feed[x] * weights[..., 2], [(0, 0)] * 2 + [(1, 0)])
    )


def test_the_guard_pages_catch_a_kernel_that_strays():
    script = """
import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_acc.program import Program
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case
call = Program.call
Program.call = lambda *fixed, size, **rest: call(*fixed, size=size + 1, **rest)
case = Case(0)
case.outputs = [case.node("Softmax", case.given(case.values([1, 9])))]
with guard_pages(at_end=True):
    InferenceSession(case.model(), backends=["CpuAcc"]).run(None, case.feed)
"""
    root = Path(__file__).parents[4]
    assert subprocess.run([sys.executable, "-c", script], cwd=root, check=False).returncode == -11
