"""What telemetry costs at each step: recording, encoding, decoding, reading, and a live collector.

python -m benchmarks.pipe [record] [codec] [capture] [collector] [scale] [churn]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np

from layertap.pipe import Collector, ProfilingOptions, ProfilingService, Stages, read_capture
from layertap.pipe.capture import CaptureFile
from layertap.pipe.collector.peer import READ_BYTES
from layertap.pipe.wire.armnn.timeline import scanner
from layertap.pipe.wire.decoder import Decoder
from layertap.pipe.wire.encoder import Encoder
from layertap.runtime import Graph, InferenceSession
from tests.support import batches as make

from .timing import interleaved, machine, parse_parts


class Discard:
    def write(self, batch):
        pass

    def close(self):
        pass


def sample_batch(layers, count):
    plan = make.plan([f"layer{index}" for index in range(layers)])
    layer_ns = np.random.default_rng(0).integers(100, 500_000, (count, layers))
    return make.batch(make.inferences(plan, layer_ns), announce=False)


def record():
    """`begin` and `commit` for 100 rows, and the background threads' share of each inference."""
    with ProfilingService(ProfilingOptions(sinks=[Discard()])) as service:
        recorder = service.recorder(Stages(service, "net", list(map(str, range(100)))).plan)
        own, background = [], []
        for _ in range(200):
            before, start = time.process_time(), time.thread_time()
            for _ in range(1000):
                recorder.begin()
                recorder.commit()
            own.append(time.thread_time() - start)
            service.flush()
            background.append(time.process_time() - before - (time.thread_time() - start))
    print(f"begin + commit     {np.median(own) * 1e3:5.2f} us an inference")
    print(f"pump and one sink  {np.median(background) * 1e3:5.2f} us an inference")


