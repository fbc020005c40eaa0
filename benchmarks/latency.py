"""The time of one inference. Each part gives the lines of a Markdown table."""

import itertools
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession

from .models import ENCODERS, model_path, sample_inputs
from .peak import loaded_peak_flops, peak_flops
from .peers import onnxruntime_session, openvino_call, torch_bfloat16_call
from .timing import interleaved, table_head, table_row, timed_rounds

MODELS = [
    "resnet18",
    "resnet50",
    "resnext50",
    "mobilenetv2",
    "minilm:16",
    "minilm:128",
    "minilm_int8:128",
]


def against_peers(options: Namespace) -> Iterator[str]:
    yield _peaks("float32", "int8")
    yield table_head(
        *("Model", "Threads", "layertap ms", "onnxruntime ms", "OpenVINO ms"),
        *("Over onnxruntime", "Over OpenVINO", "Of peak", "On CpuAcc", "Error"),
    )
    kinds = []
    for model in options.models:
        name, _, tokens = model.partition(":")
        path = Path(name) if name.endswith(".onnx") else model_path(name, options.folder)
        peak = peak_flops("int8" if "int8" in path.stem else "float32")
        for threads in options.threads:
            title = path.stem + (f", {tokens} tokens" if tokens else "")
            cells, layers = _compare(path, int(tokens or 128), threads, peak, options)
            yield table_row(title, threads, *cells)
            kinds += [table_row(title, threads, *x) for x in _by_kind(layers, threads * peak)]
    if options.by_kind:
        yield f"\nThe float32 peak with operands from the cache: {loaded_peak_flops() / 1e9:.0f}\n"
        yield table_head("Model", "Threads", "Operator", "ms", "Of the time", "Of peak")
        yield from kinds


def _by_kind(layers, peak: float) -> Iterator[list[str]]:
    """For each operator that takes a noticeable part of the time, its layers' medians summed."""
    seconds, flops = Counter(), Counter()
    for layer in layers:
        seconds[layer.op] += (layer.p50_ns or 0) / 1e9
        flops[layer.op] += layer.flops or 0
    for op, spent in seconds.most_common():
        if (share := spent / seconds.total()) >= 0.005:
            yield [op, f"{spent * 1e3:.1f}", f"{share:.1%}", f"{flops[op] / spent / peak:.0%}"]


def _compare(path: Path, tokens: int, threads: int, peak: float, options: Namespace):
    """The cells of a row, and the statistics of layertap's layers."""
    peer = onnxruntime_session(path, threads)
    feed = sample_inputs(peer.get_inputs(), tokens=tokens, model=path.stem)
    wanted = peer.run(None, feed)
    with InferenceSession(path, threads=threads) as session:
        error = _error(session.run(None, feed), wanted)
        rivals = {"us": partial(session.run, None, feed), "ort": partial(peer.run, None, feed)}
        if options.openvino:
            rivals["openvino"] = openvino_call(path, threads, feed)
        times = interleaved(rivals, options.seconds)
        layers = session.profiler.statistics().layers
    native = sum(x.total_ns for x in layers if x.backend == "CpuAcc")
    return [
        *_times_and_ratios(times, "ort", "openvino"),
        f"{sum(x.flops or 0 for x in layers) / times['us'] / threads / peak:.0%}",
        f"{native / sum(x.total_ns for x in layers):.0%}",
        f"{error:.0e}",
    ], layers


def _peaks(*kinds: str) -> str:
    peaks = (f"{peak_flops(kind) / 1e9:.0f} in {kind}" for kind in kinds)
    return f"One core's measured peak, in billions of operations a second: {', '.join(peaks)}\n"


def _error(found, wanted) -> float:
    pairs = zip(found, wanted, strict=True)
    return max(np.abs(np.subtract(a, b, dtype=float)).max() / np.abs(b).max() for a, b in pairs)


