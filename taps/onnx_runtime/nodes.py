"""Reads the node events of an onnxruntime profile as rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...pipe.model import Fallback
from ...pipe.module_paths import module_of_name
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


class NodeReader:
    """Reads the profiles of one session. `fallbacks` go to each node that ran on the CPU."""

    def __init__(self, fallbacks: Sequence[Fallback] = ()) -> None:
        self._fallbacks = tuple(fallbacks)
        self._rows: dict[tuple[Row | None, str, object], Row] = {}
        self._names: set[str] = set()

    def read(self, events: Iterable[Event], start_ns: int) -> list[Timing]:
        """The nodes of one run, whose times count in microseconds from `start_ns`."""
        # Events are listed as they end, so those of a subgraph come just before their If or Loop.
        nested: list[tuple[Event, list[Any]]] = []
        for event in events:
            if event["cat"] == "Node" and event["name"].endswith(SUFFIX):
                first = len(nested)
                if event["args"]["op_name"] in _CONTROL_FLOW:
                    while first and nested[first - 1][0]["ts"] >= event["ts"]:
                        first -= 1
                nested[first:] = [(event, nested[first:])]
        timings: list[Timing] = []
        self._add(nested, None, start_ns, timings)
        return timings

    def _add(
        self, nested: list[Any], parent: Row | None, start_ns: int, timings: list[Timing]
    ) -> None:
        for event, children in nested:
            facts, own_us = event["args"], event["dur"]
            key = parent, event["name"], facts.get("node_index")
            row = self._rows.get(key) or self._rows.setdefault(key, self._row(event, parent))
            for child, _ in children:
                own_us -= child["dur"]
            reads, writes = _shapes(facts, "input"), _shapes(facts, "output")
            timings.append(
                Timing(row, start_ns + 1000 * event["ts"], 1000 * own_us, parent, reads, writes)
            )
            if children:
                self._add(children, row, start_ns, timings)

    def _row(self, event: Event, parent: Row | None) -> Row:
        facts, node = event["args"], event["name"].removesuffix(SUFFIX)
        op, provider, name = facts["op_name"], facts.get("provider", ""), node
        if name in self._names and parent is not None:  # each subgraph numbers its own nodes
            name = f"{parent.name}/{node}"
        while name in self._names:
            name += "'"
        self._names.add(name)
        tensors = (*facts.get("input_type_shape", ()), *facts.get("output_type_shape", ()))
        item_bytes = tuple(_ITEM_BYTES.get(kind) for tensor in tensors for kind in tensor)
        return Row(
            name,
            op,
            backend_name(provider),
            module=module_of_name(_source_of(node), op),
            fallbacks=self._fallbacks if provider == CPU_PROVIDER else (),
            cost=OperatorCost(op, item_bytes),
        )


def _source_of(node: str) -> str:
    """The name of the model's node that a fused one is called after: `a/Mul/LayerNormFusion/`."""
    parts = node.rstrip("/").split("/")
    while len(parts) > 1 and "Fusion" in parts[-1]:
        parts.pop()
    return "/".join(parts)


def _shapes(facts: Event, side: str) -> Shapes:
    tensors = facts.get(side + "_type_shape", ())
    return tuple([tuple(shape) for tensor in tensors for shape in tensor.values()])
