"""Builds a plan over symbols from the rows and shapes that sampled calls have shown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ...pipe.model import NOT_MEASURED, Column, Formulas, Layer, Network, Plan, Shape, Workload
from ...pipe.model.structure import shape_at, with_formulas
from ...pipe.shape_fitting import ShapeFitter
from .rows import Row, Shapes, Timing

Inputs = tuple[tuple[str, Shape], ...]
Declared = Mapping[str, Sequence[object] | None]
"""The shape that a model declares for each input, in which a string names a size."""

MAX_ROWS = 20_000
MAX_SYMBOLS = 128
"""A plan whose shapes would need more symbols goes without its rows' shapes."""
_MAX_EXAMPLES = 24


@dataclass(slots=True)
class RowTotal:
    """All calls of a row in one inference. A size that differed between them is -1."""

    row: Row
    parent: Row | None
    start_ns: int
    own_ns: int
    calls: int
    input_shapes: Shapes
    output_shapes: Shapes


Totals = Mapping[str, RowTotal]


def totals_of(timings: Sequence[Timing]) -> Totals:
    """Each row's calls added up, by the row's name, in the order of their first calls."""
    totals: dict[str, RowTotal] = {}
    for row, start_ns, own_ns, parent, inputs, outputs in timings:
        if (total := totals.get(row.name)) is None:
            totals[row.name] = RowTotal(row, parent, start_ns, max(own_ns, 0), 1, inputs, outputs)
        else:
            total.own_ns += max(own_ns, 0)
            total.calls += 1
            total.input_shapes = _shared(total.input_shapes, inputs)
            total.output_shapes = _shared(total.output_shapes, outputs)
    return totals


def _shared(first: Shapes, other: Shapes) -> Shapes:
    if first == other:
        return first
    return tuple(
        tuple(a if a == b else -1 for a, b in zip(mine, theirs, strict=True))
        for mine, theirs in zip(first, _like(first, other), strict=True)
    )


def _like(pattern: Shapes, shapes: Shapes) -> list[Shape]:
    """As many shapes as `pattern` has, of its ranks. One that has another rank is unknown."""
    return [
        shapes[at] if at < len(shapes) and len(shapes[at]) == len(model) else (-1,) * len(model)
        for at, model in enumerate(pattern)
    ]


