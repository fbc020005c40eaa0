"""Traffic whose shapes change: its speed, the cost of a new size, plans, memory and loading.

    python -m benchmarks.shapes [--only traffic new_size plans memory load] [--earlier FOLDER]

No feed is run twice, unless a table says so. The two runtimes take turns, call by call.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from layertap.pipe import ProfilingOptions
from layertap.runtime import Graph, InferenceSession

from .exports import exported
from .models import FOLDER, model_path, sample_inputs
from .peers import SESSIONS
from .timing import print_parts, resident_bytes, table_head, table_row

_LOAD = """
import sys, time
from layertap.runtime import InferenceSession
InferenceSession(sys.argv[2], threads=1)  # what any first load imports and starts
start = time.perf_counter()
InferenceSession(sys.argv[1], threads=1)
print(time.perf_counter() - start)
"""


def _sentences(inputs, rng):
    for tokens in rng.permutation(np.arange(4, 161)).tolist():
        yield sample_inputs(inputs, tokens=tokens, model="minilm")


def _transcript(inputs, rng):
    heard, tokens = rng.standard_normal((1, 1500, 384), np.float32), rng.integers(50_000, size=64)
    for count in range(1, len(tokens) + 1):
        yield {"input_ids": tokens[None, :count], "encoder_hidden_states": heard}


def _speech(inputs, rng):
    """Phonemes with a pad after each, as piper gives them. No noise, so that the lengths agree."""
    for count in rng.permutation(np.arange(10, 70)).tolist():
        phonemes = np.stack([rng.integers(14, 60, count), np.zeros(count, int)], 1).reshape(1, -1)
        scales = np.array([0, 1, 0], np.float32)
        yield {"input": phonemes, "input_lengths": np.array([2 * count]), "scales": scales}


TRAFFIC = {
    "minilm": ("4 to 160 tokens", _sentences),
    "minilm_int8": ("4 to 160 tokens", _sentences),
    "whisper_decoder": ("1 to 64 tokens, growing", _transcript),
    "piper": ("10 to 69 phonemes", _speech),
}


def _path(name: str, folder: Path) -> Path:
    is_exported = name == "whisper_decoder"
    return exported("whisper", f"{name}.onnx", folder) if is_exported else model_path(name, folder)


def _timed(session, feed) -> tuple[float, list[np.ndarray]]:
    start = time.perf_counter()
    results = session.run(None, feed)
    return time.perf_counter() - start, results


def traffic(options) -> Iterator[str]:
    yield table_head(
        *("Model", "Each call has new sizes", "layertap ms", f"{options.peer} ms"),
        *(f"Over {options.peer}", "In sum", "Of that, planning", "On CpuAcc", "Error"),
    )
    for name, (what, feeds) in TRAFFIC.items():
        if name == "whisper_decoder" and not (options.folder / f"{name}.onnx").exists():
            yield table_row(
                name, f"not run: `benchmarks/exports/whisper.py {options.folder}` writes it"
            )
            continue
        path, pairs, error = _path(name, options.folder), [], 0.0
        peer = SESSIONS[options.peer](path, 1)
        with InferenceSession(path, threads=1) as session:
            for feed in feeds(peer.get_inputs(), np.random.default_rng(0)):
                (us, ours), (theirs, wanted) = _timed(session, feed), _timed(peer, feed)
                error = max(error, abs(ours[0] - wanted[0]).max() / abs(wanted[0]).max())
                pairs.append((us, theirs))
            found = session.profiler.statistics()
        native = sum(x.total_ns for x in found.layers if x.backend == "CpuAcc")
        yield table_row(
            *(name, what, *(f"{ms:.1f}" for ms in np.median(pairs, 0) * 1e3)),
            f"{statistics.median(us / theirs for us, theirs in pairs):.2f}",
            f"{np.divide(*np.sum(pairs, 0)):.2f}",
            f"{found.overhead_ns['planning'] / found.total_ns:.1%}",
            f"{native / sum(x.total_ns for x in found.layers):.0%}",
            f"{error:.0e}",
        )


def new_size(options) -> Iterator[str]:
    """The first run at a token count, less the run that repeats it."""
    yield table_head("Model", "Repeated ms", "First seen, us more", "As a share", "Worst ms more")
    for name in "minilm", "minilm_int8":
        with InferenceSession(model_path(name, options.folder), threads=1) as session:
            feeds = _sentences(session.get_inputs(), np.random.default_rng(0))
            first, again = np.array([[_timed(session, x)[0] for _ in "12"] for x in feeds]).T
        yield table_row(
            *(name, f"{np.median(again) * 1e3:.1f}", f"{np.median(first - again) * 1e6:.0f}"),
            *(f"{np.median(first / again) - 1:.1%}", f"{max(first - again) * 1e3:.0f}"),
        )


class _Planned:
    """A sink that counts the calls which made a plan, or larger working memory for one."""

    symbolic_plans, calls, descriptions = True, 0, 0

    def write(self, batch) -> None:
        self.descriptions += len(batch.plans)
        for block in batch.inferences:
            times = next(x for fact, x in block.facts.items() if fact.name == "planning_ns")
            self.calls += int(np.count_nonzero(times > 0))

    def close(self) -> None:
        pass


def plans(options) -> Iterator[str]:
    yield table_head("Model", "500 random shapes", "Calls that planned", "Descriptions")
    for name in "minilm", "minilm_int8":
        sink, rng = _Planned(), np.random.default_rng(0)
        path, profiling = model_path(name, options.folder), ProfilingOptions(sinks=[sink])
        with InferenceSession(path, threads=1, profiling=profiling) as session:
            for batch, tokens in rng.integers(1, (5, 97), (500, 2)).tolist():
                session.run(None, sample_inputs(session.get_inputs(), batch, tokens, name))
        yield table_row(name, "1 to 4 by 1 to 96", sink.calls, sink.descriptions)


def _small_network() -> Graph:
    """A convolution and attention over its pixels, quick enough for 100,000 calls."""
    graph, rng = Graph("small"), np.random.default_rng(0)
    x = graph.add_input("x", ["batch", 1, "height", "width"])
    x = graph.add_layer(
        "Conv", x, rng.random((8, 1, 3, 3), np.float32), pads=[1] * 4, strides=[8, 8]
    )
    x = graph.add_layer("Reshape", graph.add_layer("Relu", x), [0, 8, -1])
    scores = graph.add_layer("MatMul", x, graph.add_layer("Transpose", x, perm=[0, 2, 1]))
    graph.add_output(graph.add_layer("MatMul", graph.add_layer("Softmax", scores), x))
    return graph


def memory(options) -> Iterator[str]:
    marks, pixels = (10_000, 25_000, 50_000, 100_000), np.ones(16 * 128 * 128, np.float32)
    shapes, resident = np.random.default_rng(0).integers(1, (17, 2, 129, 129), (marks[-1], 4)), []
    with InferenceSession(_small_network(), threads=1) as session:
        for count, shape in enumerate(shapes, 1):
            session.run(None, {"x": pixels[: shape.prod()].reshape(shape)})
            if count in marks:
                resident.append(f"{resident_bytes() / 1e6:.1f}")
    yield table_head("Random shapes", *(f"{count:,}" for count in marks))
    yield table_row("Resident MB", *resident)


def load(options) -> Iterator[str]:
    """Each load is in a new process. The fastest of three counts."""
    trees = [None, options.earlier] if options.earlier else [None]
    yield table_head("Model", "Load s", *["Earlier s", "Ratio"] * bool(options.earlier))
    for name in "resnet50", *TRAFFIC, "smollm2":
        is_decoder = name == "smollm2"
        path = options.folder / "smollm2.onnx" if is_decoder else _path(name, options.folder)
        if path.exists():
            times = np.min([[_load_seconds(path, x, options) for x in trees] for _ in range(3)], 0)
            ratio = [times[0] / times[1]] if options.earlier else []
            yield table_row(name, *(f"{x:.2f}" for x in (*times, *ratio)))


def _load_seconds(path: Path, tree: Path | None, options) -> float:
    command = [sys.executable, "-c", _LOAD, path, model_path("chain100", options.folder)]
    environment = os.environ | ({"PYTHONPATH": str(tree)} if tree else {})
    return float(subprocess.check_output(command, env=environment))


PARTS = {part.__name__: part for part in (traffic, new_size, plans, memory, load)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.shapes")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peer", choices=SESSIONS, default="onnxruntime", help="for traffic")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where models are kept")
    parser.add_argument(
        "--earlier", type=Path, help="holds an earlier `layertap`, to compare loads"
    )
    print_parts(PARTS, parser.parse_args())


if __name__ == "__main__":
    main()