def fast_math(options: Namespace) -> Iterator[str]:
    """Against onnxruntime's float32, and the bfloat16 of PyTorch and OpenVINO."""
    yield _peaks("bfloat16")
    yield table_head(
        *("Model", "Threads", "fast_math ms", "onnxruntime ms", "PyTorch ms", "OpenVINO ms"),
        *("Over onnxruntime", "Over PyTorch", "Over OpenVINO", "Of peak"),
        *("Error", "PyTorch's error"),
    )
    for name, threads in itertools.product(ENCODERS, options.threads):
        path, fast = model_path(name, options.folder), {"CpuAcc": {"fast_math": True}}
        peer = onnxruntime_session(path, threads)
        feed = sample_inputs(peer.get_inputs())
        with InferenceSession(path, threads=threads, backend_options=fast) as session:
            rivals = {"us": partial(session.run, None, feed), "ort": partial(peer.run, None, feed)}
            rivals["torch"] = torch_bfloat16_call(name, threads, feed)
            if options.openvino:
                rivals["openvino"] = openvino_call(path, threads, feed, "bf16")
            wanted = rivals["ort"]()
            errors = _error(rivals["us"](), wanted), _error([rivals["torch"]()], wanted)
            times = interleaved(rivals, options.seconds)
            flops = sum(x.flops or 0 for x in session.profiler.statistics().layers)
        yield table_row(
            name,
            threads,
            *_times_and_ratios(times, "ort", "torch", "openvino"),
            f"{flops / times['us'] / threads / peak_flops('bfloat16'):.0%}",
            *(f"{error:.0e}" for error in errors),
        )


def split_products(options: Namespace) -> Iterator[str]:
    """That option off and on, over onnxruntime. AMX's speed varies, so this gives the spread."""
    yield table_head(
        *("Model", "Threads", "Rounds"),
        *(f"{state}, {which}" for state in ("Off", "On") for which in ("best", "median", "worst")),
    )
    for name, threads in itertools.product(["resnet50_seeded", *ENCODERS], options.threads):
        path = model_path(name, options.folder)
        peer = onnxruntime_session(path, threads)
        feed = sample_inputs(peer.get_inputs())
        settings = [{"CpuAcc": {"split_products": state}} for state in (False, True)]
        with (
            InferenceSession(path, threads=threads, backend_options=settings[0]) as off,
            InferenceSession(path, threads=threads, backend_options=settings[1]) as on,
        ):
            rivals = [partial(session.run, None, feed) for session in (peer, off, on)]
            times = np.array(timed_rounds(rivals, options.seconds))
        ratios = np.quantile(times[:, 1:] / times[:, :1], [0, 0.5, 1], axis=0)
        yield table_row(name, threads, len(times), *(f"{x:.2f}" for x in ratios.T.flat))


def _times_and_ratios(times: dict[str, float], *peers: str) -> list[str]:
    us, others = times["us"], [times.get(name) for name in peers]
    return [
        *(f"{seconds * 1e3:.2f}" if seconds else "not run" for seconds in (us, *others)),
        *(f"{us / seconds:.2f}" if seconds else "not run" for seconds in others),
    ]


def cost_of_special_values(options: Namespace) -> Iterator[str]:
    """An image with NaN, infinity or subnormals in it, over an ordinary one."""
    values = {"NaN": np.nan, "infinity": np.inf, "subnormal": 1e-40}
    places = {"One {}": np.s_[0, 0, 112, 112], "All {}": np.s_[...]}
    titles = [place.format(value) for value in values for place in places]
    yield table_head("Model", *titles)
    for name in ("resnet18_seeded", "mobilenetv2"):
        with InferenceSession(model_path(name, options.folder), threads=1) as session:
            (plain,) = sample_inputs(session.get_inputs()).values()
            images = {title: plain.copy() for title in ("plain", *titles)}
            for value, place in itertools.product(values, places):
                images[place.format(value)][places[place]] = values[value]
            rivals = {
                title: partial(session.run, None, {"input": x}) for title, x in images.items()
            }
            times = interleaved(rivals, options.seconds)
        yield table_row(name, *(f"{times[title] / times['plain']:.2f}" for title in titles))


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
