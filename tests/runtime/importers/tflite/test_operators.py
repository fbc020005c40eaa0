"""Each operator and option alone, beside LiteRT."""

import re
from pathlib import Path

import numpy as np
import pytest

from layertap.runtime import InferenceSession
from layertap.runtime.importers.tflite import RULES
from layertap.runtime.importers.tflite.reader import Reader
from tests.support import tflite_sequences
from tests.support.guard_pages import guard_pages
from tests.support.outside import ROOT
from tests.support.tflite_cases import CASES
from tests.support.tflite_models import LiteRT, Model

ONE_STEP = (
    "layer_norm_parts",
    "sixteen_bits",
    "batch_matmul",
    "transposed-int8-(1,1)",
    "transposed-uint8-(1,1)",
)
"""LiteRT runs these on kernels that round in another way. All the rest agree to the bit."""

TRANSFORMS = {op for op in RULES if op.startswith("custom") and "Transform" in op}
NEED_CPU_REF = ("along_an_axis", "reduce-bool")


@pytest.mark.parametrize("name", CASES)
def test_both_backends_agree_with_litert(name):
    data = bytes(CASES[name]())
    litert = LiteRT(data)
    feeds = litert.random_inputs(np.random.default_rng(1))
    expected = litert.run(feeds)
    for backends in (["CpuRef"], ["CpuAcc", "CpuRef"][: 1 + name.startswith(NEED_CPU_REF)]):
        with guard_pages(at_end=True), InferenceSession(data, backends=backends) as session:
            outputs = session.run(None, feeds)
        for found, wanted in zip(outputs, expected, strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            slack = (
                1e-5 * abs(wanted).max() if wanted.dtype.kind == "f" else name.startswith(ONE_STEP)
            )
            assert abs(found.astype(float) - wanted).max() <= slack, backends


@pytest.mark.parametrize("op", ["FLOOR_DIV", "FLOOR_MOD"])
def test_floored_division_is_exact_where_the_quotient_rounds(op):
    m = Model()
    m.add(op, [m.input([5], name="a"), m.input([5], name="b")], m.output([5]))
    feeds = {"a": np.float32([1, 1e6, -1, 0.3, 5]), "b": np.float32([0.1, 0.7, 0.1, -0.1, np.inf])}
    for backend in ("CpuRef", "CpuAcc"):
        with InferenceSession(bytes(m), backends=[backend]) as session:
            np.testing.assert_array_equal(session.run(None, feeds), LiteRT(bytes(m)).run(feeds))


def test_every_rule_has_a_case():
    files = [bytes(case()) for case in (CASES | tflite_sequences.CASES).values()]
    files += [path.read_bytes() for path in Path(__file__).with_name("converted").glob("*.tflite")]
    untried = RULES.keys() - {op for data in files for op in Reader(data).operator_names()}
    assert untried == {"DENSIFY", *TRANSFORMS}  # which test_reader and test_mediapipe have


def test_the_manual_lists_every_operator():
    table = (
        (ROOT / "docs/reference/tflite.md")
        .read_text()
        .split("## Operators")[1]
        .split("Any other")[0]
    )
    assert set(re.findall(r"`(\w+)`", table)) == {op.removeprefix("custom ") for op in RULES}
