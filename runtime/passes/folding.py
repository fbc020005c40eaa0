"""Computes ahead of time what does not depend on the inputs' values."""

import numpy as np

from ...errors import ModelError, one_line
from ..backends.cpu_ref import CpuRef, reference_workload
from ..graph import Layer, Tensor, Tensors

_NEVER = {"Bernoulli", "Dropout", "Loop", "Multinomial", "If", "Scan", "SequenceMap"}
"""These and the Random operators give another result each time, or may take any time at all."""

_MOST_GROWTH_BYTES = 256 << 20
"""A result that is larger than its operands by more than this is made at each run instead."""


def is_foldable(layer: Layer) -> bool:
    """Whether the same operands always give the same result, soon."""
    return layer.op not in _NEVER and not layer.op.startswith("Random")


def reads_only_shape(layer: Layer) -> bool:
    return layer.op in ("Shape", "Size") and not layer.domain


def can_fold(layer: Layer, tensors: Tensors) -> bool:
    """Whether all that the layer needs is known."""
    if reads_only_shape(layer):
        return tensors[layer.input(0)].is_static
    return all(tensors[name].value is not None for name in layer.reads) and is_foldable(layer)


def fold(layer: Layer, tensors: Tensors, per_plan: bool = False) -> dict[str, Tensor] | None:
    """The outputs of a layer for which `can_fold` holds; None if it is better left to run.

    `tensors` has the inferred outputs too, so that their size is known before they are made.
    """
    outputs = [tensors[name] for name in layer.writes]
    if any(tensor.dtype is None for tensor in outputs) or _REFERENCE.decline(layer, tensors):
        return None
    made = sum(tensor.nbytes for tensor in outputs if tensor.is_static)
    if made > _MOST_GROWTH_BYTES + 4 * sum(tensors[name].nbytes for name in layer.reads):
        return None
    operands = [tensors[name].value if name else None for name in layer.inputs]
    if reads_only_shape(layer):
        operands = [np.broadcast_to(np.False_, tensors[layer.inputs[0]].dims)]
    try:
        with np.errstate(all="ignore"):
            result = reference_workload(layer, tensors)(*operands)
    except Exception as error:
        raise ModelError(f"{layer!r} fails on its constant inputs: {one_line(error)}") from error
    results = zip(layer.outputs, result if isinstance(result, tuple) else (result,), strict=False)
    return {
        name: Tensor.constant(np.asarray(value, tensors[name].dtype), per_plan)
        for name, value in results
        if name
    }


_REFERENCE = CpuRef()
