"""Turns the kernels that XNNPACK ran into rows, named after the model's operators where it can."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...pipe.model import Fallback, now_ns
from ...pipe.module_paths import module_of_tflite_tensor
from ..recording.costs import OperatorCost
from ..recording.rows import Row, Shapes, Timing
from .profiler import KernelProfiler

BACKEND = "XNNPACK"
OUTSIDE = "remaining operators"
HIDDEN_NS_A_KERNEL = 300

_OPERATORS = {
    "CONV_2D": ("Conv", "product"),
    "DEPTHWISE_CONV_2D": ("Conv", "product"),
    "FULLY_CONNECTED": ("Gemm", "product"),
    "BATCH_MATMUL": ("MatMul", "product"),
    "TRANSPOSE_CONV": ("ConvTranspose", "product"),
    "ADD": ("Add", "Add"),
    "MUL": ("Mul", "Multiply"),
    "SUB": ("Sub", "Subtract"),
    "AVERAGE_POOL_2D": ("AveragePool", "Average Pooling"),
    "MAX_POOL_2D": ("MaxPool", "Max Pooling"),
    "RESIZE_BILINEAR": ("Resize", "Resize Bilinear"),
    "LOGISTIC": ("Sigmoid", "Sigmoid"),
    "SOFTMAX": ("Softmax", "Softmax"),
}
"""ONNX's name for an operator, and the family of the kernel that runs it."""
_PRODUCTS = "Convolution", "Deconvolution", "Fully Connected", "Batch Matrix Multiply"
"""One family, as XNNPACK may run one of these by another's kernel."""


@dataclass(frozen=True, slots=True)
class Operator:
    """An operator of the model, with the shapes that the file gives it."""

    name: str
    op: str
    module: str | None
    inputs: Shapes
    outputs: Shapes
    item_bytes: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Graph:
    """The operators of a model's first subgraph."""

    delegated: Sequence[Operator] = ()
    """In the order in which XNNPACK runs them."""
    outside: Sequence[Operator] | None = None
    """None if they are not known."""


def read_graph(native: Any) -> Graph:
    """Read the graph of an interpreter's native object, once XNNPACK has taken its part."""
    nodes = [
        (native.NodeName(at), native.NodeInputs(at).tolist(), native.NodeOutputs(at).tolist())
        for at in range(native.NumNodes())
    ]
    plain = [at for at, (op, _, written) in enumerate(nodes) if op != "DELEGATE" and written]
    writer = {tensor: at for at in plain for tensor in nodes[at][2]}
    delegated: list[int] = []
    for _, read, written in (node for node in nodes if node[0] == "DELEGATE"):
        members, tensors, given = set(), list(written), set(read)
        while tensors:
            if (at := writer.get(tensors.pop())) is not None and at not in members:
                members.add(at)
                tensors += set(nodes[at][1]) - given
        delegated += sorted(members)
    outside = sorted(set(plain) - set(delegated))
    return Graph(*([_operator(native, *nodes[at]) for at in x] for x in (delegated, outside)))


def _operator(native: Any, op: str, read: list[int], written: list[int]) -> Operator:
    tensors = [tensor for tensor in (*read, *written) if tensor >= 0]
    shapes = [tuple(native.TensorSize(tensor, 0).tolist()) for tensor in tensors]
    if op == "DEPTHWISE_CONV_2D":  # its weights lie with the channels last
        shapes[1] = shapes[1][::-1]
    name = native.TensorName(written[0], 0)
    return Operator(
        name.split(";")[0] or op, op, module_of_tflite_tensor(name, op),
        tuple(shapes[: -len(written)]), tuple(shapes[-len(written) :]),
        tuple(np.dtype(native.TensorType(tensor, 0)).itemsize for tensor in tensors),
    )  # fmt: skip


