"""What a model costs besides its inferences: starting and memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from .models import model_path
from .timing import table_head, table_row

_SESSIONS = {
    "layertap": "from layertap.runtime import InferenceSession",
    "onnxruntime": "from onnxruntime import InferenceSession",
}
_SCRIPT = """
import re, sys, time, numpy
session, feed = InferenceSession(sys.argv[1]), {"input": numpy.ones([1, 3, 224, 224], "f4")}
session.run(None, feed)
first_result = time.monotonic()
for _ in range(3):
    session.run(None, feed)
print(first_result, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _new_process(runtime: str, path: Path, **environment: str) -> tuple[float, float]:
    """Seconds from its start to its first result, and its peak resident megabytes."""
    command = [sys.executable, "-c", _SESSIONS[runtime] + _SCRIPT, path]
    environment = os.environ | environment | {"ORT_DISABLE_TELEMETRY": "1"}
    start = time.monotonic()
    first_result, peak_kib = subprocess.check_output(command, env=environment).split()
    return float(first_result) - start, int(peak_kib) * 1024 / 1e6


def start_and_memory(options: Namespace) -> Iterator[str]:
    yield table_head(
        *("Model", "First result, cold cache s", "Warm cache s", "onnxruntime s"),
        *("Peak MB", "onnxruntime MB", "Memory over onnxruntime"),
    )
    for name in ("resnet18", "resnet50"):
        path = model_path(name, options.folder)
        with tempfile.TemporaryDirectory() as cache:
            caches = {"XDG_CACHE_HOME": cache, "NUMBA_CACHE_DIR": cache}
            cold, _ = _new_process("layertap", path, **caches)
            runs = [[_new_process(x, path, **caches) for x in _SESSIONS] for _ in range(3)]
        (warm, ours), (peer, theirs) = (
            map(statistics.median, zip(*samples, strict=True))
            for samples in zip(*runs, strict=True)
        )
        seconds = (f"{value:.2f}" for value in (cold, warm, peer))
        yield table_row(name, *seconds, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}")
