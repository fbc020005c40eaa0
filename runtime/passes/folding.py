"""Computes ahead of time what does not depend on the inputs' values."""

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

_NEVER = {"Bernoulli", "Dropout", "Loop", "Multinomial", "If", "Scan", "SequenceMap"}
"""These and the Random operators give another result each time, or may take any time at all."""

_SELECTIONS = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
"""The size of their results depends on the values, but the operands' sizes bound it."""

_FREE_BYTES = 1024
"""Results so small are shape arithmetic, which is always folded."""


@dataclass(slots=True)
class Allowance:
    """How much `optimize`, or one plan, may still fold. What does not fit is made at each run."""

    bytes: int = SPARE_BYTES
    fill_bytes: int = 0
    """For larger results of ConstantOfShape: one stored value, until a backend packs it."""

    @classmethod
    def for_weights(cls, weights: Iterable[NDArray[Any]]) -> Self:
        # A weight may be widened four times over, and then be scaled, reshaped and transposed.
        return cls(SPARE_BYTES + 16 * sum(weight.nbytes for weight in weights), MAX_FILL_BYTES)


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
    operands = [tensors[name].value if name else None for name in layer.inputs]
    if reads_only_shape(layer):
        operands = [np.broadcast_to(np.False_, tensors[layer.inputs[0]].dims)]
    elif not _charge(layer, [x for x in operands if x is not None], outputs, allowance):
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
    layer: Layer, operands: list[NDArray[Any]], outputs: list[Tensor], allowance: Allowance
) -> bool:
    """Take the results' bytes from the allowance. False if they do not fit."""
    if all(tensor.is_static for tensor in outputs):
        made = sum(map(span_bytes, outputs))
    elif layer.op in _SELECTIONS:  # an index on each axis, as in NonZero
        made = len(outputs) * sum(8 * x.size * (x.ndim or 1) for x in operands)
    else:
        return False
    if any(map(_is_hollow, operands)):
        return False
    if made <= _FREE_BYTES:
        return True
    if made <= min(allowance.bytes, SPARE_BYTES + 4 * sum(x.nbytes for x in operands)):
        allowance.bytes -= made
        return True
    if layer.op == "ConstantOfShape" and made <= allowance.fill_bytes:
        allowance.fill_bytes -= made
        return True
    return False


def _is_hollow(x: NDArray[Any]) -> bool:
    """Whether an empty or repeated operand spans far more than it stores, as scratch then may."""
    stored = math.prod(size for size, stride in zip(x.shape, x.strides, strict=True) if stride)
    return span_bytes(Tensor.constant(x)) - min(x.size, stored) * x.itemsize > SPARE_BYTES


_REFERENCE = CpuRef()
