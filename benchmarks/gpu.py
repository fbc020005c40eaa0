"""GpuAcc beside PyTorch's CUDA graphs, on one NVIDIA card: python -m benchmarks.gpu [PART...]

agreement  trained models against onnxruntime; it needs no PyTorch, and runs on PoCL too
speed      five networks in three precisions, with their errors
decoding   a token of SmolLM2-135M in float16
sizes      a first-seen length, batch or image size, against a repeated one
profiling  what default profiling costs
layers     where the time goes

Except in `sizes`, every call starts with its input on the device, and ends when its output is
finished there.
"""

import argparse
import copy
import itertools
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from layertap.pipe import ProfilingOptions
from layertap.runtime import InferenceSession
from layertap.runtime.backends.gpu_acc.stage import SAMPLE_EVERY

from .gpu_sizes import print_first_calls
from .models import FOLDER, model_path, sample_inputs
from .peers import onnxruntime_session
from .timing import interleaved, table_head, table_row

MODES = {"float32": {}, "fast math": {"fast_math": True}, "float16": {"float16": True}}
TOLERANCES = {"float32": 1e-4, "fast math": 1e-2, "float16": 2e-2}
TARGETS = {
    "bert": (1.0, 1.1, 1.0),
    "vit": (1.0, 1.1, 1.0),
    "convnext": (0.9, 1.0, 1.1),
    "resnet50": (1.0, 1.0, 1.0),
    "mobilenetv2": (1.0, 1.0, 1.0),
}
"""For each mode, the most that GpuAcc may take, as a share of the CUDA graph's time."""
BATCHES = 1, 32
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
        self.backend = self.session.runtime.device_spec.backend("GpuAcc")
        self._make_arrays(batch)

    def with_batch(self, batch):
        """Return a call of the same session with another batch."""
        other = copy.copy(self)
        other._make_arrays(batch)
        return other

    def _make_arrays(self, batch):
        self.feed = sample_inputs(self.session.get_inputs(), batch)
        self.inputs = {name: self.backend.to_device(x) for name, x in self.feed.items()}
        first = self.session.runtime.enqueue_workload(self.session.network_id, self.inputs)
        self.outputs = {name: self.backend.empty(x.shape, x.dtype) for name, x in first.items()}

    def __call__(self):
        self.session.runtime.enqueue_workload(self.session.network_id, self.inputs, self.outputs)

    def error(self, wanted):
        """Return the first output's largest error, as a share of its largest value."""
        self()
        return _error(self.backend.to_host(next(iter(self.outputs.values()))), wanted)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.session.close()


def seeded_paths(folder, *names):
    """Return the files of gpu_models.py's networks. Those that are missing are exported at once."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: Path(folder, f"{name}.seeded.onnx") for name in names}
    command = sys.executable, "-W", "ignore", "-m", "benchmarks.gpu_models"
    missing = [name for name, path in paths.items() if not path.exists()]
    for export in [subprocess.Popen([*command, name, folder]) for name in missing]:
        export.wait()
    return paths


def agreement(folder, seconds):
    """Print each model's largest relative error against onnxruntime."""
    for name in ("resnet18", "resnet50", "mobilenetv2", "minilm"):
        path = model_path(name, folder)
        peer = onnxruntime_session(path, 0)
        for batch, (mode, options) in itertools.product((1, 8), MODES.items()):
            with GpuAccCall(path, batch, **options) as ours:
                error = ours.error(peer.run(None, ours.feed)[0])
            print(f"{name} batch {batch}, {mode}: {error:.1e}{_verdict(error, TOLERANCES[mode])}")


def speed(folder, seconds, names=tuple(TARGETS)):
    """Print GpuAcc's time as it comes, with no tuning, beside a CUDA graph of each precision."""
    from .gpu_models import cuda_graph, example_inputs, network

    print(table_head("Model, batch", "Mode", "ms", "CUDA graph", "Ratio", "Error", "Launches"))
    for name, path in seeded_paths(folder, *names).items():
        model, reference, pairs = network(name), onnxruntime_session(path, 0), []
        with ExitStack() as stack:
            ours = {mode: stack.enter_context(GpuAccCall(path, 1, **MODES[mode])) for mode in MODES}
            for batch in BATCHES:
                calls = {mode: call.with_batch(batch) for mode, call in ours.items()}
                wanted = reference.run(None, calls["float32"].feed)[0]
                for (mode, call), target in zip(calls.items(), TARGETS[name], strict=True):
                    replay, _ = cuda_graph(model, example_inputs(model, batch), mode)
                    pairs.append(
                        (f"{name}, {batch}", mode, call, replay, call.error(wanted), target)
                    )
            for title, mode, call, replay, error, target in pairs:
                mine, theirs = interleaved({"ours": call, "graph": replay}, seconds).values()
                cells = (
                    *(f"{mine * 1e3:.3f}", f"{theirs * 1e3:.3f}"),
                    f"{mine / theirs:.2f}{_verdict(mine / theirs, target)}",
                    f"{error:.1e}{_verdict(error, TOLERANCES[mode])}",
                )
                print(table_row(title, mode, *cells, _launches(call)), flush=True)


