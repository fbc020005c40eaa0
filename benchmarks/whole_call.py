"""How much of the caller's time is in the profile, and what recording it costs.

python -m benchmarks.whole_call [coverage] [cold] [shapes] [stalled]
"""

import argparse
import gc
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from layertap.pipe import ProfilingOptions
from layertap.runtime import Graph, InferenceSession
from tests.support.collect import collecting

from .models import model_path, sample_inputs
from .timing import beside, cpu_seconds, machine, parse_parts, resident_bytes, table_head, table_row

COVERAGE_TARGET, COLD_TARGET_US = 0.97, 3.0
SHAPES_GROWTH_MB, SHAPES_BYTES = 20, 3500
STALLED_BOUND_MIB = 80
"""As docs/reference/limits.md states it, for the default ring."""


def small_model():
    """A pool and a 1x1 convolution of an image: less work than converting the image."""
    graph = Graph("small")
    x = graph.add_input("image", [1, 3, 224, 224])
    x = graph.add_layer("MaxPool", x, kernel_shape=[8, 8], strides=[8, 8])
    graph.add_output(graph.add_layer("Conv", x, np.ones((8, 3, 1, 1), np.float32)))
    return graph


def measure(session, feeds):
    """The reported time over the caller's own, and the parts outside layers over the reported."""
    session.profiler.reset()
    waited_ns, clock = 0, time.clock_gettime_ns
    for feed in feeds:
        start_ns = clock(time.CLOCK_MONOTONIC_RAW)
        results = session.run(None, feed)
        waited_ns += clock(time.CLOCK_MONOTONIC_RAW) - start_ns
        del results
    found = session.profiler.statistics()
    parts = {name: (ns or 0) / found.total_ns for name, ns in found.overhead_ns.items()}
    gc_ns = found.facts["gc_ns"].value
    return found.total_ns / waited_ns, *parts.values(), gc_ns / found.total_ns


def in_forked_worker(session, feed):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    worker = context.Process(target=lambda: theirs.send(measure(session, [feed])))
    worker.start()
    figures = ours.recv()
    worker.join()
    return figures


def coverage_cases():
    with InferenceSession(model_path("minilm"), threads=1) as session:
        feeds = [
            sample_inputs(session.get_inputs(), tokens=n, model="minilm") for n in range(4, 40)
        ]
        yield "MiniLM, a forked worker's first call", in_forked_worker(session, feeds[9])
        yield "MiniLM, its first 36 short lengths", measure(session, feeds)
        with beside(lambda: sum(range(1000))):
            yield "MiniLM beside a busy Python thread", measure(session, feeds[12:13] * 100)
        heap = [[] for _ in range(500_000)]
        with beside(gc.collect):
            yield "MiniLM beside a collecting thread", measure(session, feeds[12:13] * 30)
        del heap
    image = np.random.default_rng(0).random((1, 224, 224, 3), np.float32).transpose(0, 3, 1, 2)
    plain = np.ascontiguousarray(image)
    with InferenceSession(small_model(), threads=1) as session:
        session.run(None, {"image": plain})
        for name, x in (
            ("float64", plain.astype(np.float64)),
            ("transposed", image),
            ("ready", plain),
        ):
            yield f"A small model, {name} image", measure(session, [{"image": x}] * 2000)
        yield "The same, a forked worker's first call", in_forked_worker(session, {"image": plain})


def coverage():
    print(table_head("Traffic", "Reported", "inputs", "planning", "resume", "other", "gc_ns"))
    reported = []
    for name, figures in coverage_cases():
        print(table_row(name, *(f"{share:.1%}" for share in figures)), flush=True)
        reported.append(figures[0])
    return min(reported) >= COVERAGE_TARGET


def cold(rounds=600):
    """A small network's call with profiling on and off, each just after a large model has run."""
    path, off = model_path("chain100"), ProfilingOptions(enabled=False)
    with (
        InferenceSession(model_path("minilm"), threads=1, profiling=off) as large,
        InferenceSession(path, threads=1) as profiled,
        InferenceSession(path, threads=1, profiling=off) as plain,
    ):
        large_feed = sample_inputs(large.get_inputs(), tokens=16, model="minilm")
        feed, times_us = sample_inputs(plain.get_inputs()), {profiled: [], plain: []}
        for _ in range(rounds):
            for session, times in times_us.items():
                large.run(None, large_feed)
                start_ns = time.perf_counter_ns()
                session.run(None, feed)
                times.append((time.perf_counter_ns() - start_ns) / 1e3)
    print(table_head("chain100 after MiniLM", "Profiled us", "Unprofiled us", "Profiling us"))
    costs_us = []
    for name, average in ("Median", statistics.median), ("Mean, without the top 2%", trimmed_mean):
        on_us, off_us = (average(times[1:]) for times in times_us.values())
        costs_us.append(on_us - off_us)
        print(table_row(name, f"{on_us:.1f}", f"{off_us:.1f}", f"{on_us - off_us:.1f}"))
    return max(costs_us) <= COLD_TARGET_US


