"""GpuAcc beside PyTorch with cuDNN, on one NVIDIA card: python -m benchmarks.gpu [PART...]

agreement  the four models against onnxruntime; it needs no PyTorch, and runs on PoCL too
speed      against PyTorch, and tuned against untuned
profiling  what default profiling costs
layers     where the time goes

Every call starts with its input on the device, and ends when its output is finished there.
"""

import argparse
import copy
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession
from layertap.runtime.backends.gpu_acc.stage import SAMPLE_EVERY

from .models import FOLDER, model_path, sample_inputs
from .peers import onnxruntime_session
from .timing import interleaved

CASES = [("resnet50", 1), ("resnet50", 32), ("mobilenetv2", 1), ("mobilenetv2", 32)]
TARGETS = {
    ("resnet50", 1, "float32"): 1.0,
    ("mobilenetv2", 1, "float32"): 0.33,
    ("resnet50", 32, "float32"): 1.5,
    ("resnet50", 32, "fast math"): 1.0,
}
"""The most that GpuAcc may take, as a share of PyTorch's eager float32."""
MODES = {"float32": False, "fast math": True}
TOLERANCES = {"float32": 1e-4, "fast math": 1e-2}
TURN, ROUND = 32, 2 * SAMPLE_EVERY
"""In inferences. Left alone, the pump would work less often than once a round."""