class Generation:
    """Greedy generation on GpuAcc in float16. The cache grows in new arrays on the device."""

    def __init__(self, path, prompt):
        options = {"GpuAcc": {"tuning_file": False, "float16": True}}
        self.session = InferenceSession(path, backends=["GpuAcc"], backend_options=options)
        self.backend = self.session.runtime.device_spec.backend("GpuAcc")
        self.prompt, self._caches = prompt, self.session.get_inputs()[3:]
        self._presents = [output.name for output in self.session.get_outputs()[1:]]

    def feed(self, ids, past, caches):
        """The inputs for these tokens after so many others."""
        total = past + ids.shape[1]
        return {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total)[None],
            **{info.name: cache for info, cache in zip(self._caches, caches, strict=True)},
        }

    def __call__(self, count):
        """Write `count` tokens. Return the last step's inputs and logits."""
        (_, heads, _, size), gpu, ids, past = self._caches[0].shape, self.backend, self.prompt, 0
        caches = [np.empty((1, heads, 0, size), np.float32)] * len(self._caches)
        for _ in range(count):
            feed, past = self.feed(ids, past, caches), past + ids.shape[1]
            caches = [gpu.empty((1, heads, past, size)) for _ in caches]
            into = dict(zip(self._presents, caches, strict=True))
            results = self.session.runtime.enqueue_workload(self.session.network_id, feed, into)
            ids = results["logits"][:, -1:].argmax(-1)
        return feed, results["logits"]


def decoding(folder, seconds):
    """Print the time of a greedy token, as the cache grows from 120 to 136."""
    from .gpu_models import TOKENS, cuda_graph, eager_generation, example_inputs, network

    (path,), model, count = seeded_paths(folder, "smollm2").values(), network("smollm2"), 16
    replay, logits = cuda_graph(model, example_inputs(model, 1), "float16")
    ours = Generation(path, np.random.default_rng(0).integers(3, 100, (1, TOKENS - 8)))
    with ours.session:
        feed, got = ours(1 + count)
        feed = {name: ours.backend.to_host(x) if "past" in name else x for name, x in feed.items()}
        error = _error(got, onnxruntime_session(path, 0).run(["logits"], feed)[0])
        rivals = {
            "our prompt": lambda: ours(1),
            "our text": lambda: ours(1 + count),
            "their prompt": eager_generation(model, ours.prompt, 1),
            "their text": eager_generation(model, ours.prompt, 1 + count),
            "graph": lambda: (replay(), logits.argmax().item()),
        }
        times = interleaved(rivals, seconds)
    mine, eager = ((times[f"{x} text"] - times[f"{x} prompt"]) / count for x in ("our", "their"))
    print(
        f"a token: {mine * 1e3:.2f} ms, error {error:.1e}{_verdict(error, TOLERANCES['float16'])}; "
        f"{mine / eager:.2f} of generate()'s {eager * 1e3:.2f} ms{_verdict(mine / eager, 0.5)}; "
        f"{mine / times['graph']:.2f} of a CUDA graph's {times['graph'] * 1e3:.2f} ms"
    )


def sizes(folder, seconds):
    print_first_calls(*seeded_paths(folder, "minilm", "mobilenetv2").values())


def profiling(folder, seconds):
    """Print the overhead of default profiling.

    It compares means over whole sampling periods, since a median would never see a timed inference.
    Two identical sessions can differ by 1% for as long as they live, so each trial has new ones.
    """
    for name, path in seeded_paths(folder, "mobilenetv2", "resnet50").items():
        trials, deadline = [], time.perf_counter() + seconds
        while len(trials) < 3 or time.perf_counter() < deadline:
            with ExitStack() as stack:
                calls = [
                    stack.enter_context(GpuAccCall(path, 1, on)) for on in (False, True, False)
                ]
                trials.append(_means_in_turn(calls))
        before, during, after = np.transpose(trials)
        costs, noise = during / np.sqrt(before * after) - 1, after / before - 1
        print(
            f"{name} batch 1, {len(trials)} trials: off {np.median(before) * 1e3:.3f} ms, "
            f"default {_spread(costs)}, off again {_spread(noise)}"
            f"{_verdict(np.median(costs), 0.03)}"
        )


def layers(folder, seconds):
    """Print each model's device time by operator."""
    for name, path in seeded_paths(folder, *TARGETS).items():
        for batch, (mode, options) in itertools.product(BATCHES, MODES.items()):
            with GpuAccCall(path, batch, sample_every=1, **options) as ours:
                interleaved({name: ours}, seconds / 10)
                by_op = Counter()
                for layer in ours.session.profiler.statistics().layers:
                    by_op[layer.op] += layer.p50_ns
            shares = ", ".join(f"{op} {ns / 1e3:.0f}" for op, ns in by_op.most_common() if ns)
            print(f"{name} batch {batch}, {mode}, µs: {shares}")


def _error(got, wanted):
    return np.abs(got - wanted).max() / np.abs(wanted).max()


def _launches(call):
    before = call.backend.context.totals.launches
    call()
    return call.backend.context.totals.launches - before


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


def _verdict(value, target):
    return "" if target is None else f"  ({'met' if value <= target else 'MISSED'}: {target:g})"


def main():
    parts = {x.__name__: x for x in (agreement, speed, decoding, sizes, profiling, layers)}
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
