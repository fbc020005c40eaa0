"""Reads the node events of an onnxruntime profile as rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...pipe.model import Fallback
from ...pipe.module_paths import module_of_name
from ...pipe.pacing import paced
from ..recording.costs import OperatorCost
from ..recording.rows import Row, Shapes, Timing

CPU_PROVIDER = "CPUExecutionProvider"
SUFFIX = "_kernel_time"
_CONTROL_FLOW = frozenset(("If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch"))
_ITEM_BYTES = {
    name: size
    for size, names in {
        1: "bool int8 uint8",
        2: "bfloat16 float16 int16 uint16",
        4: "float int32 uint32",
        8: "double int64 uint64",
    }.items()
    for name in names.split()
}

Event = Mapping[str, Any]


def backend_name(provider: str) -> str:
    """`CUDAExecutionProvider` becomes `CUDA`."""
    return provider.removesuffix("ExecutionProvider")


@dataclass(frozen=True, slots=True, eq=False)
class _Node:
    """What all of a node's events have in common."""

    name: str
    op: str
    provider: str
    item_bytes: tuple[int | None, ...]


class _Run:
    """One run's events, as lists. An object for each would start full garbage collections."""

    def __init__(self) -> None:
        self.nodes: list[_Node] = []
        self.starts_us: list[int] = []
        self.durations_us: list[int] = []
        self.reads: list[Shapes] = []
        self.writes: list[Shapes] = []
        self.outermost: list[int] = []
        """The places of the events that are in no subgraph; `children` has those of the others."""
        self.children: dict[int, list[int]] = {}
        self._distinct: dict[Shapes, Shapes] = {}

    def add(self, node: _Node, event: Event) -> None:
        # Events are listed as they end, so those of a subgraph come just before their If or Loop.
        outermost, place = self.outermost, len(self.nodes)
        if node.op in _CONTROL_FLOW:
            first = len(outermost)
            while first and self.starts_us[outermost[first - 1]] >= event["ts"]:
                first -= 1
            self.children[place], outermost[first:] = outermost[first:], []
        outermost.append(place)
        self.nodes.append(node)
        self.starts_us.append(event["ts"])
        self.durations_us.append(event["dur"])
        self.reads.append(self._shapes(event["args"].get("input_type_shape", ())))
        self.writes.append(self._shapes(event["args"].get("output_type_shape", ())))

    def _shapes(self, tensors: Iterable[Mapping[str, Sequence[int]]]) -> Shapes:
        shapes = tuple([tuple(shape) for tensor in tensors for shape in tensor.values()])
        return self._distinct.setdefault(shapes, shapes)


class NodeReader:
    """Reads the profiles of one session. `fallbacks` go to each node that ran on the CPU."""

    def __init__(self, fallbacks: Sequence[Fallback] = ()) -> None:
        self._fallbacks = tuple(fallbacks)
        self._nodes: dict[tuple[str, str, object], _Node] = {}
        self._rows: dict[tuple[Row | None, _Node], Row] = {}
        self._names: set[str] = set()

    def read(self, events: Iterable[Event], start_ns: int) -> Iterator[Timing]:
        """The nodes of one run, whose times count in microseconds from `start_ns`."""
        run = _Run()
        for event in paced(events):
            if event["cat"] == "Node" and event["name"].endswith(SUFFIX):
                run.add(self._node(event), event)
        return self._timings(run, run.outermost, None, start_ns)

    def _timings(
        self, run: _Run, places: list[int], parent: Row | None, start_ns: int
    ) -> Iterator[Timing]:
        for at in places:
            row = self._rows.get((parent, run.nodes[at])) or self._add_row(run.nodes[at], parent)
            began_ns, own_ns = start_ns + 1000 * run.starts_us[at], 1000 * run.durations_us[at]
            for child in run.children.get(at, ()):
                own_ns -= 1000 * run.durations_us[child]
            yield Timing(row, began_ns, own_ns, parent, run.reads[at], run.writes[at])
            if at in run.children:
                yield from self._timings(run, run.children[at], row, start_ns)

    def _node(self, event: Event) -> _Node:
        facts = event["args"]
        if (key := (event["name"], facts["op_name"], facts.get("node_index"))) not in self._nodes:
            tensors = (*facts.get("input_type_shape", ()), *facts.get("output_type_shape", ()))
            self._nodes[key] = _Node(
                event["name"].removesuffix(SUFFIX),
                facts["op_name"],
                facts.get("provider", ""),
                tuple(_ITEM_BYTES.get(kind) for tensor in tensors for kind in tensor),
            )
        return self._nodes[key]

    def _add_row(self, node: _Node, parent: Row | None) -> Row:
        name = node.name
        if name in self._names and parent is not None:  # each subgraph numbers its own nodes
            name = f"{parent.name}/{node.name}"
        while name in self._names:
            name += "'"
        self._names.add(name)
        row = self._rows[parent, node] = Row(
            name,
            node.op,
            backend_name(node.provider),
            module=module_of_name(_source_of(node.name), node.op),
            fallbacks=self._fallbacks if node.provider == CPU_PROVIDER else (),
            cost=OperatorCost(node.op, node.item_bytes),
        )
        return row


def _source_of(node: str) -> str:
    """The name of the model's node that a fused one is called after: `a/Mul/LayerNormFusion/`."""
    parts = node.rstrip("/").split("/")
    while len(parts) > 1 and "Fusion" in parts[-1]:
        parts.pop()
    return "/".join(parts)
