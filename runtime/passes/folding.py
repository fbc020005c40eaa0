"""Constant folding: computes ahead of time what does not depend on the inputs' values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ...errors import ModelError, one_line
from ..backends.cpu_ref import CpuRef, reference_workload
from ..graph import Layer, Tensor, Tensors
from ..graph.shape_inference import span_bytes
from ..limits import MAX_FILL_BYTES, SPARE_BYTES

_NEVER_FOLDED = {"Bernoulli", "Dropout", "Loop", "Multinomial", "If", "Scan", "SequenceMap"}
_NEVER_FOLDED |= {"AssignVariables", "ReadVariables"}
"""Never folded, like the Random operators: their result varies or their time is unbounded."""

_SELECTIONS = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
"""Operators whose output size depends on the values, but is bounded by the operands' sizes."""

_FREE_BYTES = 1024
"""Results up to this size count as shape arithmetic, and are always folded."""


@dataclass(slots=True)
class FoldBudget:
    """The bytes that `optimize`, or one plan, may still fold. The rest is computed in each run."""

    bytes: int = SPARE_BYTES
    fill_bytes: int = 0
    """A separate budget for ConstantOfShape, which stores one value until a backend packs it."""

    @classmethod
    def for_weights(cls, weights: Iterable[NDArray[Any]]) -> Self:
        # A weight may be widened four times over, and then be scaled, reshaped and transposed.
        return cls(SPARE_BYTES + 16 * sum(weight.nbytes for weight in weights), MAX_FILL_BYTES)


def is_foldable(layer: Layer) -> bool:
    """Whether the operator is deterministic and runs in bounded time."""
    return layer.op not in _NEVER_FOLDED and not layer.op.startswith("Random")


def reads_only_shape(layer: Layer) -> bool:
    return layer.op in ("Shape", "Size") and not layer.domain


def can_fold(layer: Layer, tensors: Tensors) -> bool:
    """Whether the layer is foldable and every value or shape that it reads is known."""
    if reads_only_shape(layer):
        return tensors[layer.input(0)].is_static
    return all(tensors[name].value is not None for name in layer.reads) and is_foldable(layer)


def fold(
    layer: Layer, tensors: Tensors, budget: FoldBudget, per_plan: bool = False
) -> dict[str, Tensor] | None:
    """Compute the outputs of a layer for which `can_fold` holds; None if it should run instead.

    `tensors` has the inferred outputs too, so that their size is known before they are made.
    """
    outputs = [tensors[name] for name in layer.writes]
    if any(tensor.dtype is None for tensor in outputs) or _REFERENCE.decline(layer, tensors):
        return None
    operands = [tensors[name].value if name else None for name in layer.inputs]
    if reads_only_shape(layer):
        operands = [np.broadcast_to(np.False_, tensors[layer.inputs[0]].dims)]
    elif not _charge(layer, [x for x in operands if x is not None], outputs, budget):
        return None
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


def _charge(
    layer: Layer, operands: list[NDArray[Any]], outputs: list[Tensor], budget: FoldBudget
) -> bool:
    """Take the results' bytes from the budget. Return False if they do not fit."""
    if all(tensor.is_static for tensor in outputs):
        made = sum(map(span_bytes, outputs))
    elif layer.op in _SELECTIONS:  # an index on each axis, as in NonZero
        made = len(outputs) * sum(8 * x.size * (x.ndim or 1) for x in operands)
    else:
        return False
    if any(map(_spans_more_than_stored, operands)):
        return False
    if made <= _FREE_BYTES:
        return True
    if made <= min(budget.bytes, SPARE_BYTES + 4 * sum(x.nbytes for x in operands)):
        budget.bytes -= made
        return True
    if layer.op == "ConstantOfShape" and made <= budget.fill_bytes:
        budget.fill_bytes -= made
        return True
    return False


def _spans_more_than_stored(x: NDArray[Any]) -> bool:
    """Whether an empty or broadcast operand spans far more bytes than it stores.

    Folding it could need scratch memory of the full span.
    """
    stored = math.prod(size for size, stride in zip(x.shape, x.strides, strict=True) if stride)
    return span_bytes(Tensor.constant(x)) - min(x.size, stored) * x.itemsize > SPARE_BYTES


_REFERENCE = CpuRef()
