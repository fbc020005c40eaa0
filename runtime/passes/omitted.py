"""Says why a node of the model is in none of the layers that run."""

from collections.abc import Iterable

from ..graph import Graph, Layer
from .folding import reads_only_shape

CONSTANT = "folded into a constant when the model was loaded"
FROM_SHAPES = "worked out from the input shapes when a plan is made"
REMOVED = "removed, as it changes nothing, repeats another node or is not used"


def omitted_nodes(original: Graph, running: Iterable[Layer]) -> tuple[tuple[str, str], ...]:
    """Return each node of `original` that no running layer came from, with the reason."""
    covered = {node for layer in running for node in layer.sources}
    origins = dict.fromkeys(original.constants, CONSTANT)
    omitted: dict[str, str] = {}
    for layer in original.layers:
        read = {origins.get(name, REMOVED) for name in layer.reads}
        if read <= {CONSTANT}:
            reason = CONSTANT
        else:
            reason = FROM_SHAPES if reads_only_shape(layer) or REMOVED not in read else REMOVED
        origins.update(dict.fromkeys(layer.writes, reason))
        omitted.update((node, reason) for node in layer.sources if node not in covered)
    return tuple(omitted.items())
