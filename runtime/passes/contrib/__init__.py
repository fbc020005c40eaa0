"""Expands onnxruntime's contrib operators, of the domain `com.microsoft`, into standard ones.

They are written in the spellings that the later passes recognise, so that a model which
onnxruntime's optimiser has fused runs on the same kernels as the model before it.
"""

from ....errors import ModelError, one_line
from ...graph import Graph, Layer, Tensor
from ...graph.shape_inference import BAD_OPERAND_ERRORS
from . import attention, dense, grouped_attention, normalisation, quantised, rotary
from .spelling import Rule, Spelling, UnknownVariantError

_RULES: dict[str, Rule] = {
    **attention.RULES,
    **dense.RULES,
    **grouped_attention.RULES,
    **normalisation.RULES,
    **quantised.RULES,
    **rotary.RULES,
}


def is_contrib(layer: Layer) -> bool:
    """Whether the layer is a contrib operator that has an expansion."""
    # onnxruntime registers this one in the standard domain.
    domain = "" if layer.op == "SimplifiedLayerNormalization" else "com.microsoft"
    return layer.op in _RULES and layer.domain in (domain, "com.microsoft")


def expand_contrib(layer: Layer, graph: Graph, tensors: dict[str, Tensor]) -> list[Layer]:
    """The standard layers for a contrib operator. A variant that has none is kept as it is."""
    if any(tensors[name].dtype is None for name in layer.reads):
        return [layer]
    spelling = Spelling(layer, graph, tensors)
    try:
        results = _RULES[layer.op](spelling)
    except UnknownVariantError:
        return [layer]
    except BAD_OPERAND_ERRORS as error:
        raise ModelError(
            f"{layer!r} has a missing or wrong operand or attribute: {one_line(error)}"
        ) from error
    wanted = [*results, *[""] * len(layer.outputs)]
    if any(output and not result for output, result in zip(layer.outputs, wanted, strict=False)):
        return [layer]
    return spelling.giving(*results)