class KernelRows:
    """The rows of one subgraph. LiteRT shows the operators of only the first."""

    def __init__(self, subgraph: int) -> None:
        self.graph = Graph() if subgraph else None
        self.was_resized = False
        self._prefix = f"subgraph {subgraph}/" if subgraph else ""
        self._names: list[bytes] = []
        self._templates: list[Timing] = []

    def timings(
        self, kernels: list[tuple[bytes, int]], start_ns: int, end_ns: int, is_resized: bool
    ) -> list[Timing]:
        """The kernels one after another, and then any time that other operators may have had."""
        graph, names = self.graph or Graph(), [name for name, _ in kernels]
        if names != self._names:
            self._names, self._templates = names, self._match(graph, names)
        timings = []
        for (row, _, _, _, *shapes), (_, time_us) in zip(self._templates, kernels, strict=True):
            # After a resize, only XNNPACK knows the shapes inside its part.
            reads, writes = (_unknown(x) for x in shapes) if is_resized else shapes
            timings.append(Timing(row, start_ns, 1000 * time_us, None, reads, writes))
            start_ns += 1000 * time_us
        if graph.outside is None or graph.outside:
            left, sources = graph.outside or (), tuple(x.name for x in graph.outside or ())
            ops = ", ".join(dict.fromkeys(x.op for x in left))
            fallbacks = (
                (Fallback(BACKEND, f"it leaves the model's {ops} to LiteRT"),) if left else ()
            )
            rest = Row(self._prefix + OUTSIDE, None, "LiteRT", None, sources, fallbacks)
            timings.append(Timing(rest, min(start_ns, end_ns), end_ns - start_ns))
        return timings

    def _match(self, graph: Graph, names: list[bytes]) -> list[Timing]:
        """A row for each kernel. A family's are operators if there are just as many of each."""
        kinds = [re.sub(r" \(.*", "", name.decode(errors="replace")) for name in names]
        families = ["product" if kind.startswith(_PRODUCTS) else kind for kind in kinds]
        operators: dict[str, list[Operator]] = defaultdict(list)
        for operator in graph.delegated:
            if operator.op in _OPERATORS:
                operators[_OPERATORS[operator.op][1]].append(operator)
        counts, seen, templates = Counter(families), Counter[str](), []
        queues = {x: iter(found) for x, found in operators.items() if len(found) == counts[x]}
        for kind, family in zip(kinds, families, strict=True):
            if family in queues:
                each = next(queues[family])
                op = _OPERATORS[each.op][0]
                cost = None if op == "ConvTranspose" else OperatorCost(op, each.item_bytes)
                row = Row(each.name, op, BACKEND, each.module, cost=cost)
                shapes = each.inputs, each.outputs
            else:
                row, shapes = Row(kind, kind, BACKEND), ((), ())
            seen[row.name] += 1
            number = f" {seen[row.name]}" if seen[row.name] > 1 or row.name == kind else ""
            row = replace(row, name=f"{self._prefix}{row.name}{number}")
            templates.append(Timing(row, 0, 0, None, *shapes))
        return templates


def _unknown(shapes: Shapes) -> Shapes:
    return tuple((-1,) * len(shape) for shape in shapes)


class KernelSample:
    """The `Sample` of one call of an interpreter."""

    def __init__(self, profiler: KernelProfiler, interpreter: Any, rows: KernelRows) -> None:
        began_ns = now_ns()
        self._profiler, self._interpreter = profiler, interpreter
        self._rows, self._is_resized = rows, rows.was_resized
        self._kernels: list[tuple[bytes, int]] = []
        profiler.start()
        self.cost_ns = now_ns() - began_ns

    def stop(self) -> None:
        began_ns, interpreter = now_ns(), self._interpreter
        self._interpreter, self._kernels = None, self._profiler.stop()
        self.cost_ns += now_ns() - began_ns + HIDDEN_NS_A_KERNEL * len(self._kernels)
        if self._rows.graph is None and self._kernels:  # XNNPACK has taken its part by now
            self._rows.graph = read_graph(interpreter._interpreter)

    def timings(self, start_ns: int, end_ns: int) -> list[Timing]:
        return self._rows.timings(self._kernels, start_ns, end_ns, self._is_resized)