class PlanBuilder:
    """Keeps one plan that describes every observation so far, and replaces it when one does not.

    All observations have the same inputs, of the same ranks. The plan has every row that ever ran.
    """

    def __init__(self, declared: Declared) -> None:
        self._declared = declared
        self._rows: dict[str, RowTotal] = {}
        self._fitter: ShapeFitter | None = None
        self._examples: list[tuple[Inputs, Totals]] = []
        """The observations that changed the plan, from which a fitter for more rows can start."""
        self._names: list[str] = []
        self.plan: Plan | None = None
        self.is_stale = False
        """Whether `build` must be called before `plan` describes all observations."""

    @property
    def rows(self) -> list[Row]:
        """Every row that has run, in the order of the plan's."""
        return [total.row for total in self._rows.values()]

    def observe(self, inputs: Inputs, totals: Totals) -> dict[str, int]:
        """Take a call's shapes. Returns the sizes of the symbols, as they now are."""
        new = [name for name in totals if name not in self._rows][: MAX_ROWS - len(self._rows)]
        if new or self._fitter is None:
            self._rows.update((name, totals[name]) for name in new)
            self._start_fitter(inputs, totals)
        assert self._fitter is not None
        if not self._fitter.observe(self._shapes(inputs, totals)) or new or not self._examples:
            self.is_stale = True
            self._examples = [*self._examples[-_MAX_EXAMPLES:], (inputs, totals)]
        return self._fitter.sizes

    def sizes_for(self, inputs: Inputs) -> dict[str, int] | None:
        """The sizes that these inputs give the plan's symbols; None if they do not fit it."""
        if self.plan is None:
            return None
        sizes: dict[str, int] = {}
        formulas = self.plan.input_formulas or self.plan.input_shapes
        for (_, formula), (_, shape) in zip(formulas, inputs, strict=True):
            for size, value in zip(formula, shape, strict=True):
                if value != (size if isinstance(size, int) else sizes.setdefault(str(size), value)):
                    return None
        return sizes

    def build(
        self, network: Network, layer_of: Callable[[Row], Layer], guid: Callable[[], int]
    ) -> Plan:
        """Make the plan that describes all observations."""
        assert self._fitter is not None
        fitted = self._fitter.shapes()
        shapes = iter([fitted[name] for name in self._names])
        inputs = tuple((name, next(shapes)) for name, _ in self._examples[-1][0])
        symbols = tuple(self._fitter.sizes)
        if too_many := len(symbols) > MAX_SYMBOLS:
            symbols = tuple({str(n): 0 for _, x in inputs for n in x if not isinstance(n, int)})
        workloads: dict[str, Workload] = {}
        for name, total in self._rows.items():
            row, parent = total.row, workloads.get(total.parent.name) if total.parent else None
            reads = tuple(next(shapes) for _ in total.input_shapes)
            writes = tuple(next(shapes) for _ in total.output_shapes)
            workload = Workload(
                guid(), layer_of(row), row.backend, fallbacks=row.fallbacks, device=row.device,
                parent=parent.guid if parent else None,
            )  # fmt: skip
            costs = row.cost(reads, writes) if row.cost else (None, None)
            formulas = Formulas() if too_many else Formulas(reads, writes, *costs)
            workloads[name] = with_formulas(workload, formulas)
        self.is_stale = False
        self.plan = Plan(
            guid(),
            network,
            tuple(workloads.values()),
            tuple((name, shape_at(shape, {})) for name, shape in inputs),
            symbols=symbols,
            input_formulas=inputs if symbols else (),
        )
        return self.plan

    def _start_fitter(self, inputs: Inputs, totals: Totals) -> None:
        self._names = [name for name, _ in inputs]
        declared = {name: self._declared.get(name) for name in self._names}
        for name, total in self._rows.items():
            self._names += (f"{name}:in{at}" for at in range(len(total.input_shapes)))
            self._names += (f"{name}:out{at}" for at in range(len(total.output_shapes)))
        first, *others = (self._shapes(*each) for each in (*self._examples, (inputs, totals)))
        self._fitter = ShapeFitter(dict(zip(self._names, first, strict=True)), declared)
        for shapes in others:
            self._fitter.observe(shapes)

    def _shapes(self, inputs: Inputs, totals: Totals) -> list[Shape]:
        """The shapes of the inputs, then of each row's tensors. A row that did not run has none."""
        shapes = [shape for _, shape in inputs]
        for name, first in self._rows.items():
            total = totals.get(name)
            reads, writes = (total.input_shapes, total.output_shapes) if total else ((), ())
            if reads == first.input_shapes and writes == first.output_shapes:
                shapes += reads + writes
            else:
                shapes += _like(first.input_shapes, reads) + _like(first.output_shapes, writes)
        return shapes


def row_times(
    plan: Plan, count: int, samples: Mapping[int, Totals]
) -> tuple[Column, Column, Column | None]:
    """The rows' starts, own times and calls in `count` inferences, of which some were sampled."""
    shape = count, len(plan.workloads)
    if not samples:  # this takes no memory, however many rows there are
        unmeasured = np.broadcast_to(np.int64(NOT_MEASURED), shape)
        return unmeasured, unmeasured, None
    starts, own = np.full((2, *shape), NOT_MEASURED, np.int64)
    repeats = None
    for place, totals in samples.items():
        first_ns = next(iter(totals.values())).start_ns
        rows = [totals.get(workload.layer.name) for workload in plan.workloads]
        starts[place] = [row.start_ns if row else first_ns for row in rows]
        own[place] = [row.own_ns if row else 0 for row in rows]
        calls = [row.calls if row else 0 for row in rows]
        if repeats is None and calls.count(1) < len(calls):
            repeats = np.where(own < 0, NOT_MEASURED, 1)
        if repeats is not None:
            repeats[place] = calls
    return starts, own, repeats
