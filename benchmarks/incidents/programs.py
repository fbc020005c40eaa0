"""A serving loop on each runtime. Tapped ones sample their layers at the default budget."""

import os
import random
import statistics
import time
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from layertap import taps
from layertap.pipe import ProfilingOptions, ProfilingService, Stages

from .models import DEPTH, INPUTS, onnx_file

MIN_CALLS = 50
"""In each phase of a scene, unless that would take too long."""
_WARM_UP_CALLS = 12


def spin(seconds):
    # Processor time is the truer clock on a busy machine, but reading it takes microseconds.
    clock = time.thread_time if seconds > 3e-4 else time.perf_counter
    until = clock() + seconds
    while clock() < until:
        pass


class Program:
    """One process that serves one model, and records a capture."""

    def __init__(self, scene, capture: Path, models: Path, depth=DEPTH, **options):
        self.scene, self.inputs, self.depth = scene, INPUTS.get(scene.model), depth
        self.random = random.Random(zlib.crc32(scene.name.encode()))
        self.calls, self.phases = 0, []
        self.size = getattr(self, f"{scene.shapes}_size")
        self.prepare = lambda feed: feed
        """What the caller does to its inputs, between the calls."""
        self.delays = {}
        """For each slowed layer, a function that is given its seconds and takes some more."""
        self._models = models
        self.load(ProfilingOptions(record=capture), **options)
        for _ in range(_WARM_UP_CALLS):
            self.call()

    def fixed_size(self):
        return self.inputs.usual

    def random_size(self):
        return self.random.choice(self.inputs.random)

    def growing_size(self):
        return self.inputs.random.start + int(self.calls * self.inputs.growth)

    def call(self) -> float:
        """Make one call, and return its seconds."""
        feed = self.prepare(self.inputs and self.inputs.feed(self.size(), self.depth))
        self.calls += 1
        start = time.perf_counter()
        self.run(feed)
        return time.perf_counter() - start

    def serve(self, stretch=1):
        """Serve for one phase of the scene, and note what the caller saw."""
        seconds = stretch * self.scene.seconds * self.random.uniform(0.7, 1.3)
        start, start_cpu, seen = time.monotonic(), time.process_time(), []
        while time.monotonic() < start + (
            seconds if len(seen) >= MIN_CALLS else min(8 * seconds, 4)
        ):
            seen.append(self.call())
        cpu_share = (time.process_time() - start_cpu) / (time.monotonic() - start)
        self.phases.append(
            {"calls": self.calls, "mean_s": statistics.fmean(seen), "cpu_share": cpu_share}
        )

    def shares(self) -> dict[str, float]:
        """Return each layer's share of the time so far."""
        seconds = self.layer_seconds()
        return {name: s / sum(seconds.values()) for name, s in seconds.items()}

    def file(self, **options):
        return onnx_file(self.scene.model, self._models, self.depth, **options)


class Layertap(Program):
    """Our runtime. A slowed layer's delay is served after its stage, and counted in its row."""

    @staticmethod
    def warm():
        import layertap.runtime.backends.cpu_acc.jit.compiler  # noqa: F401

    def load(self, profiling, threads=1, seed=0, options=None, backend=None):
        from layertap.runtime import InferenceSession

        from . import backends

        first = backends.BACKENDS[backend](self) if backend else "CpuAcc"
        self._session = InferenceSession(
            self.file(seed=seed),
            backends=[first, "CpuRef"],
            threads=threads,
            profiling=profiling,
            backend_options=options,
        )

    def run(self, feed):
        self._session.run(None, feed)

    def layer_seconds(self):
        layers = self._session.profiler.statistics().layers
        return {layer.name: layer.p50_ns / 1e9 for layer in layers if layer.p50_ns}

    def close(self):
        self._session.close()


class OnnxRuntime(Program):
    @staticmethod
    def warm():
        import onnxruntime  # noqa: F401

    def load(self, profiling, threads=1, optimise=True, power=False):
        import onnxruntime

        self._service, options = taps.install(profiling), onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        if not optimise:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(str(self.file(power=power)), options)
        self.more_inputs = {"exponent": np.array(2, np.float32)} if power else {}

    def run(self, feed):
        self._session.run(None, feed | self.more_inputs)

    def close(self):
        self._service.close()


class PyTorch(Program):
    @staticmethod
    def warm():
        from . import torch_models  # noqa: F401

    def load(self, profiling, threads=1):
        import torch

        from .torch_models import MODELS

        self._service, self._seconds = taps.install(profiling), defaultdict(list)
        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        self._tensor, self.model = torch.from_numpy, MODELS[self.scene.model](self.depth).eval()
        for name, module in self.model.named_modules():
            if not any(module.children()):
                module.forward = self._delayed(name, module.forward)

    def _delayed(self, name, forward):
        def delayed(x):
            start = time.perf_counter()
            y = forward(x)
            self._seconds[name].append(seconds := time.perf_counter() - start)
            if name in self.delays:
                self.delays[name](seconds)
            return y

        return delayed

    def run(self, feed):
        self.model(*map(self._tensor, feed.values()))

    def layer_seconds(self):
        return {name: statistics.median(each) for name, each in self._seconds.items()}

    def close(self):
        self._service.close()


class Pipeline(Program):
    """Plain Python in `Stages`."""

    STEPS = ("fetch", "decode", "resize", "normalise", "store")

    @staticmethod
    def warm():
        pass

    def load(self, profiling):
        self._service = ProfilingService(profiling).start()
        self._stages = Stages(self._service, "pipeline", self.STEPS)
        self._data = os.urandom(8000)

    def run(self, _):
        with self._stages.run() as lap:
            for name in self.STEPS:
                start = time.perf_counter()
                zlib.compress(self._data)
                if name in self.delays:
                    self.delays[name](time.perf_counter() - start)
                lap()

    def layer_seconds(self):
        return dict.fromkeys(self.STEPS, 1)

    def close(self):
        self._service.close()


PROGRAMS = {"layertap": Layertap, "onnxruntime": OnnxRuntime, "torch": PyTorch, "stages": Pipeline}
