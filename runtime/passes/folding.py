"""Computes ahead of time what does not depend on the inputs' values."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ModelError, one_line
from ..backends.cpu_ref import CpuRef, reference_workload
from ..graph import Layer, Tensor, Tensors
from ..limits import SPARE_BYTES

_NEVER = {"Bernoulli", "Dropout", "Loop", "Multinomial", "If", "Scan", "SequenceMap"}
"""These and the Random operators give another result each time, or may take any time at all."""

_FREE_BYTES = 1024
"""Results so small are shape arithmetic, which is always folded."""


class Allowance:
    """How much `optimize`, or one plan, may still fold. What does not fit is made at each run."""

    def __init__(self, weights: Iterable[NDArray[Any]] = ()) -> None:
        # A weight may be widened four times over, and then be scaled, reshaped and transposed.
        self.bytes = SPARE_BYTES + 16 * sum(weight.nbytes for weight in weights)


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


def fold(
    layer: Layer, tensors: Tensors, allowance: Allowance, per_plan: bool = False
) -> dict[str, Tensor] | None:
    """The outputs of a layer for which `can_fold` holds; None if it is better left to run.

    `tensors` has the inferred outputs too, so that their size is known before they are made.
    """
    outputs = [tensors[name] for name in layer.writes]
    if any(tensor.dtype is None for tensor in outputs) or _REFERENCE.decline(layer, tensors):
        return None
    read = [tensors[name] for name in layer.reads]
    made = sum(x.nbytes if x.is_static else _most_bytes(layer, tensors) for x in outputs)
    if made > _FREE_BYTES:
        if made > min(allowance.bytes, SPARE_BYTES + 4 * sum(x.nbytes for x in read)):
            return None
        allowance.bytes -= made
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


def _most_bytes(layer: Layer, tensors: Tensors) -> int:
    """Of a result whose size only the operands' values tell."""
    values = [x for name in layer.inputs if name and (x := tensors[name].value) is not None]
    return sum(8 * x.size * (x.ndim or 1) for x in values)  # an index on each axis, as in NonZero


_REFERENCE = CpuRef()
