"""Lowers a layer to kernel calls. Each module gives a table of the operators that it lowers."""

from .....errors import BackendError
from ....graph import FUSED_DOMAIN, Layer, Tensors
from ..program import Program
from . import (
    attention,
    conv_transpose,
    convolution,
    decoders,
    einsum,
    elementwise,
    indexing,
    matmul,
    movement,
    normalisation,
    pooling,
    quantised,
    recurrent,
    reduction,
    resize,
    sampling,
    scatter,
    selection,
    trees,
)
from .rule import Lowering

LOWERINGS: dict[str, Lowering] = {
    **attention.LOWERINGS,
    **convolution.LOWERINGS,
    **decoders.LOWERINGS,
    **einsum.LOWERINGS,
    **elementwise.LOWERINGS,
    **indexing.LOWERINGS,
    **matmul.LOWERINGS,
    **movement.LOWERINGS,
    **normalisation.LOWERINGS,
    **pooling.LOWERINGS,
    **quantised.LOWERINGS,
    **recurrent.LOWERINGS,
    **reduction.LOWERINGS,
    **resize.LOWERINGS,
    **sampling.LOWERINGS,
    **scatter.LOWERINGS,
    **selection.LOWERINGS,
    **trees.LOWERINGS,
    **conv_transpose.LOWERINGS,
}


def decline(layer: Layer, tensors: Tensors) -> str | None:
    """Why a layer cannot be lowered; None if it can."""
    if (layer.domain, layer.op) == (FUSED_DOMAIN, "FusedSteps"):
        return None
    lowering = LOWERINGS.get(layer.qualified_op)
    if lowering is None:
        return f"it has no kernel for {layer.op}"
    return lowering.decline(layer, tensors)


def lower(program: Program, layer: Layer) -> None:
    """Add the steps of a layer that was not declined."""
    if layer.op == "FusedSteps":
        for part in layer.parts:
            lower(program, part)
    elif any(program.tensors[name].size for name in layer.writes):
        try:
            LOWERINGS[layer.qualified_op].lower(program, layer)
        except ValueError as error:
            raise BackendError(f"CpuAcc cannot prepare {layer!r}: {error}") from error
    else:
        for name in layer.writes:
            program.output(name)
