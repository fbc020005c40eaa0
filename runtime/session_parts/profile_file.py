"""Writes a session's inferences in the JSON format of onnxruntime's own profiler."""

import itertools
import json
import logging
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import ConfigurationError
from ...pipe.model import Batch, Inferences, now_ns
from ...pipe.model.inferences import calls_of

log = logging.getLogger(__name__)

MAX_EVENTS = 1_000_000
"""As in onnxruntime. Later inferences are left out, and counted in a warning."""


class ProfileFile:
    """A sink for `SessionOptions.enable_profiling`. The file is complete once it is closed."""

    symbolic_plans = True

    def __init__(self, prefix: str) -> None:
        self.start_unix_ns, self._start_ns, self._pid = time.time_ns(), now_ns(), os.getpid()
        self._lock = threading.Lock()
        self._events = self._left_out = 0
        stem = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
        for number in itertools.count():
            self.path = f"{stem}_{number}.json" if number else f"{stem}.json"
            try:
                self._file = Path(self.path).open("xb", buffering=0)  # noqa: SIM115 - until `close`
            except FileExistsError:
                continue
            except OSError as error:
                raise ConfigurationError(f"cannot write {self.path}: {error.strerror}") from error
            break
        self._file.write(b"[")

    def write(self, batch: Batch) -> None:
        if os.getpid() != self._pid:  # the file is the parent's
            return
        with self._lock:
            for runs in () if self._file.closed else batch.inferences:
                lines = []
                for index, calls in enumerate(calls_of(runs).tolist()):
                    if self._events >= MAX_EVENTS:
                        self._left_out += 1
                        continue
                    for event in self._events_of(runs, index, calls):
                        lines.append(("," if self._events else "") + "\n" + json.dumps(event))
                        self._events += 1
                self._file.write("".join(lines).encode())

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._file.closed:
                with self._file:
                    self._file.write(b"\n]\n")
                if self._left_out:
                    log.warning("%s is full, and lacks %d inferences", self.path, self._left_out)

    def _events_of(
        self, runs: Inferences, index: int, calls: list[int]
    ) -> Iterator[dict[str, Any]]:
        def event(category: str, name: str, start_ns: int, ns: int, **args: str) -> dict[str, Any]:
            where = {"cat": category, "pid": self._pid, "tid": int(runs.thread_id[index])}
            when = {"dur": round(ns / 1000), "ts": round((start_ns - self._start_ns) / 1000)}
            return {**where, **when, "ph": "X", "name": name, "args": args}

        times = runs.layer_start_ns[index].tolist(), runs.layer_ns[index].tolist()
        for row, count, start_ns, ns in zip(runs.plan.workloads, calls, *times, strict=True):
            if count > 0:
                name, op = f"{row.layer.name}_kernel_time", row.layer.op or ""
                yield event("Node", name, start_ns, ns, op_name=op, provider=row.backend)
        start_ns, end_ns = int(runs.start_ns[index]), int(runs.end_ns[index])
        yield event("Session", "model_run", start_ns, end_ns - start_ns)
