"""Reads the JSON that onnxruntime writes with `enable_profiling`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...errors import CaptureError
from ...pipe.model import Fallback
from ...pipe.model.structure import ENQUEUE
from ...pipe.wire.values import int64, natural
from ..onnx_runtime.nodes import CPU_PROVIDER, SUFFIX, Event, NodeReader, backend_name
from ..recording.rows import Row, Timing
from .json_text import JsonText
from .runs import Profile, Run, nanoseconds

MAX_WAITING_NODES = 1_000_000
"""onnxruntime itself writes no more events."""
_ENQUEUEING = frozenset(["CUDA", "Dml", "MIGraphX", "NvTensorRTRTX", "ROCM", "Tensorrt", "WebGpu"])


def read_runs(text: JsonText, profile: Profile) -> Iterator[Run]:
    """The file's runs. Events are listed as they end, so a run's nodes come before it."""
    waiting: dict[int, list[Event]] = defaultdict(list)
    callers: set[int] = set()
    reader, count = None, 0
    for event in text.events({}):
        category, name = event.get("cat"), event.get("name", "")
        if category == "Node" and name.endswith(SUFFIX):
            waiting[int64(event["tid"])].append(_node(event))
            if (count := count + 1) > MAX_WAITING_NODES:
                raise CaptureError(f"a run has over {MAX_WAITING_NODES} nodes")
        elif category == "Session" and name.startswith(("model_loading", "session_init")):
            profile.load_ns = (profile.load_ns or 0) + nanoseconds(event["dur"])
        elif category == "Session" and name == "model_run":
            callers.add(thread := int64(event["tid"]))
            # In parallel mode, the nodes run on the threads of a pool.
            threads = [thread] if thread in waiting else list(waiting.keys() - callers)
            nodes = [node for each in threads for node in waiting.pop(each)]
            count -= len(nodes)
            profile.pid, start_ns = natural(event["pid"]), nanoseconds(event["ts"])
            reader = reader or _Reader(nodes)
            timings = reader.read([node for node in nodes if node["ts"] >= event["ts"]])
            yield Run(start_ns, start_ns + nanoseconds(event["dur"]), timings, thread)
    profile.incomplete = len(waiting.keys() & callers)


class _Reader:
    """Reads nodes as the tap does, with what the first run shows of the session's providers."""

    def __init__(self, first_run: list[Event]) -> None:
        providers = {node["args"]["provider"] for node in first_run} - {CPU_PROVIDER}
        reason = "onnxruntime left it to the CPU"
        self._nodes = NodeReader([Fallback(backend_name(x), reason) for x in sorted(providers)])
        self._marked: dict[Row, Row] = {}

    def read(self, nodes: list[Event]) -> list[Timing]:
        return [
            timing._replace(row=self._as_enqueued(timing.row))
            if timing.row.backend in _ENQUEUEING
            else timing
            for timing in self._nodes.read(nodes, 0)
        ]

    def _as_enqueued(self, row: Row) -> Row:
        if row not in self._marked:
            self._marked[row] = replace(row, device=ENQUEUE)
        return self._marked[row]


def _node(event: dict[str, Any]) -> Event:
    """The fields of a node's event that are used, checked. They are a tenth of its size."""
    given = event["args"]
    args: dict[str, Any] = {
        key: str(given.get(key, "")) for key in ("op_name", "provider", "node_index")
    }
    for key in ("input_type_shape", "output_type_shape"):
        args[key] = [
            {kind: [max(int64(size), -1) for size in shape] for kind, shape in tensor.items()}
            for tensor in given.get(key, ())
        ]
    start_us, duration_us = (nanoseconds(event[key]) // 1000 for key in ("ts", "dur"))
    return {"cat": "Node", "name": event["name"], "ts": start_us, "dur": duration_us, "args": args}
