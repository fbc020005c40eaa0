"""The `onnx` package's own conformance cases, one small model for each operator and option."""

import warnings

import numpy as np
import onnx
from ml_dtypes import bfloat16
from onnx import numpy_helper

from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession


def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def _value(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def _compare(got, wanted, case):
    if isinstance(wanted, list):
        for one, other in zip(got, wanted, strict=True):
            _compare(one, other, case)
    elif wanted is None:
        assert got is None
    elif np.asarray(wanted).dtype.kind in "OU":
        np.testing.assert_array_equal(got, wanted)
    else:
        wanted = np.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        rtol = max(case.rtol, 2**-6 * (wanted.dtype == bfloat16))  # as in onnx's own runner
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)


def failure(case, backends):
    """What goes wrong with a case, at its own tolerance; None if it passes."""
    options = {"backends": backends, "threads": 1, "profiling": ProfilingOptions(enabled=False)}
    try:
        with InferenceSession(case.model, **options) as session:
            for inputs, outputs in case.data_sets:
                names = [end.name for end in case.model.graph.input]
                results = session.run(None, dict(zip(names, map(_value, inputs), strict=True)))
                _compare(results, list(map(_value, outputs)), case)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:230]}"
    return None
