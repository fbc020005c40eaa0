"""The runtime's own costs and limits: `python -m benchmarks.runtime [PART ...]`."""

import argparse
import gc
import statistics
import sys
import time
import tracemalloc
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from layertap.runtime import Graph, InferenceSession, Runtime, load_model, optimize

from .models import FOLDER, model_path, sample_inputs
from .peers import onnxruntime_session
from .timing import machine, parse_parts, resident_bytes

MB = 1e6
LINEAR = 2.0
"""What a layer may cost in a graph ten times as large. Quadratic growth would make it 10."""


def agreement(folder):
    """Each model, loaded once, against onnxruntime; and how its time is accounted for."""
    sizes = [(batch, tokens) for batch in (1, 3) for tokens in (1, 7, 128, 512)]
    for name in ("resnet18", "resnet50", "mobilenetv2", "minilm", "minilm_int8"):
        path, errors = model_path(name, folder), []
        with InferenceSession(path) as ours:
            theirs = onnxruntime_session(path, 1)
            for batch, tokens in sizes if "minilm" in name else [(1, 0), (3, 0)]:
                feed = sample_inputs(ours.get_inputs(), batch, tokens, name)
                wanted = theirs.run(None, feed)[0]
                errors.append(np.abs(ours.run(None, feed)[0] - wanted).max() / np.abs(wanted).max())
            summary = ours.profiler.statistics()
        fast = sum(row.total_ns for row in summary.layers if row.backend == "CpuAcc")
        print(
            f"{name:12} worst error {max(errors):.1e} of the largest output, "
            f"{fast / summary.total_ns:.1%} of the time on CpuAcc, "
            f"{summary.remainder_ns / summary.total_ns:.2%} in no row"
        )


def cycles(folder):
    """1,000 loads and unloads of MobileNetV2, with one inference each."""
    with Runtime() as runtime:
        optimized = optimize(load_model(model_path("mobilenetv2", folder)))
        feed, sizes = sample_inputs(optimized.graph.inputs), []
        for cycle in range(1100):
            network = runtime.load_network(optimized)
            runtime.enqueue_workload(network, feed)
            runtime.unload_network(network)
            if cycle % 100 == 99:
                runtime.profiling_service.flush()
                gc.collect()
                sizes.append(resident_bytes() / MB)
    print("resident MB after each 100 cycles:", " ".join(f"{size:.0f}" for size in sizes))
    print(f"growth over the last 1,000: {sizes[-1] - sizes[0]:+.1f} MB")


def _chain(layers):
    graph = Graph("chain")
    x = graph.add_input("x", [1, 16])
    for index in range(layers):
        dense = ("MatMul", x, np.eye(16, dtype=np.float32))
        x = graph.add_layer(*(dense if index % 2 else ("Softmax", x)))
    graph.add_output(x)
    return graph


def growth(folder):
    """Time and memory for each layer, at the usual size and at ten times that.

    The verdict compares the large graph with ten small ones. One alone fits the processor's cache.
    """
    for backend in ("CpuAcc", "GpuAcc"):
        _each_layer(backend, 1, 2)  # compiles the kernels
        sizes = (1, 2_000), (10, 2_000), (1, 20_000)
        costs = [_each_layer(backend, *size) for size in sizes]
        for (graphs, layers), (load_s, run_s, peak) in zip(sizes, costs, strict=True):
            print(
                f"{backend}, {graphs:2} of {layers:6,} layers, each: load {load_s * 1e6:.0f} µs, "
                f"run {run_s * 1e9:.0f} ns, peak memory {peak / 1e3:.1f} kB"
            )
        if (worst := max(costs[2] / costs[1])) > LINEAR:
            sys.exit(f"MISSED: a layer of the larger graph costs {worst:.1f} times as much")


def _each_layer(backend, graphs, layers):
    """Processor seconds to load, seconds to run, and bytes at the peak of one graph."""
    graph, feed = _chain(layers), {"x": np.ones((1, 16), np.float32)}
    start = partial(InferenceSession, graph, backends=[backend], threads=1)
    with ExitStack() as stack:
        started = time.process_time()
        sessions = [stack.enter_context(start()) for _ in range(graphs)]

        def run():
            for session in sessions:
                session.run(None, feed)

        run()
        load_s = time.process_time() - started
        run_s = statistics.median(_seconds(run) for _ in range(15))
    tracemalloc.start()
    with start() as session:
        session.run(None, feed)
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([load_s / graphs, run_s / graphs, peak]) / layers


def _seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


PARTS = {part.__name__: part for part in (agreement, cycles, growth)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where models are kept")
    arguments = parse_parts(parser, PARTS)
    print(machine())
    for part in arguments.parts:
        PARTS[part](arguments.folder)
