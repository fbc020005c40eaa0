"""The time of one inference. Each part gives the lines of a Markdown table."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession

from .models import model_path, sample_inputs
from .peak import peak_flops
from .peers import onnxruntime_session, openvino_call
from .timing import interleaved, table_head, table_row

MODELS = ["resnet18", "resnet50", "mobilenetv2", "minilm:16", "minilm:128", "minilm_int8:128"]


def against_peers(options: Namespace) -> Iterator[str]:
    peak = peak_flops()
    yield f"One core's measured float32 FMA peak: {peak / 1e9:.0f} GFLOP/s\n"
    yield table_head(
        *("Model", "Threads", "layertap ms", "onnxruntime ms", "OpenVINO ms"),
        *("Over onnxruntime", "Over OpenVINO", "Of peak", "On CpuAcc", "Error"),
    )
    for model in options.models:
        name, _, tokens = model.partition(":")
        path = Path(name) if name.endswith(".onnx") else model_path(name, options.folder)
        for threads in options.threads:
            cells = _compare(path, int(tokens or 128), threads, peak, options)
            yield table_row(path.stem + (f", {tokens} tokens" if tokens else ""), threads, *cells)


def _compare(path: Path, tokens: int, threads: int, peak: float, options: Namespace) -> list[str]:
    peer = onnxruntime_session(path, threads)
    feed = sample_inputs(peer.get_inputs(), tokens=tokens, model=path.stem)
    wanted = peer.run(None, feed)
    with InferenceSession(path, threads=threads) as session:
        pairs = zip(session.run(None, feed), wanted, strict=True)
        error = max(
            np.abs(np.subtract(a, b, dtype=float)).max() / np.abs(b).max() for a, b in pairs
        )
        rivals = {"us": partial(session.run, None, feed), "ort": partial(peer.run, None, feed)}
        if options.openvino:
            rivals["openvino"] = openvino_call(path, threads, feed)
        times = interleaved(rivals, options.seconds)
        layers = session.profiler.statistics().layers
    us, others = times["us"], [times.get(name) for name in ("ort", "openvino")]
    native = sum(x.total_ns for x in layers if x.backend == "CpuAcc")
    return [
        *(f"{seconds * 1e3:.2f}" if seconds else "not run" for seconds in (us, *others)),
        *(f"{us / seconds:.2f}" if seconds else "not run" for seconds in others),
        f"{sum(x.flops or 0 for x in layers) / us / threads / peak:.0%}",
        f"{native / sum(x.total_ns for x in layers):.0%}",
        f"{error:.0e}",
    ]


def cost_of_profiling(options: Namespace) -> Iterator[str]:
    path = model_path("chain100", options.folder)
    peer = onnxruntime_session(path, 1)
    feed = sample_inputs(peer.get_inputs())
    with (
        InferenceSession(path, threads=1) as on,
        InferenceSession(path, threads=1, profiling=ProfilingOptions(enabled=False)) as off,
    ):
        rivals = {"on": on, "off": off, "ort": peer}
        times = interleaved(
            {n: partial(x.run, None, feed) for n, x in rivals.items()}, options.seconds
        )
    yield table_head(
        *("Model", "Profiled us", "Unprofiled us", "onnxruntime us"),
        *("Profiled over onnxruntime", "Profiling, ns a layer"),
    )
    yield table_row(
        "chain100",
        *(f"{seconds * 1e6:.1f}" for seconds in times.values()),
        f"{times['on'] / times['ort']:.2f}",
        f"{(times['on'] - times['off']) / 100 * 1e9:.0f}",
    )


def cost_of_a_batch(options: Namespace) -> Iterator[str]:
    yield table_head("Model", "Batch 1 ms", "Batch 16 ms", "Ratio")
    for name in ("resnet18", "resnet50", "mobilenetv2", "minilm"):
        with InferenceSession(model_path(name, options.folder), threads=1) as session:
            feeds = {str(n): sample_inputs(session.get_inputs(), batch=n) for n in (1, 16)}
            rivals = {n: partial(session.run, None, feed) for n, feed in feeds.items()}
            one, many = interleaved(rivals, options.seconds, turn_seconds=0.3).values()
        yield table_row(name, f"{one * 1e3:.1f}", f"{many * 1e3:.1f}", f"{many / one:.1f}")
