"""Random layers with free sizes: one session takes many shapes, with buffers behind guard pages."""

from contextlib import nullcontext

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from layertap.errors import LayertapError
from layertap.runtime import InferenceSession
from tests.support import random_operators, random_quantised
from tests.support.changing_sizes import changed, plan_for_each_shape, plans_made
from tests.support.guard_pages import guard_pages
from tests.support.random_layers import Case

MAX_VALUES = 200_000


def results(session, feed):
    try:
        return session.run(None, feed)
    except LayertapError:
        return None


def check_against_fixed_shapes(case, outputs):
    """A plan for these very shapes gives the same, or refuses them too."""
    with plan_for_each_shape(), InferenceSession(case.model(), threads=1) as fixed:
        wanted = results(fixed, case.feed)
    assert (outputs is None) == (wanted is None), [x.shape for x in case.feed.values()]
    for found, one in zip(outputs or (), wanted or (), strict=True):
        slack = (
            1e-4 * np.abs(one[np.isfinite(one)]).max(initial=0.1) if one.dtype.kind == "f" else 0
        )
        np.testing.assert_allclose(found, one, 0, float(slack), strict=True)


def walk(family, seed, steps=6):
    """Gives how many shapes ran, and the plans that they needed."""
    case, ran = Case(seed), 0
    case.special = False
    result = family(case)
    case.finish(result if family in random_operators.FAMILIES else result[0])
    case.free, valid = True, case.feed
    memory = [guard_pages(at_end=True), guard_pages(at_end=False), nullcontext()][seed % 3]
    with memory, InferenceSession(case.model(), threads=1 + seed // 3 % 2) as session:
        plans = []
        for _ in range(steps):
            with plans_made() as made:
                outputs = results(session, case.feed)
            plans += made
            is_plain = outputs is not None and all(x.size for x in (*case.feed.values(), *outputs))
            if is_plain and family in random_operators.FAMILIES:
                try:
                    case.check(outputs, 1e-4)
                except (Fail, InvalidArgument, RuntimeException):
                    check_against_fixed_shapes(case, outputs)
            else:
                check_against_fixed_shapes(case, outputs)
            ran, valid = ran + is_plain, case.feed if is_plain else valid
            case.feed = changed(case.rng, valid, plans)
            if any(x.size > MAX_VALUES for x in case.feed.values()):
                case.feed = valid
    return ran, plans


@pytest.mark.parametrize(
    "family",
    random_operators.FAMILIES + random_quantised.FAMILIES,
    ids=lambda family: f"{family.__module__.rpartition('_')[2]}-{family.__name__}",
)
def test_one_session_takes_changing_sizes(family):
    walks = [walk(family, seed) for seed in range(3)]
    assert any(plan.sizes for _, plans in walks for plan in plans)