class GpuAccCall:
    """A callable that runs one GpuAcc inference, with its inputs and outputs on the device."""

    def __init__(self, path, batch, profiling=True, **options):
        self.session = InferenceSession(
            path,
            backends=["GpuAcc"],
            profiling=ProfilingOptions(enabled=profiling),
            backend_options={"GpuAcc": {"tuning_file": False, **options}},
        )
        self.backend = backend = self.session.runtime.device_spec.backend("GpuAcc")
        self.feed = sample_inputs(self.session.get_inputs(), batch)
        self._inputs = {name: backend.to_device(x) for name, x in self.feed.items()}
        first = self.session.runtime.enqueue_workload(self.session.network_id, self._inputs)
        self.outputs = {name: backend.empty(x.shape, x.dtype) for name, x in first.items()}

    def __call__(self):
        self.session.runtime.enqueue_workload(self.session.network_id, self._inputs, self.outputs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.session.close()


def pytorch_calls(name, batch):
    """Return callables that run torchvision's equivalent network, eagerly and as CUDA graphs.

    cuDNN chooses its algorithms by measurement.
    """
    import torch
    import torchvision
    from torch.fx.experimental.optimization import fuse

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.get_model(name.replace("v2", "_v2")).eval()
    folded = fuse(copy.deepcopy(model)).cuda().to(memory_format=torch.channels_last)
    model, x = model.cuda(), torch.randn(batch, 3, 224, 224, device="cuda")

    def allow_tf32(allowed):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed

    def finished(call, *kept):
        return lambda: (call(), torch.cuda.synchronize(), kept)

    def graphed(model, x, tf32):
        allow_tf32(tf32)
        for _ in range(3):
            model(x)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            model(x)
        allow_tf32(False)
        return finished(graph.replay, model, x)

    return {
        "float32 eager": finished(lambda: model(x)),
        "float32 graph": graphed(model, x, False),
        "tf32 graph": graphed(model, x, True),
        "tf32 graph, folded": graphed(folded, x.to(memory_format=torch.channels_last), True),
    }


def agreement(folder, seconds):
    """Print each model's largest relative error against onnxruntime."""
    for name in ("resnet18", "resnet50", "mobilenetv2", "minilm"):
        path = model_path(name, folder)
        peer = onnxruntime_session(path, 0)
        for batch, (mode, fast) in ((b, m) for b in (1, 8) for m in MODES.items()):
            with GpuAccCall(path, batch, fast_math=fast) as ours:
                ours()
                (got,) = map(ours.backend.to_host, ours.outputs.values())
                (wanted,) = peer.run(None, ours.feed)
            error = np.abs(got - wanted).max() / np.abs(wanted).max()
            print(f"{name} batch {batch}, {mode}: {error:.1e}{_verdict(error, TOLERANCES[mode])}")


def speed(folder, seconds):
    """Print GpuAcc's time, untuned and tuned, as ratios to PyTorch's."""
    choices = {
        "by rule": {"heuristics_file": False},
        "default": {},
        "tuned": {"tuning_level": "normal"},
    }
    for name, batch in CASES:
        with ExitStack() as stack:
            ours = {
                (mode, choice): stack.enter_context(
                    GpuAccCall(model_path(name, folder), batch, fast_math=fast, **options)
                )
                for mode, fast in MODES.items()
                for choice, options in choices.items()
            }
            theirs = pytorch_calls(name, batch)
            times = interleaved(ours | theirs, seconds)
            flops = sum(layer.flops or 0 for layer in _layers(ours["float32", "tuned"]))
        print(f"\n{name} batch {batch}, {flops / 1e9:.2f} GFLOP")
        print("  PyTorch:", "; ".join(f"{peer} {times[peer] * 1e3:.3f} ms" for peer in theirs))
        for key in ours:
            ratios = " ".join(f"{times[key] / times[peer]:.2f}x" for peer in theirs)
            target = TARGETS.get((name, batch, key[0]))
            print(
                f"  {', '.join(key):20}{times[key] * 1e3:7.3f} ms {flops / times[key] / 1e12:5.1f} "
                f"TFLOP/s  {ratios}{_verdict(times[key] / times['float32 eager'], target)}"
            )


def profiling(folder, seconds):
    """Print the overhead of default profiling.

    It compares means over whole sampling periods, since a median would never see a timed inference.
    Two identical sessions can differ by 1% for as long as they live, so each trial has new ones.
    """
    for name, batch in CASES:
        path, trials, deadline = model_path(name, folder), [], time.perf_counter() + seconds
        while len(trials) < 3 or time.perf_counter() < deadline:
            with ExitStack() as stack:
                calls = [
                    stack.enter_context(GpuAccCall(path, batch, on)) for on in (False, True, False)
                ]
                trials.append(_means_in_turn(calls))
        before, during, after = np.transpose(trials)
        costs, noise = during / np.sqrt(before * after) - 1, after / before - 1
        print(
            f"{name} batch {batch}, {len(trials)} trials: off {np.median(before) * 1e3:.3f} ms, "
            f"default {_spread(costs)}, off again {_spread(noise)}"
            f"{_verdict(np.median(costs), 0.03)}"
        )


def layers(folder, seconds):
    """Print each model's device time by operator."""
    with tempfile.TemporaryDirectory() as scratch:
        options = {"tuning_level": "normal", "tuning_file": Path(scratch, "t"), "sample_every": 1}
        for name, batch in (*CASES, ("minilm", 1), ("minilm", 32)):
            with GpuAccCall(model_path(name, folder), batch, **options) as ours:
                interleaved({name: ours}, seconds / 10)
                by_op = {}
                for layer in _layers(ours):
                    kind = "depthwise" if "depthwise" in layer.name else layer.op
                    by_op[kind] = by_op.get(kind, 0) + layer.p50_ns
            ranked = sorted(by_op.items(), key=lambda pair: -pair[1])
            shares = ", ".join(f"{op} {ns / 1e3:.0f}" for op, ns in ranked if ns)
            print(f"{name} batch {batch}, µs: {shares}")


def _means_in_turn(calls):
    """The mean seconds of each call, over whole rounds.

    The host's speed drifts by more than profiling costs, so turns are short. A profiler's threads
    are set to work in its own first turn of a round, or they would slow whichever turn they met.
    """
    for call in calls:
        for _ in range(SAMPLE_EVERY // 2):  # past the denser sampling of the start
            call()
        call.session.runtime.profiling_service.flush()
    turns, deadline = [], time.perf_counter() + 2
    while time.perf_counter() < deadline:
        turns += [[_turn(call, not turn) for call in calls] for turn in range(ROUND // TURN)]
    return np.mean(turns, axis=0)


def _spread(shares):
    return "{:+.1%} (quartiles {:+.1%} to {:+.1%})".format(*np.percentile(shares, [50, 25, 75]))


def _turn(call, wake):
    """Return the mean seconds of TURN calls. With `wake`, the profiler's threads work meanwhile."""
    start = time.perf_counter()
    if wake:
        call.session.runtime.profiling_service.flush(timeout_s=0)
    for _ in range(TURN):
        call()
    return (time.perf_counter() - start) / TURN


def _layers(ours):
    return ours.session.profiler.statistics().layers


def _verdict(value, target):
    return "" if target is None else f"  ({'met' if value <= target else 'MISSED'}: {target:g})"


def main():
    parts = {part.__name__: part for part in (agreement, speed, profiling, layers)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the models are kept")
    parser.add_argument("--seconds", type=float, default=5.0, help="for each comparison")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in arguments.parts or parts:
        print(f"\n== {name}")
        parts[name](arguments.folder, arguments.seconds)


if __name__ == "__main__":
    main()
