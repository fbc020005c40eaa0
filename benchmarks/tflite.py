"""TFLite models on one thread, profiling on, beside LiteRT and Arm NN: time and agreement.

python -m benchmarks.tflite [MODEL.tflite...]

With no model, it times whole calls of small dense networks that it builds itself.
"""

import argparse
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np

from layertap.runtime import InferenceSession
from tests.support.tflite_models import LiteRT

from .dense_models import FORMS, WIDTHS, dense_network
from .timing import interleaved, machine, table_head, table_row

TARGETS = {"float32": 1.0, "8-bit": 1.5}
"""Our time over LiteRT's."""
DENSE_TARGETS = {"float32": 1.0, "8-bit": 1.25}
"""The same for the small dense networks."""

ON_ARM_NN = """
import sys, time, numpy, pyarmnn as ann
parser = ann.ITfLiteParser()
runtime = ann.IRuntime(ann.CreationOptions())
network = parser.CreateNetworkFromBinaryFile(sys.argv[1])
backends = [ann.BackendId("CpuRef")]
optimized, _ = ann.Optimize(network, backends, runtime.GetDeviceSpec(), ann.OptimizerOptions())
network_id, _ = runtime.LoadNetwork(optimized)
ins = [parser.GetNetworkInputBindingInfo(0, x) for x in parser.GetSubgraphInputTensorNames(0)]
outs = [parser.GetNetworkOutputBindingInfo(0, y) for y in parser.GetSubgraphOutputTensorNames(0)]
arrays = [numpy.ones(x.GetNumElements(), dtype) for (_, x), dtype in zip(ins, sys.argv[2:])]
inputs = ann.make_input_tensors(ins, arrays)
outputs, times = ann.make_output_tensors(outs), []
for _ in range(5):
    start = time.perf_counter()
    runtime.EnqueueWorkload(network_id, inputs, outputs)
    times.append(time.perf_counter() - start)
print(sorted(times)[2])
"""


def arm_nn_time(path: Path, feed, python: str) -> str:
    """Debian's pyarmnn belongs to the system's Python, and has only the reference backend."""
    command = [python, "-c", ON_ARM_NN, path, *(value.dtype.name for value in feed.values())]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        return "not installed"
    if done.returncode:
        return "not installed" if "ModuleNotFoundError" in done.stderr else "cannot run it"
    return f"{float(done.stdout.split()[-1]) * 1e3:.0f} ms"


def litert_call(litert: LiteRT, feed):
    """The same work as our `run`: inputs in, and outputs that the caller owns."""
    interpreter = litert.interpreter
    inputs = [(x["index"], feed[x["name"]]) for x in litert.inputs]
    outputs = [y["index"] for y in interpreter.get_output_details()]

    def call():
        for index, value in inputs:
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def distance(found, expected) -> float:
    """In steps for integers; for floats, as a share of the largest output."""
    gaps = [np.abs(a.astype(float) - b).max() for a, b in zip(found, expected, strict=True)]
    units = [np.abs(b).max() or 1 if b.dtype.kind == "f" else 1 for b in expected]
    return float(np.divide(gaps, units).max())


def measure(
    name: str, model: Path | bytes, targets: dict[str, float], arguments: argparse.Namespace
) -> bool:
    """Print a model's row, and say whether it met its target. Arm NN is given files only."""
    data, rng = model.read_bytes() if isinstance(model, Path) else model, np.random.default_rng(0)
    litert, reference = LiteRT(data), LiteRT(data, reference=True)
    types = {np.dtype(x["dtype"]).name for x in litert.interpreter.get_tensor_details()}
    kind = "8-bit" if types & {"int8", "uint8"} else "float32"
    ours = theirs = 0.0
    with InferenceSession(model, threads=1) as session:
        for _ in range(arguments.inputs):
            feed = litert.random_inputs(rng)
            expected = litert.run(feed)
            ours = max(ours, distance(session.run(None, feed), expected))
            theirs = max(theirs, distance(reference.run(feed), expected))
        rivals = {"ours": lambda: session.run(None, feed), "theirs": litert_call(litert, feed)}
        times = interleaved(rivals, arguments.seconds)
    ratio = times["ours"] / times["theirs"]
    cells = [name, *(f"{seconds * 1e6:,.1f} µs" for seconds in times.values())]
    cells += [f"{ratio:.2f}", targets[kind]]
    if isinstance(model, Path):
        cells.append(arm_nn_time(model, feed, arguments.pyarmnn_python))
    print(table_row(*cells, f"{ours:.2g}", f"{theirs:.2g}"), flush=True)
    return ratio <= targets[kind]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=3, help="of timing, for each model")
    parser.add_argument("--inputs", type=int, default=200, help="how many random ones to compare")
    parser.add_argument("--pyarmnn-python", default="/usr/bin/python3")
    arguments = parser.parse_args()
    print(machine())
    speeds = "layertap", "LiteRT", "Ratio", "Target", *["Arm NN"] * bool(arguments.models)
    print(table_head("Model", *speeds, "Our distance", "Its reference's"))
    if arguments.models:
        met = [measure(path.stem, path, TARGETS, arguments) for path in arguments.models]
    else:
        met = [
            measure(f"{name}, {form}", dense_network(widths, **options), DENSE_TARGETS, arguments)
            for (name, widths), (form, options) in itertools.product(WIDTHS.items(), FORMS.items())
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
