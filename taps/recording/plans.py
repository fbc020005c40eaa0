"""Builds a plan over symbols from the rows and shapes that sampled calls have shown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import numpy as np

from ...pipe.model import NOT_MEASURED, Column, Formulas, Layer, Network, Plan, Shape, Workload
from ...pipe.model.structure import shape_at, with_formulas
from ...pipe.pacing import paced
from ...pipe.shape_fitting import ShapeFitter
from .rows import Row, Shapes, Timing

Inputs = tuple[tuple[str, Shape], ...]
Declared = Mapping[str, Sequence[object] | None]
"""The shape that a model declares for each input, in which a string names a size."""

MAX_ROWS = 20_000
MAX_SYMBOLS = 128
"""A plan whose shapes would need more symbols goes without its rows' shapes."""
_MAX_EXAMPLES = 24


class Totals:
    """Each row's calls in one inference, added up. A size that differed between them is -1.

    It has a list for each figure, as an object for each row would keep the garbage collector busy.
    """

    def __init__(self, timings: Iterable[Timing] = ()) -> None:
        self.places: dict[str, int] = {}
        """Each row's place in the lists, by its name, in the order of their first calls."""
        self.rows: list[Row] = []
        self.parents: list[Row | None] = []
        self.start_ns: list[int] = []
        self.own_ns: list[int] = []
        self.calls: list[int] = []
        self.input_shapes: list[Shapes] = []
        self.output_shapes: list[Shapes] = []
        for row, start_ns, own_ns, parent, inputs, outputs in paced(timings):
            if (at := self.places.setdefault(row.name, len(self.rows))) == len(self.rows):
                self.rows.append(row)
                self.parents.append(parent)
                self.start_ns.append(start_ns)
                self.own_ns.append(max(own_ns, 0))
                self.calls.append(1)
                self.input_shapes.append(inputs)
                self.output_shapes.append(outputs)
            else:
                self.own_ns[at] += max(own_ns, 0)
                self.calls[at] += 1
                self.input_shapes[at] = _shared(self.input_shapes[at], inputs)
                self.output_shapes[at] = _shared(self.output_shapes[at], outputs)

    def __len__(self) -> int:
        return len(self.rows)

    def timing(self, name: str) -> Timing:
        """One row's calls, as if they were one."""
        at = self.places[name]
        return Timing(
            self.rows[at], self.start_ns[at], self.own_ns[at], self.parents[at],
            self.input_shapes[at], self.output_shapes[at],
        )  # fmt: skip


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
        self._rows: dict[str, Timing] = {}
        """Each row as it first ran."""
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
        new = [name for name in totals.places if name not in self._rows]
        del new[MAX_ROWS - len(self._rows) :]
        if new or self._fitter is None:
            self._rows.update((name, totals.timing(name)) for name in paced(new))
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
        costs_of = cache(lambda cost, reads, writes: cost(reads, writes) if cost else (None, None))
        for name, total in paced(self._rows.items()):
            row, parent = total.row, workloads.get(total.parent.name) if total.parent else None
            reads = tuple(next(shapes) for _ in total.input_shapes)
            writes = tuple(next(shapes) for _ in total.output_shapes)
            workload = Workload(
                guid(), layer_of(row), row.backend, fallbacks=row.fallbacks, device=row.device,
                parent=parent.guid if parent else None,
            )  # fmt: skip
            costs = costs_of(row.cost, reads, writes)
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
        for name, total in paced(self._rows.items()):
            self._names += (f"{name}:in{at}" for at in range(len(total.input_shapes)))
            self._names += (f"{name}:out{at}" for at in range(len(total.output_shapes)))
        first, *others = (self._shapes(*each) for each in (*self._examples, (inputs, totals)))
        self._fitter = ShapeFitter(dict(zip(self._names, first, strict=True)), declared)
        for shapes in others:
            self._fitter.observe(shapes)

    def _shapes(self, inputs: Inputs, totals: Totals) -> list[Shape]:
        """The shapes of the inputs, then of each row's tensors. A row that did not run has none."""
        shapes, like = [shape for _, shape in inputs], cache(_like)
        for name, first in paced(self._rows.items()):
            reads: Shapes = ()
            writes: Shapes = ()
            if (at := totals.places.get(name)) is not None:
                reads, writes = totals.input_shapes[at], totals.output_shapes[at]
            if reads == first.input_shapes and writes == first.output_shapes:
                shapes += reads + writes
            else:
                shapes += like(first.input_shapes, reads) + like(first.output_shapes, writes)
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
    names, repeats = [workload.layer.name for workload in plan.workloads], None
    for place, totals in paced(samples.items()):
        # A row that did not run takes the figures that are put last.
        order = [totals.places.get(name, -1) for name in names]
        starts[place], own[place], calls = (
            list(map([*figures, absent].__getitem__, order))
            for figures, absent in (
                (totals.start_ns, totals.start_ns[0]), (totals.own_ns, 0), (totals.calls, 0)
            )
        )  # fmt: skip
        if repeats is None and calls.count(1) < len(calls):
            repeats = np.where(own < 0, NOT_MEASURED, 1)
        if repeats is not None:
            repeats[place] = calls
    return starts, own, repeats
