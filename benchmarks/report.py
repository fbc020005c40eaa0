"""Time and memory of `layertap report --html` as a capture grows.

python -m benchmarks.report
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from layertap.pipe.capture.writer import CaptureFile
from tests.support import batches

CASES = (
    # layers, layer executions, inferences a batch
    (100, 1_000_000, 100),
    (100, 10_000_000, 100),
    (100, 30_000_000, 100),
    (100, 10_000_000, 2),
    (4, 10_000_000, 1000),
    (2_000, 10_000_000, 5),
    (20_000, 10_000_000, 5),
)


def write(path, layers, executions, each):
    """Seeded times in which one layer doubles half-way, through the real encoder."""
    plan, capture = batches.plan([f"layer{i}" for i in range(layers)]), CaptureFile(path)
    times_ns = np.random.default_rng(0).lognormal(8, 0.1, (16, each, layers))
    count, start_ns = executions // layers // each, 0
    for number in range(count):
        if number == count // 2:
            times_ns[..., 1] *= 2
        runs = batches.inferences(
            plan, times_ns[number % 16], first=number * each, start_ns=start_ns
        )
        capture.write(batches.batch(runs, announce=not number))
        start_ns = int(runs.end_ns[-1])
    capture.close()


def measure(capture):
    """Seconds and peak megabytes of the whole command."""
    page = capture.with_suffix(".html")
    command = [sys.executable, "-m", "layertap", "report", capture, "--html", page]
    start = time.perf_counter()
    child = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0 and page.stat().st_size
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def main():
    print(f"{'layers':>7} {'executions':>11} {'a batch':>8} {'seconds':>8} {'MB':>5}")
    with tempfile.TemporaryDirectory() as scratch:
        for layers, executions, each in CASES:
            write(capture := Path(scratch, "run.ltap"), layers, executions, each)
            seconds, megabytes = measure(capture)
            print(
                f"{layers:7,} {executions:11,} {each:8} {seconds:8.1f} {megabytes:5.0f}", flush=True
            )


if __name__ == "__main__":
    main()
