"""The names and attributes of spans."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ...pipe.model import Inferences, Plan, Polynomial, Workload
from ...pipe.model.polynomial import evaluate
from ...pipe.model.structure import SymbolicShape, input_shapes_at, shape_at
from ...text import size_text
from ..names import exportable
from ..timeline import other_ns

Attributes = dict[str, str | int | tuple[str, ...]]
_Formula = tuple[SymbolicShape, ...] | Polynomial | int | None

MAX_SOURCES = 32


def inference_name(plan: Plan) -> str:
    return f"inference {exportable(plan.network.name)}"


def of_inferences(runs: Inferences, reasons: Iterable[str]) -> Iterator[Attributes]:
    """The attributes of each inference's span. `reasons` say why each is traced."""
    plan = runs.plan
    columns = {f"layertap.{exportable(fact.name)}": x for fact, x in runs.all_facts.items()}
    columns["layertap.other_ns"] = other_ns(runs)
    columns |= {"layertap.sequence": runs.sequence, "thread.id": runs.thread_id}
    table = np.column_stack(list(columns.values())).tolist()
    for index, (values, reason) in enumerate(zip(table, reasons, strict=True)):
        shapes = input_shapes_at(plan, runs.sizes(index))
        texts: dict[str, str | int | None] = {
            "layertap.network": plan.network.name,
            "layertap.input_shapes": ", ".join(f"{name}={size_text(x)}" for name, x in shapes),
            "layertap.sampled_for": reason,
            "error.type": runs.errors.get(index),
        }
        numbers: Attributes = {k: x for k, x in zip(columns, values, strict=True) if x >= 0}
        yield numbers | _without_missing(texts)


def of_part(plan: Plan, name: str) -> Attributes:
    """The attributes of the span of `inputs`, `planning` or `resume`."""
    return _without_missing({"layertap.network": plan.network.name, "layertap.part": name})


def of_calls(calls: int) -> Attributes:
    """The attributes that a layer's span gains by running so many times."""
    return {"layertap.calls": calls} if calls > 1 else {}


class LayerAttributes:
    """The names and attributes of a plan's layer spans.

    Shapes and costs may depend on sizes. Each distinct formula is worked out once, and a model of
    repeated blocks has few of them.
    """

    def __init__(self, plan: Plan) -> None:
        self.names = [exportable(row.layer.name) for row in plan.workloads]
        self.constant = [_of_layer(plan, row) for row in plan.workloads]
        formulas: dict[tuple[str, _Formula], int] = {}
        self.sized = [
            [formulas.setdefault(entry, len(formulas)) for entry in _formulas(row).items()]
            for row in plan.workloads
        ]
        """For each row, where its shapes, FLOPs and bytes are in what `at` returns."""
        self._formulas = list(formulas)

    def at(self, sizes: Mapping[str, int]) -> list[Attributes]:
        """Each formula's attribute for these values of the plan's symbols, if it is known."""
        return [_without_missing({key: _value(x, sizes)}) for key, x in self._formulas]


def _formulas(row: Workload) -> dict[str, _Formula]:
    given = row.formulas or row
    return {
        "layertap.output_shapes": given.output_shapes,
        "layertap.flops": given.flops,
        "layertap.bytes": given.bytes,
    }


def _value(formula: _Formula, sizes: Mapping[str, int]) -> str | int | None:
    if isinstance(formula, tuple):
        return ", ".join(size_text(shape_at(shape, sizes)) for shape in formula)
    return None if formula is None else evaluate(formula, sizes)


def _of_layer(plan: Plan, row: Workload) -> Attributes:
    layer = row.layer
    attributes = _without_missing(
        {
            "layertap.network": plan.network.name,
            "layertap.layer": layer.name,
            "layertap.op": layer.op,
            "layertap.module": layer.module,
            "layertap.backend": row.backend,
            "layertap.device": row.device,
            "layertap.fallback": "; ".join(f"{no.backend}: {no.reason}" for no in row.fallbacks),
        }
    )
    if layer.sources not in ((), (layer.name,)):
        attributes["layertap.sources"] = tuple(map(exportable, layer.sources[:MAX_SOURCES]))
    return attributes


def _without_missing(facts: dict[str, str | int | None]) -> Attributes:
    """Drop the attributes that the source did not report or measure."""
    known: Attributes = {}
    for key, value in facts.items():
        if isinstance(value, str) and value:
            known[key] = exportable(value)
        elif isinstance(value, int) and 0 <= value < 2**63:
            known[key] = value
    return known
