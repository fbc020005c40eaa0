"""Models whose work is inside If and Loop, against onnxruntime.

python -m benchmarks.control_flow
"""

import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from layertap.runtime import InferenceSession

from .models import FOLDER
from .peers import onnxruntime_session
from .timing import interleaved, machine, table_head, table_row

SILERO_VERSIONS = "5.1.2", "6.2.0"
TURNS = 50
LOOP = """<ir_version: 8, opset_import: ["": 17]>
g (int64 turns, float[8,{0}] state, float[{0},{0}] w) => (float[8,{0}] last) {{
    last = Loop (turns, "", state) <body = b (int64 i, bool go, float[8,{0}] s)
        => (bool more, float[8,{0}] next) {{
        more = Identity (go)  m = MatMul (s, w)  next = Tanh (m) }}> }}"""


def silero(version):
    """silero-vad's model, from its makers' wheel, and a chunk of noise."""
    path = FOLDER / f"silero_vad_{version}.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder:
            download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder]
            subprocess.check_call(
                [sys.executable, "-m", "pip", *download, f"silero-vad=={version}"]
            )
            with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
                path.write_bytes(wheel.read("silero_vad/data/silero_vad.onnx"))
    noise = np.random.default_rng(0).standard_normal((1, 576), np.float32) / 10
    return path, {"input": noise, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}


def loop(width):
    """A recurrent layer, written as a Loop."""
    rng, model = np.random.default_rng(0), onnx.parser.parse_model(LOOP.format(width))
    weights = rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    del model.graph.input[2]
    onnx.save(model, path := FOLDER / f"loop_{width}.onnx")
    return path, {"turns": np.array(TURNS), "state": rng.standard_normal((8, width), np.float32)}


def main():
    FOLDER.mkdir(exist_ok=True)
    cases = {f"silero-vad {version}": silero(version) for version in SILERO_VERSIONS}
    cases |= {f"A Loop of {TURNS} turns, {width} wide": loop(width) for width in (64, 1024)}
    print(machine(), end="\n\n")
    print(table_head("Model", "layertap µs", "onnxruntime µs", "Over onnxruntime", "Error"))
    for name, (path, feed) in cases.items():
        peer = onnxruntime_session(path, 1)
        with InferenceSession(path, threads=1) as session:
            rivals = {"us": partial(session.run, None, feed), "ort": partial(peer.run, None, feed)}
            results = zip(*(call() for call in rivals.values()), strict=True)
            error = max(abs(ours - wanted).max() / abs(wanted).max() for ours, wanted in results)
            us, theirs = interleaved(rivals).values()
        times = f"{us * 1e6:.0f}", f"{theirs * 1e6:.0f}", f"{us / theirs:.2f}"
        print(table_row(name, *times, f"{error:.0e}"), flush=True)


if __name__ == "__main__":
    main()
