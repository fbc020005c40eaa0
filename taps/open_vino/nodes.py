"""Describes a compiled model's nodes as rows, and finds one inference's in the collector's log."""

import ctypes
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...pipe.model import Shape, now_ns
from ...pipe.module_paths import module_of_name
from ...pipe.pacing import paced
from ..recording.costs import OperatorCost
from ..recording.rows import Row, Timing
from .collector import FIELDS, NAME, NANOSECONDS, SECONDS, THREAD, Collector

HIDDEN_NS_AN_EVENT = 100
_GENERATED = re.compile(r"[A-Z][A-Za-z]*_\d+")
"""OpenVINO's own names, such as `Multiply_5307`, which depend on what was compiled before."""
_ONNX_OPERATORS = {
    "Convolution": "Conv",
    "FullyConnected": "MatMul",
    "MVN": "LayerNormalization",
    "Softmax": "Softmax",
    "Gather": "Gather",
    "Reorder": "Cast",
    "Convert": "Cast",
    "Transpose": "Transpose",
    "Concatenation": "Concat",
}
"""The operator by which a node's cost is counted, if its type and shapes are enough for that."""


class Nodes:
    """The nodes of a model as the plugin runs it. A size that is not fixed is unknown."""

    def __init__(self, compiled: Any) -> None:
        self._by_name: dict[str, Timing] = {}
        self._by_handle: dict[int, Timing | None] = {}
        seen = Counter[str]()
        for node in compiled.get_runtime_model().get_ordered_ops():
            kind = node.rt_info["layerType"].astype(str)
            if kind not in ("Const", "Input", "Output"):
                self._by_name[node.friendly_name] = _template(node, kind, seen)

    def timings(self, events: NDArray[np.int64], start_ns: int, end_ns: int) -> list[Timing]:
        """The nodes of the last whole pass through the model that one thread made in this time.

        Other streams may have run this model or others meanwhile.
        """
        times_ns = events[:, SECONDS] * 10**9 + events[:, NANOSECONDS]
        passes: dict[int, list[dict[Row, Timing]]] = defaultdict(lambda: [{}])
        begun: dict[int, list[tuple[int, int]]] = defaultdict(list)
        columns = events[:, NAME].tolist(), events[:, THREAD].tolist(), times_ns.tolist()
        for handle, thread, time_ns in paced(zip(*columns, strict=True)):
            stack = begun[thread]
            if handle:
                stack.append((handle, time_ns))
            elif stack:
                handle, began_ns = stack.pop()
                # The nodes of a loop's body count towards the loop.
                node = None if stack else self._node(handle)
                if node and start_ns <= began_ns <= min(time_ns, end_ns):
                    row, _, _, _, reads, writes = node
                    if row in passes[thread][-1]:
                        passes[thread].append({})
                    timing = Timing(row, began_ns, time_ns - began_ns, None, reads, writes)
                    passes[thread][-1][row] = timing
        found = [list(each.values()) for mine in passes.values() for each in mine]
        if not found:
            raise LookupError("OpenVINO reported no node, as it had started before the tap")
        return max(found, key=lambda timings: (len(timings), timings[-1].start_ns))

    def _node(self, handle: int) -> Timing | None:
        if handle not in self._by_handle:
            name = ctypes.string_at(handle).decode(errors="replace")
            self._by_handle[handle] = self._by_name.get(name)
        return self._by_handle[handle]


def _template(node: Any, kind: str, seen: Counter[str]) -> Timing:
    reads, writes = node.inputs(), node.outputs()
    inputs, outputs = (tuple(map(shape_of, ports)) for ports in (reads, writes))
    if kind == "Convolution" and len(inputs) > 1 and len(inputs[1]) > len(inputs[0]):
        groups, channels, *rest = inputs[1]
        inputs = inputs[0], (groups * channels, *rest), *inputs[2:]
    sources = tuple(filter(None, node.rt_info["originalLayersNames"].astype(str).split(",")))
    op, cost = _ONNX_OPERATORS.get(kind), None
    if op is not None:
        cost = OperatorCost(op, tuple(x.get_element_type().size for x in (*reads, *writes)))
    name = min(sources, key=lambda x: bool(_GENERATED.match(x)), default=kind)
    module = module_of_name(name, kind)
    seen[name] += 1
    name += f" {seen[name]}" if seen[name] > 1 or not sources else ""
    row = Row(name, kind, "CPU", module, sources, cost=cost)
    return Timing(row, 0, 0, None, inputs, outputs)


def shape_of(port: Any) -> Shape:
    shape = port.get_partial_shape()
    if shape.rank.is_dynamic:
        return (-1,)
    return tuple(size.get_length() if size.is_static else -1 for size in shape)


class NodeSample:
    """The `Sample` of one inference."""

    def __init__(self, collector: Collector, nodes: Nodes) -> None:
        self._collector, self._nodes = collector, nodes
        self._events = np.zeros((0, FIELDS), np.int64)
        self._first, self.cost_ns = collector.start(self), 0

    def stop(self) -> None:
        began_ns = now_ns()
        self._events = self._collector.stop(self, self._first)
        self.cost_ns = now_ns() - began_ns + HIDDEN_NS_AN_EVENT * len(self._events)

    def timings(self, start_ns: int, end_ns: int) -> list[Timing]:
        return self._nodes.timings(self._events, start_ns, end_ns)
