"""Shows that per-run profiling works on the installed onnxruntime. It runs in a child process."""

import tempfile
from contextlib import chdir
from pathlib import Path
from types import ModuleType

import numpy as np

from ...pipe.model import now_ns
from ..injection.proofs import require
from .nodes import CPU_PROVIDER, NodeReader
from .run_profiling import ProfiledRun, RunProfiling


def _field(number: int, *parts: bytes) -> bytes:
    """A length-delimited protobuf field of under 128 bytes. The program may have no `onnx`."""
    data = b"".join(parts)
    return bytes((number << 3 | 2, len(data))) + data


def _model() -> bytes:
    """The ONNX model `z = Neg(Exp(x))`, of floats of any shape."""
    nodes = [
        _field(1, _field(1, read), _field(2, written), _field(3, op.lower()), _field(4, op))
        for read, written, op in ((b"x", b"y", b"Exp"), (b"y", b"z", b"Neg"))
    ]
    floats = _field(2, _field(1, b"\x08\x01"))
    ends = _field(11, _field(1, b"x"), floats), _field(12, _field(1, b"z"), floats)
    ir_version, opset = b"\x08\x08", _field(8, b"\x10\x0d")
    return ir_version + opset + _field(7, *nodes, _field(2, b"proof"), *ends)


def prove(onnxruntime: ModuleType) -> None:
    """Raise unless a profiled run gives the same result, and both nodes with their shapes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(_model(), options, providers=[CPU_PROVIDER])
    feed = {"x": np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)}
    expected, profiling = session.run(None, feed)[0], RunProfiling(onnxruntime)
    own = onnxruntime.RunOptions()
    for given in None, own, own:
        sample, start_ns = ProfiledRun(profiling, NodeReader(), given), now_ns()
        result, end_ns = session.run(None, feed, sample.options)[0], now_ns()
        sample.stop()
        timings = list(sample.timings(start_ns, end_ns))
        require(result.tobytes() == expected.tobytes(), "profiling changed a result")
        found = [(x.row.name, x.row.op, x.input_shapes) for x in timings]
        wanted = [("exp", "Exp", ((2, 3),)), ("neg", "Neg", ((2, 3),))]
        require(found == wanted, "the profile does not list the model's nodes")
        require(all(start_ns <= x.start_ns <= end_ns for x in timings), "its clock is another")
    with tempfile.TemporaryDirectory() as folder:
        profiling.enable(own, f"{folder}/run")
        profiling.disable(own)
        with chdir(folder):
            session.run(None, feed, own)
        require(not any(Path(folder).iterdir()), "profiling cannot be turned off")