def codec():
    """Millions of layer executions a second, on one core."""
    for layers in (10, 100, 2000):
        batch = sample_batch(layers, 100_000 // layers)
        for compact in (False, True):
            rates, size = _codec_rates(batch, compact)
            print(
                f"{layers:4} layers, {'compact' if compact else 'standard':8}"
                f"  encode {0.1 / rates['encode']:5.1f} M/s"
                f"  decode {0.1 / rates['decode']:5.1f} M/s"
                f"  {size / 100_000:5.1f} bytes a layer"
            )


def _codec_rates(batch, compact):
    encoder, decoder = Encoder(batch.process), Decoder()
    decoder.scanner = scanner.scan
    opening = encoder.metadata() + (encoder.use_compact() if compact else b"")
    opening += encoder.start_timeline() + b"".join(each.data for each in encoder.encode(batch))
    list(decoder.feed(opening))
    data = b"".join(piece.data for piece in encoder.encode(batch))
    reads = [data[at : at + READ_BYTES] for at in range(0, len(data), READ_BYTES)]

    def encode():
        assert sum(len(piece.data) for piece in encoder.encode(batch)) == len(data)

    def decode():
        count = sum(got.inference_count for read in reads for got in decoder.feed(read))
        assert count == batch.inference_count

    return interleaved({"encode": encode, "decode": decode}, seconds=0.6), len(data)


def capture():
    """A batch holds a fifth of a second: 625 inferences of a 0.3 ms model, 2 of a 100 ms one."""
    _read_back(sample_batch(100, 625), 160)
    _read_back(sample_batch(100, 2), 5000)


def _read_back(batch, count):
    with tempfile.TemporaryDirectory() as folder:
        file = CaptureFile(Path(folder, "run.ltap"))
        for _ in range(count):
            file.write(batch)
        file.close()
        start = time.perf_counter()
        cells = sum(b.layer_ns.size for got in read_capture(file.path) for b in got.inferences)
        seconds, size = time.perf_counter() - start, file.path.stat().st_size
    print(f"read {cells:,} rows ({size / 1e6:.0f} MB, {count} batches) in {seconds:.2f} s")


def small_model():
    """Convolutions that take about 0.3 ms on one core."""

    random, graph = np.random.default_rng(0), Graph("small")
    last = graph.add_input("input", (1, 16, 24, 24), np.float32)
    for index in range(14):
        weights = random.normal(0, 0.1, (16, 16, 3, 3)).astype(np.float32)
        last = graph.add_layer("Conv", last, weights, name=f"conv{index}", pads=[1] * 4)
    graph.add_output(last)
    return graph


def collector(turns=12, turn_seconds=1.0):
    """One session, in turns: with no collector, and with `layertap collect` connected.

    A turn spans several rounds of the pump. The collector is a process on another core.
    """

    feed, times = {"input": np.ones((1, 16, 24, 24), np.float32)}, {"alone": [], "connected": []}
    cores = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/socket"
        command = [sys.executable, "-m", "layertap", "collect", "--listen", address]
        with subprocess.Popen([*command, "--http", "127.0.0.1:0"], stderr=subprocess.DEVNULL) as it:
            try:
                os.sched_setaffinity(it.pid, cores[-1:])
                for _ in range(turns):
                    for name, target in (("alone", ()), ("connected", address)):
                        options = ProfilingOptions(address=target)
                        with InferenceSession(small_model(), threads=1, profiling=options) as run:
                            assert not target or run.runtime.profiling_service.wait_for_profiler(30)
                            times[name].append(_call_times(run, feed, turn_seconds))
            finally:
                it.terminate()
    for percentile in (50, 99):
        alone, connected = ([np.percentile(t, percentile) for t in times[name]] for name in times)
        low, ratio, high = np.percentile(np.divide(connected, alone), (25, 50, 75))
        print(
            f"p{percentile}: {np.median(alone) / 1e3:.0f} us alone, {ratio:.3f}x connected"
            f" (quartiles {low:.2f} and {high:.2f})"
        )


def _call_times(session, feed, seconds):
    for _ in range(100):
        session.run(None, feed)
    marks = [time.perf_counter_ns()]
    while marks[-1] - marks[0] < seconds * 1e9:
        session.run(None, feed)
        marks.append(time.perf_counter_ns())
    return np.diff(marks)


def scale():
    """Time and memory to write and read a network's structure and ten inferences."""
    for layers in (2000, 20_000):
        batch = sample_batch(layers, 10)
        with tempfile.TemporaryDirectory() as folder:
            file, start = CaptureFile(Path(folder, "run.ltap")), time.perf_counter()
            file.write(batch)
            file.close()
            written = time.perf_counter()
            assert sum(got.inference_count for got in read_capture(file.path)) == 10
            read = time.perf_counter()
            tracemalloc.start()
            list(read_capture(file.path))
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(
                f"{layers:6} layers: {file.path.stat().st_size / 1e6:4.1f} MB, written in "
                f"{written - start:.2f} s, read in {read - written:.2f} s and {peak / 1e6:.0f} MB"
            )


def churn(cycles=1000):
    """Services attach to one collector and leave. Nothing may be lost, and nothing left behind."""

    def footprint():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        descriptors = len(list(Path("/proc/self/fd").iterdir()))
        return np.array(
            [pages * os.sysconf("SC_PAGESIZE") >> 10, threading.active_count(), descriptors]
        )

    with tempfile.TemporaryDirectory() as folder, Collector(f"{folder}/socket") as listening:
        for cycle in range(-100, cycles):
            if cycle == 0:
                before = footprint()
            with ProfilingService(ProfilingOptions(address=listening.addresses)) as service:
                stages = Stages(service, "net", ["only"])
                for _ in range(10):
                    with stages.run() as lap:
                        lap()
        kib, threads, descriptors = footprint() - before
        lost = 10 * (cycles + 100) - listening.health().inferences
    print(f"{cycles} cycles: {lost} lost, {kib:+} KiB, {threads:+} threads, {descriptors:+} files")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (record, codec, capture, collector, scale, churn)}
    chosen = parse_parts(argparse.ArgumentParser(description=__doc__), parts).parts
    print(machine())
    for name in chosen:
        parts[name]()
