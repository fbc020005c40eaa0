"""Describes the rows inside control flow, which become known only as its subgraphs run."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ...pipe import model
from ..backends import Transfer
from ..backends.control_flow import RUNTIME
from ..graph import Layer, Shape, Tensor, cost
from ..graph.sizes import example
from .plan import ExecutionPlan
from .sequels import Sequel
from .sizes import InputShapes

RowKey = tuple[str, str]
"""A row's layer, by name, and its backend."""


@dataclass(eq=False)
class SubgraphPlan:
    """One plan of a subgraph."""

    start: Sequel | None
    plan: ExecutionPlan
    shapes: InputShapes
    """Those from which it was made."""
    has_run_others: bool = False
    """Whether it has run any other shapes, as one over symbols may."""

    def admits(self, shapes: InputShapes) -> bool:
        sizes = self.plan.sizes
        return sizes.admits(shapes, sizes.new_registers()) if sizes else shapes == self.shapes


@dataclass(frozen=True, slots=True, eq=False)
class NestedPlan:
    """The description of a plan, with the rows that have run inside its control flow."""

    described: model.Plan
    version: int
    places: dict[RowKey, int]
    outer_places: list[int]
    """Where the rows of the plan itself are."""
    parents: list[int]
    """The place of each row's parent; -1 for one that has none."""


class NestedRows:
    """The rows that have run inside each control-flow layer of one network.

    A row has shapes and costs for as long as all its calls have had the same.
    """

    def __init__(self, describe: Callable[[Layer], model.Layer], new_guid: Callable[[], int]):
        self._describe, self._new_guid = describe, new_guid
        self._inside: dict[str, dict[RowKey, model.Workload]] = defaultdict(dict)
        self.version = 0
        """It rises whenever a row is added or changed."""

    def add(self, owner: Layer, subgraph: SubgraphPlan) -> None:
        """Take in the rows of a plan that has run inside `owner`."""
        inside = self._inside[owner.name]
        for row in self._rows(subgraph):
            known = inside.get(key := (row.layer.name, row.backend))
            if (merged := row if known is None else _what_both_have(known, row)) != known:
                inside[key] = merged
                self.version += 1

    def nest_in(self, outer: model.Plan) -> NestedPlan:
        """A new description, in which each control-flow row is followed by those inside it."""
        rows: list[model.Workload] = []
        parents: list[int] = []
        waiting = [(row, -1) for row in reversed(outer.workloads)]
        while waiting:
            row, parent = waiting.pop()
            if row.backend == RUNTIME.name:
                inside = self._inside.get(row.layer.name, {})
                waiting += [(inner, len(rows)) for inner in reversed(inside.values())]
            above = rows[parent].guid if parent >= 0 else None
            rows.append(replace(row, guid=self._new_guid(), parent=above))
            parents.append(parent)
        outer_places = [index for index, parent in enumerate(parents) if parent < 0]
        places = {(row.layer.name, row.backend): index for index, row in enumerate(rows)}
        described = replace(outer, guid=self._new_guid(), workloads=tuple(rows))
        return NestedPlan(described, self.version, places, outer_places, parents)

    def _rows(self, subgraph: SubgraphPlan) -> Iterator[model.Workload]:
        plan = subgraph.plan
        for planned in plan.stages:
            for layer in planned.stage.rows:
                if isinstance(layer, Transfer) or planned.backend is None:
                    continue
                tensors = {
                    name: _as_run(plan.tensors[name], subgraph.has_run_others)
                    for name in cost.operands(layer)
                }
                yield model.Workload(
                    0,
                    self._describe(layer),
                    planned.backend.name,
                    tuple(known_shape(tensors[name]) for name in layer.reads),
                    tuple(known_shape(tensors[name]) for name in layer.writes),
                    cost.flops(layer, tensors),
                    cost.traffic(layer, tensors),
                    plan.placements[layer].fallbacks,
                    planned.stage.device,
                )


def row_keys(subgraph: SubgraphPlan) -> list[RowKey | None]:
    """The key of each row of a plan. A copy has none: its time is that of the control flow."""
    return [
        None if isinstance(row, Transfer) or x.backend is None else (row.name, x.backend.name)
        for x in subgraph.plan.stages
        for row in x.stage.rows
    ]


def _as_run(tensor: Tensor, sizes_vary: bool) -> Tensor:
    """A tensor with numbers for its symbolic sizes, or with those unknown if they vary."""
    if tensor.shape is None:
        return tensor
    sizes = (n if type(n) is int else None if sizes_vary else example(n) for n in tensor.shape)
    return Tensor(tuple(sizes), tensor.dtype)


def known_shape(tensor: Tensor) -> Shape:
    """A tensor's shape as a description has it, with -1 for what is not known."""
    shape = (None,) if tensor.shape is None else tensor.shape
    return tuple(size if isinstance(size, int) else -1 for size in shape)


def _what_both_have(known: model.Workload, row: model.Workload) -> model.Workload:
    """The known row, without the sizes and costs in which the other differs."""

    def common(these: tuple[Shape, ...], those: tuple[Shape, ...]) -> tuple[Shape, ...]:
        if list(map(len, these)) != list(map(len, those)):
            return ((-1,),) * len(these)
        pairs = zip(these, those, strict=True)
        return tuple(tuple(a if a == b else -1 for a, b in zip(*x, strict=True)) for x in pairs)

    return replace(
        known,
        input_shapes=common(known.input_shapes, row.input_shapes),
        output_shapes=common(known.output_shapes, row.output_shapes),
        flops=known.flops if known.flops == row.flops else None,
        bytes=known.bytes if known.bytes == row.bytes else None,
    )
