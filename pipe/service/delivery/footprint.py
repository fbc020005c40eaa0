"""Estimates the memory that queued telemetry keeps alive. Each figure errs on the high side."""

from collections.abc import Iterable

from ...model import Inferences, Layer, Network, Plan, Workload

_BATCH_BYTES, _BLOCK_BYTES = 2048, 3072
_ARRAY_BYTES = 192
_INFERENCE_BYTES = 128
_FORMULA_BYTES = 1024


def held_bytes(
    inferences: Iterable[Inferences], plans: Iterable[Plan], networks: Iterable[Network]
) -> int:
    """The size of one batch's inferences, and of the descriptions that nothing else holds."""
    layers = (layer for network in networks for layer in network.layers)
    described = sum(map(_plan_bytes, plans)) + sum(map(_layer_bytes, layers))
    return _BATCH_BYTES + sum(map(_block_bytes, inferences)) + described


def _block_bytes(block: Inferences) -> int:
    matrices = 2 if block.layer_calls is None else 3
    facts = len(block.facts) * (_ARRAY_BYTES + 8 * len(block))
    return _BLOCK_BYTES + _INFERENCE_BYTES * len(block) + facts + matrices * block.layer_ns.nbytes


def _plan_bytes(plan: Plan) -> int:
    shared = set(map(id, plan.network.layers))
    own_layers = (row.layer for row in plan.workloads if id(row.layer) not in shared)
    return _BLOCK_BYTES + sum(map(_row_bytes, plan.workloads)) + sum(map(_layer_bytes, own_layers))


def _row_bytes(row: Workload) -> int:
    shapes = sum(88 + 16 * len(shape) for shape in (*row.input_shapes, *row.output_shapes))
    fallbacks = sum(128 + len(fallback.reason) for fallback in row.fallbacks)
    return 320 + shapes + fallbacks + (_FORMULA_BYTES if row.formulas else 0)


def _layer_bytes(layer: Layer) -> int:
    texts = (layer.name, layer.module or "", *layer.sources, *layer.members)
    return 256 + sum(64 + len(text) for text in texts)
