"""The names and attributes of spans."""

from ...pipe.model import Inferences, Plan, Workload
from ...text import size_text
from ..names import exportable

Attributes = dict[str, str | int | tuple[str, ...]]

MAX_SOURCES = 32


def inference_name(plan: Plan) -> str:
    return f"inference {exportable(plan.network.name)}"


def of_plan(plan: Plan) -> Attributes:
    """The attributes that all inference spans of a plan share."""
    inputs = ", ".join(f"{name}={size_text(shape)}" for name, shape in plan.input_shapes)
    return _without_missing(
        {"layertap.network": plan.network.name, "layertap.input_shapes": inputs}
    )


def of_inference(runs: Inferences, index: int, reason: str) -> Attributes:
    """The attributes of one inference's span. `reason` is why it was sampled."""
    return _without_missing(
        {
            "layertap.sequence": int(runs.sequence[index]),
            "layertap.sampled_for": reason,
            "layertap.wait_ns": int(runs.wait_ns[index]),
            "layertap.cpu_ns": int(runs.cpu_ns[index]),
            "thread.id": int(runs.thread_id[index]),
            "error.type": runs.errors.get(index),
        }
    )


def of_layer(plan: Plan, row: Workload) -> Attributes:
    """The attributes of a layer's span, which are the same in every inference."""
    layer = row.layer
    attributes = _without_missing(
        {
            "layertap.network": plan.network.name,
            "layertap.layer": layer.name,
            "layertap.op": layer.op,
            "layertap.backend": row.backend,
            "layertap.device": row.device,
            "layertap.output_shapes": ", ".join(map(size_text, row.output_shapes)),
            "layertap.flops": row.flops,
            "layertap.bytes": row.bytes,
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
