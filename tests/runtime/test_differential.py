"""Every operator against onnxruntime: on the default backends, on CpuRef, and folded."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16

from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession
from layertap.runtime.backends.cpu_ref import KERNELS
from layertap.runtime.passes import contrib
from tests.support.networks import by_onnxruntime
from tests.support.operator_cases import FORMS, TYPES, cases
from tests.support.outside import ROOT

TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-4, "float64": 1e-4}

DELIBERATE = {
    "Gather": lambda case, form: case.inputs[0].dtype == object,
    "NonZero": lambda case, form: case.inputs[0].ndim == 0,
    "ReduceLogSumExp": lambda case, form: case.inputs[0].dtype.kind in "iu" and form == "ties",
    "Resize": lambda case, form: (
        case.inputs[0].dtype.kind in "iu" and case.attributes.get("mode", "nearest") != "nearest"
    ),
    "STFT": lambda case, form: form == "large",
}
"""The cases in which we differ on purpose. docs/reference/models.md gives the reasons."""

NOT_COMPARED = {
    "have random results": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike",
    "have tests of their own": "Constant If Loop Scan SequenceMap",
    "do not run on onnxruntime": "DequantizePacked Expm1 GeGLU GroupedMatMul ImageDecoder Log1p "
    "LogCumSumExp Pack SwiGLU Unpack",
}


def difference(got, wanted):
    """How a result differs from onnxruntime's; None if it does not."""
    if isinstance(wanted, dict):
        return None if got == wanted else f"{got} for {wanted}"
    if isinstance(wanted, list):
        found = map(difference, got, wanted)
        return next(filter(None, found), None) if len(got) == len(wanted) else "another length"
    tolerance = TOLERANCES.get(got.dtype.name)
    got = got.astype(np.float32) if got.dtype == bfloat16 else got
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"{got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}"
    wrong = got != wanted
    if tolerance and np.any(wrong):
        sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)], dtype=float)
        typical = max(np.median(sizes) if sizes.size else 0, 0.01)
        wrong = ~np.isclose(got, wanted, tolerance, tolerance * typical, equal_nan=True)
    return f"{got[wrong][:3]} for {wanted[wrong][:3]}" if np.any(wrong) else None


def faults(case, peers_case=None):
    """What goes wrong on each way of running a case; None if onnxruntime does not run it."""
    try:  # it is stricter about constants
        wanted = by_onnxruntime(*(peers_case or case).model(constant=()))
    except Exception:
        return None
    weights = case.constant if case.op.startswith("com.microsoft") else ()
    ways = {
        "default": (case.model(), None),
        "CpuRef": (case.model(constant=weights), ["CpuRef"]),
        "folded": (case.model(constant=range(len(case.inputs))), ["CpuRef"]),
    }
    found, options = {}, {"threads": 1, "profiling": ProfilingOptions(enabled=False)}
    for way, ((model, feed), backends) in ways.items():
        try:
            with InferenceSession(model, backends=backends, **options) as session:
                found[way] = difference(session.run(None, feed), wanted)
        except Exception as error:
            found[way] = f"{type(error).__name__}: {error}"
    return {way: fault for way, fault in found.items() if fault}


def is_deliberate(case, form):
    return case.op in DELIBERATE and DELIBERATE[case.op](case, form)


def assert_no_faults(found):
    assert {name: each for name, each in found.items() if each} == {}
    assert sum(each is not None for each in found.values()) > 50


@pytest.mark.parametrize(
    ("form", "dtype"),
    [(form, "float32") for form in FORMS]
    + [(form, "int64") for form in ("ties", "empty", "scalars", "lists")]
    + [("small", dtype) for dtype in TYPES[1:]],
)
def test_every_operator_agrees_with_onnxruntime(form, dtype):
    compared = ((name, x) for name, x in cases(form, dtype) if not is_deliberate(x, form))
    assert_no_faults({name: faults(case) for name, case in compared})


def retyped(case, old, new):
    inputs = [x.astype(new) if getattr(x, "dtype", None) == old else x for x in case.inputs]
    return replace(case, inputs=inputs, opset=22 if case.opset == 21 else case.opset)


def is_valid(case):
    try:
        onnx.shape_inference.infer_shapes(case.model()[0], check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return False
    return case.op != "BitCast" and not case.op.startswith("ai.onnx.ml")


def test_bfloat16_agrees_with_onnxruntime_in_float32():
    """onnxruntime has few kernels for it, so it is given the same values in float32."""
    narrow = {name: retyped(x, np.float16, bfloat16) for name, x in cases("small", "float16")}
    assert_no_faults(
        {
            name: faults(case, retyped(case, bfloat16, np.float32))
            for name, case in narrow.items()
            if any(getattr(x, "dtype", None) == bfloat16 for x in case.inputs) and is_valid(case)
        }
    )


def runs_on_onnxruntime(case):
    try:
        by_onnxruntime(*case.model(constant=()))
    except Exception:
        return False
    return True


def test_every_operator_that_we_claim_is_compared():
    claimed = {f"{x.domain}.{x.name}".lstrip(".") for x in onnx.defs.get_all_schemas()}
    claimed = {op for op in claimed if not op.startswith("ai.onnx.preview")}
    claimed |= {op for op in KERNELS if op.startswith("com.microsoft.")}
    claimed |= {f"com.microsoft.{op}" for op in contrib._RULES if not op.startswith("Simplified")}
    for dtype in TYPES:
        for _, case in cases("small", dtype):
            if case.op in claimed and runs_on_onnxruntime(case):
                claimed.remove(case.op)
    assert claimed <= set(" ".join(NOT_COMPARED.values()).split())


def test_the_manual_lists_the_deliberate_differences():
    text = (
        (ROOT / "docs/reference/models.md").read_text().split("### Differences from onnxruntime")[1]
    )
    assert set(re.findall(r"^\| `(\w+)`", text.split("\n#")[0], re.M)) >= DELIBERATE.keys()