def trimmed_mean(values):
    """The mean, but for the few calls that the host interrupted."""
    return statistics.fmean(sorted(values)[: len(values) * 98 // 100])


def shapes(count=500):
    """What a collector spends on MiniLM when nearly every call has a new shape."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        address, recording = f"{folder}/socket", Path(folder, "captures")
        profiling = ProfilingOptions(address=address)
        with (
            collecting("--listen", address, "--record", recording) as collector,
            InferenceSession(model_path("minilm"), threads=1, profiling=profiling) as session,
        ):
            service, figures = session.runtime.profiling_service, []
            service.wait_for_profiler(30)
            for calls in (20, count):
                for batch, tokens in rng.integers([1, 2], [5, 130], (calls, 2)).tolist():
                    session.run(None, sample_inputs(session.get_inputs(), batch, tokens, "minilm"))
                service.flush()
                time.sleep(1)
                size = sum(file.stat().st_size for file in recording.iterdir())
                figures.append((resident_bytes(collector.pid), cpu_seconds(collector.pid), size))
    (rss, cpu_s, size), (later_rss, later_cpu_s, later_size) = figures
    print(
        table_head("Shapes", "Collector MB", "Its ms an inference", "Recorded bytes an inference")
    )
    each = f"{(later_cpu_s - cpu_s) / count * 1e3:.2f}", (later_size - size) // count
    print(table_row(count, f"{rss / 1e6:.0f} to {later_rss / 1e6:.0f}", *each))
    return later_rss - rss <= SHAPES_GROWTH_MB * 1e6 and each[1] <= SHAPES_BYTES


def stalled():
    """What a process gains while its collector is suspended and its shapes keep changing."""
    print(table_head("Inferences", "Shapes", "Dropped", "Growth MiB"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_heap:
        *counts, growth = fresh_heap.submit(beside_a_stalled_collector).result()
    print(table_row(*(f"{count:,}" for count in counts), f"{growth:.0f}"))
    return growth <= STALLED_BOUND_MIB


def beside_a_stalled_collector():
    """Runs until the queue drops inferences, and then half as long again."""
    graph, rng, seen = Graph("chain"), np.random.default_rng(0), np.zeros((65, 65), bool)
    x = graph.add_layer("GlobalAveragePool", graph.add_input("x", [1, 4, "height", "width"]))
    for _ in range(100):
        x = graph.add_layer("Softmax", x)
    graph.add_output(x)
    with (
        tempfile.TemporaryDirectory() as folder,
        collecting("--listen", address := f"{folder}/socket") as collector,
        InferenceSession(graph, threads=1, profiling=ProfilingOptions(address=address)) as session,
    ):
        service = session.runtime.profiling_service

        def turn():
            for height, width in rng.integers(1, 65, (200, 2)).tolist():
                session.run(None, {"x": np.ones((1, 4, height, width), np.float32)})
                seen[height, width] = True
            return service.accounting()[address], resident_bytes(os.getpid())

        assert service.wait_for_profiler(60)
        turn(), turn(), service.flush(60)
        collector.send_signal(signal.SIGSTOP)
        turns = [(None, resident_bytes(os.getpid())), turn()]
        while not turns[-1][0].dropped:
            turns.append(turn())
        turns += [turn() for _ in range(len(turns) // 2)]
    (account, _), growth = turns[-1], max(size for _, size in turns) - turns[0][1]
    return account.run, int(seen.sum()), account.dropped, growth / 2**20


PARTS = {"coverage": coverage, "cold": cold, "shapes": shapes, "stalled": stalled}

if __name__ == "__main__":
    chosen = parse_parts(argparse.ArgumentParser(description=__doc__), PARTS).parts
    print(machine())
    missed = []
    for name in chosen:
        print()
        missed += [] if PARTS[name]() else [name]
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)
