"""Provokes incidents with real runs, and checks what `layertap explain` makes of their captures.

python -m benchmarks.incidents [--model FILE --layer NAME] [--rounds N] [INCIDENT...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from layertap.analysis.statistics.change_points import WINDOWS
from layertap.cli.demo import REGRESSED_LAYER
from layertap.cli.inputs.demo_network import classifier
from layertap.cli.inputs.model_inputs import feeds_for
from layertap.pipe import ProfilingOptions
from layertap.runtime import Graph, InferenceSession, load_model
from layertap.runtime.backends import Backend, LayerwiseFactory, Segment
from layertap.runtime.backends.cpu_acc import CpuAcc


@dataclass
class Scene:
    """One run's network, and the capture that it leaves."""

    graph: Graph
    layer: str
    count: int
    capture: Path

    @contextmanager
    def session(self, *first_backends, file="1.ltap"):
        """Gives a function that runs one inference, with the shapes that it is told."""
        options = ProfilingOptions(record=self.capture / file)
        backends = [*first_backends, "CpuAcc", "CpuRef"]
        with InferenceSession(self.graph, backends=backends, threads=1, profiling=options) as open_:
            feeds = {}

            def infer(*shapes):
                if shapes not in feeds:
                    feeds[shapes] = feeds_for(open_.get_inputs(), [], list(shapes))
                open_.run(None, feeds[shapes])

            yield infer

    def repeat(self, infer, count=None):
        for _ in range(count or self.count // 2):
            infer()

    def slowed(self, extra):
        """Run with `layer` taking `extra(inference)` times its own time longer."""
        scale, calls = self.row_over_kernel(), iter(range(self.count))
        backend = tampering(self.layer, lambda seconds: seconds * scale * extra(next(calls)))
        with self.session(backend) as infer:
            self.repeat(infer, self.count)

    def row_over_kernel(self):
        """The tampered row holds its way through Python too, which must be slowed with it."""
        kernel_s = []
        backends = [tampering(self.layer, lambda s: kernel_s.append(s) or 0), "CpuAcc", "CpuRef"]
        with InferenceSession(self.graph, backends=backends, threads=1) as session:
            feeds = feeds_for(session.get_inputs(), [], [])
            self.repeat(lambda: session.run(None, feeds), max(self.count // 10, 20))
            (row,) = (x for x in session.profiler.statistics().layers if x.name == self.layer)
        return row.p50_ns / 1e9 / np.median(kernel_s)

    def explain(self, *options):
        command = [sys.executable, "-m", "layertap", "explain", self.capture, "--json", *options]
        return json.loads(subprocess.check_output(command))

    def near(self, finding, onset, windows=1):
        return abs(finding["onset_inference"] - onset) <= windows * self.count / WINDOWS


def tampering(name, extra):
    """A backend that runs one layer on CpuAcc's kernel, then spins for `extra(its seconds)`."""

    class Factory(LayerwiseFactory):
        def __init__(self, inner):
            self.inner = inner

        def create_workload(self, layer, tensors):
            slots = [i for i, x in enumerate(layer.inputs) if x and tensors[x].value is None]
            names = tuple(layer.inputs[slot] for slot in slots)
            stage = self.inner.compile(Segment((layer,), names, layer.writes, tensors))
            runner = stage.create_runner(np.zeros(len(stage.rows), np.int64))

            def run(*inputs):
                start = time.perf_counter()
                outputs = runner.run([inputs[slot] for slot in slots], None, False)
                done = time.perf_counter()
                until = done + extra(done - start)
                while time.perf_counter() < until:
                    pass
                return tuple(outputs)

            return run

    class Tampered(Backend):
        name, takes_fused_layers = "Tampered", True

        def decline(self, layer, tensors):
            return None if layer.name == name else "it takes one layer only"

        def create_workload_factory(self, network_id):
            return Factory(CpuAcc(self.settings).create_workload_factory(network_id))

    return Tampered


def blamed(findings):
    return [finding for finding in findings if finding["layer"]]


def step(scene):
    scene.slowed(lambda n: 0.3 * (n >= scene.count // 2))
    found = scene.explain()["findings"]
    return found and found[0]["layer"] == scene.layer and scene.near(found[0], scene.count // 2)


def creep(scene):
    onset = scene.count // 3
    scene.slowed(lambda n: max(n - onset, 0) / (scene.count - onset) * 0.6)
    found = blamed(scene.explain()["findings"])
    return [f["layer"] for f in found] == [scene.layer] and scene.near(found[0], onset, WINDOWS / 8)


def tokens(scene):
    scene.graph = encoder()
    with scene.session() as infer:
        for length in (16, 128):
            scene.repeat(lambda: infer(f"tokens={length}x128"))  # noqa: B023
    return only(scene, "input_shape")


def neighbour(scene):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # the busy process inherits it
    try:
        with scene.session() as infer:
            scene.repeat(infer)
            with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as busy:
                try:
                    scene.repeat(infer)
                finally:
                    busy.kill()
    finally:
        os.sched_setaffinity(0, cores)
    return only(scene, "cpu_contention")


def fallback(scene):
    with scene.session() as infer:
        scene.repeat(infer)
    willing = CpuAcc.decline
    CpuAcc.decline = lambda self, x, tensors: (
        "staged" if x.name == scene.layer else willing(self, x, tensors)
    )
    try:
        with scene.session(file="2.ltap") as infer:
            scene.repeat(infer)
    finally:
        CpuAcc.decline = willing
    found = blamed(scene.explain()["findings"])
    keys = "cause", "layer", "previous_backend", "backend", "reason"
    expected = ["backend_fallback", scene.layer, "CpuAcc", "CpuRef", "staged"]
    return found and [found[0][key] for key in keys] == expected and found[0]["delta_ns"] > 0


def outlier(scene):
    scene.count = max(scene.count, 1000)
    scene.slowed(lambda n: 50 * (n % 1000 == 700))
    # Outliers come from what the history kept unasked.
    answer = scene.explain()
    kept = {o["inference"]: o["held_up_in"] for o in answer["networks"][0]["outliers"]}
    held_up = {kept.get(n) for n in range(700, scene.count, 1000)}
    return held_up == {scene.layer} and not blamed(answer["findings"])


def queue(scene):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # so that the session makes one handle alone
    with scene.session() as infer, ThreadPoolExecutor(2) as pool:
        os.sched_setaffinity(0, cores)
        scene.repeat(infer)
        list(pool.map(lambda _: infer(), range(scene.count // 2)))
    return only(scene, "lock_wait")


def nothing(scene):
    with scene.session() as infer:
        scene.repeat(infer, scene.count)
    return not blamed(scene.explain()["findings"])


def only(scene, cause):
    found = scene.explain()["findings"]
    return found and found[0]["cause"] == cause and not blamed(found)


def encoder(width=128):
    """Two blocks of attention, for any number of tokens."""
    graph, random = Graph("encoder"), np.random.default_rng(0)

    def dense(x):
        return graph.add_layer("MatMul", x, random.normal(0, 0.1, (width, width)).astype("f"))

    x = graph.add_input("tokens", ["length", width])
    for _ in range(2):
        scores = graph.add_layer("MatMul", dense(x), graph.add_layer("Transpose", dense(x)))
        x = graph.add_layer("MatMul", graph.add_layer("Softmax", scores), dense(x))
        x = dense(graph.add_layer("Tanh", dense(x)))
    graph.add_output(x)
    return graph


INCIDENTS = {
    f.__name__: f for f in (step, creep, tokens, neighbour, fallback, outlier, queue, nothing)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("incidents", nargs="*", help=f"of {', '.join(INCIDENTS)}; default: all")
    parser.add_argument("--model", type=Path, help="default: the demo's network")
    parser.add_argument("--layer", default=REGRESSED_LAYER, help="the layer to tamper with")
    parser.add_argument("--inferences", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--keep", type=Path, help="leave the captures in this folder")
    options = parser.parse_args()
    if unknown := sorted(set(options.incidents) - set(INCIDENTS)):
        parser.error(f"there is no incident {unknown[0]!r}; there are: {', '.join(INCIDENTS)}")
    graph = load_model(options.model) if options.model else classifier()[0]
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.incidents or INCIDENTS:
            right = 0
            for number in range(options.rounds):
                capture = (options.keep or Path(scratch)) / f"{graph.name}-{name}-{number}"
                capture.mkdir(parents=True, exist_ok=True)
                scene = Scene(graph, options.layer, options.inferences, capture)
                if INCIDENTS[name](scene):
                    right += 1
                else:
                    said = [
                        (f["summary"], f["onset_inference"]) for f in scene.explain()["findings"]
                    ]
                    print(f"  {capture.name} was wrong: {said}", flush=True)
            print(f"{name:10} right {right} of {options.rounds}", flush=True)


if __name__ == "__main__":
    main()
