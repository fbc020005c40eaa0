"""One description, over symbols, for all the plans of a network that have the same rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...pipe import model
from ...pipe.model.facts import MAX_NOTED_FACTS
from ...pipe.model.polynomial import Size, evaluate
from ...pipe.model.structure import SymbolicShape, shape_at, with_formulas
from ...pipe.shape_fitting import ShapeFitter
from ..backends import Transfer
from ..graph import Layer, PreCompiledLayer, Shape, Tensors, cost
from ..stopwatch import total_ns

MAX_SYMBOLS = MAX_NOTED_FACTS - 24
"""The rest of an inference's facts are the runtime's own."""
_SPARE_BYTES = 1 << 20


class Row(NamedTuple):
    """What a row is, whatever its sizes."""

    layer: model.Layer
    backend: str
    device: str | None
    fallbacks: tuple[model.Fallback, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(frozen=True, slots=True, eq=False)
class RowList:
    """The rows that some plans have in common."""

    rows: tuple[Row, ...]
    tensors: tuple[str, ...]
    """The inputs, and every tensor that a row or its cost depends on."""


@dataclass(frozen=True, slots=True)
class Observation:
    """What is to be described of a plan for one set of input shapes."""

    listed: RowList
    work: Sequence[Layer | Transfer]
    """What each row does."""
    inputs: Mapping[str, Sequence[object] | None]
    """The declared shape of each input that is a tensor."""
    shapes: Sequence[Shape]
    """Those of the listed tensors."""
    tensors: Tensors
    memory: tuple[model.Memory, ...]
    preparation: model.Preparation


class SharedDescription:
    """The latest description of some rows. It fits every plan that has had them."""

    def __init__(
        self, first: Observation, network: model.Network, new_guid: Callable[[], int]
    ) -> None:
        self._new_guid = new_guid
        self._fitter = ShapeFitter(
            dict(zip(first.listed.tensors, first.shapes, strict=True)), first.inputs
        )
        self._largest = first.memory
        self._describe(first, network, first.memory)

    @property
    def sizes(self) -> Mapping[str, int]:
        """The values of the symbols in the latest plan."""
        return self._fitter.sizes

    def admit(self, seen: Observation) -> bool:
        """Make `plan` fit these shapes too, replacing it only if need be. False if none can."""
        fits = self._fitter.observe(seen.shapes)
        if len(self.sizes) > MAX_SYMBOLS:
            return False
        self._largest = tuple(
            model.Memory(new.backend, new.weight_bytes, max(new.working_bytes, old.working_bytes))
            for new, old in zip(seen.memory, self._largest, strict=True)
        )
        if not (fits and all(map(covers, self.plan.memory, seen.memory))):
            self._describe(seen, self.plan.network, tuple(map(_with_room, self._largest)))
        sizes = self.sizes
        expected = [None if x is None else evaluate(x, sizes) for x in self._distinct_costs]
        return [expected[index] for index in self._cost_indices] == _costs(seen.work, seen.tensors)

    def _describe(
        self, seen: Observation, network: model.Network, memory: tuple[model.Memory, ...]
    ) -> None:
        shapes, symbols = self._fitter.shapes(), tuple(self.sizes)
        self.plan, costs = describe(seen, shapes, symbols, network, memory, self._new_guid)
        indices = {x: index for index, x in enumerate(dict.fromkeys(costs))}
        self._distinct_costs, self._cost_indices = list(indices), [indices[x] for x in costs]


def describe(
    seen: Observation,
    shapes: Mapping[str, SymbolicShape],
    symbols: tuple[str, ...],
    network: model.Network,
    memory: tuple[model.Memory, ...],
    new_guid: Callable[[], int],
) -> tuple[model.Plan, list["Size | None"]]:
    """Describe rows whose tensors have these shapes. Also gives each row's FLOPs and bytes."""
    costs = _costs(seen.work, _over_symbols(seen.tensors, shapes) if symbols else seen.tensors)
    workloads = (
        with_formulas(
            model.Workload(
                new_guid(),
                row.layer,
                row.backend,
                fallbacks=row.fallbacks,
                device=row.device,
            ),
            model.Formulas(
                tuple(shapes[name] for name in row.reads),
                tuple(shapes[name] for name in row.writes),
                flops,
                traffic,
            ),
        )
        for row, flops, traffic in zip(seen.listed.rows, costs[::2], costs[1::2], strict=True)
    )
    plan = model.Plan(
        new_guid(),
        network,
        tuple(workloads),
        tuple((name, shape_at(shapes[name], {})) for name in seen.inputs),
        total_ns(seen.preparation),
        memory,
        symbols,
        tuple((name, shapes[name]) for name in seen.inputs) if symbols else (),
        seen.preparation,
    )
    return plan, costs


class _SymbolicTensor(NamedTuple):
    """A tensor whose sizes are formulas, for the cost rules."""

    is_static: bool
    rank: int | None
    dims: SymbolicShape
    size: Any
    nbytes: Any


def _over_symbols(
    tensors: Tensors, shapes: Mapping[str, SymbolicShape]
) -> dict[str, _SymbolicTensor]:
    sizes: dict[SymbolicShape, Any] = {shape: math.prod(shape) for shape in {*shapes.values()}}
    found = {}
    for name, shape in shapes.items():
        tensor, size = tensors[name], sizes[shape]
        itemsize = 0 if tensor.dtype is None else tensor.dtype.itemsize
        is_known = tensor.is_static and -1 not in shape
        found[name] = _SymbolicTensor(is_known, tensor.rank, shape, size, size * itemsize)
    return found


def _costs(
    work: Sequence[Layer | Transfer], tensors: Mapping[str, cost.Operand]
) -> list["Size | None"]:
    """Each row's FLOPs and then its bytes."""
    costs: list[Size | None] = []
    for row in work:
        if isinstance(row, Transfer):
            moved = tensors[row.tensor]
            costs += 0, 2 * moved.nbytes if moved.is_static else None
        else:
            opaque = isinstance(row, PreCompiledLayer)
            costs += cost.flops(row, tensors), None if opaque else cost.traffic(row, tensors)
    return costs


def _with_room(memory: model.Memory) -> model.Memory:
    """Leave room for larger shapes, so that steady growth needs few new descriptions."""
    working = memory.working_bytes
    return replace(memory, working_bytes=working and working + max(working, _SPARE_BYTES))


def covers(stated: model.Memory, needed: model.Memory) -> bool:
    """Whether the stated memory still holds. Weights grow when a shape needs another packing."""
    return (
        needed.working_bytes <= stated.working_bytes
        and needed.weight_bytes <= stated.weight_bytes * 1.125
    )
