"""Tells when a network leaves much of its work to CpuRef, although a faster backend came first."""

from collections import Counter
from collections.abc import Mapping

from ...pipe.model import Fallback
from ...text import listed, printable
from ..backends.cpu_ref import CpuRef
from ..graph import Layer, Tensor, Tensors, cost

MUCH = 0.2
"""The share of the work from which CpuRef, at several times the cost, takes most of the time."""

LEAST_WORK = 1000
"""Handling fewer elements than this takes less time than the call itself."""

_FLOPS_PER_ELEMENT = 32
"""A product does about this many in the time that it takes to read and write one element."""

_USUAL_SIZE = 64
"""What a symbolic size is taken to be, other than the batch's."""

_FAST_ON_CPU_REF = {
    *("Compress", "DFT", "GlobalLpPool", "LpPool", "NonMaxSuppression", "NonZero", "STFT"),
    *("ReduceLogSumExp", "Unique", "AssignVariables", "ReadVariables"),
}
"""No backend runs these much faster. Nor does any for text, sequences and maps."""


def slow_layers_warning(
    assignment: Mapping[Layer, str],
    fallbacks: Mapping[Layer, tuple[Fallback, ...]],
    tensors: Tensors,
) -> str | None:
    """A message with the operators and the remedy; None if there is no cause for one."""
    slow = [
        layer
        for layer, backend in assignment.items()
        if backend == CpuRef.name and layer in fallbacks and _could_be_faster(layer, tensors)
    ]
    by_op: Counter[str] = Counter()
    for layer in slow:
        by_op[layer.shown_op] += _work(layer, tensors)
    if by_op.total() < LEAST_WORK:
        return None
    share = by_op.total() / sum(_work(layer, tensors) for layer in assignment)
    if share < MUCH:
        return None
    ops = [printable(op) for op, _ in by_op.most_common()]
    declined = fallbacks[max(slow, key=lambda layer: _work(layer, tensors))]
    if any(fallback.backend == "OnnxRuntime" for fallback in declined):
        remedy = "Export the model in float32, or without these operators"
    else:
        remedy = "List the backend OnnxRuntime before CpuRef, as in CpuAcc,OnnxRuntime,CpuRef"
    return (
        f"about {share:.0%} of the work runs on CpuRef, which is slow: {listed(ops, most=6)} "
        f"({declined[-1].backend}: {printable(declined[-1].reason)}). {remedy}."
    )


def _could_be_faster(layer: Layer, tensors: Tensors) -> bool:
    touched = (tensors[name] for name in (*layer.reads, *layer.writes))
    has_objects = any(x.onnx_type or x.dtype == object for x in touched)
    return layer.op not in _FAST_ON_CPU_REF and not has_objects


def _work(layer: Layer, tensors: Tensors) -> int:
    """A rough cost in elements: those of its largest computed tensor, and its FLOPs as such."""
    sized = {name: _at_usual_sizes(tensors[name]) for name in cost.operands(layer)}
    computed = (name for name in (*layer.reads, *layer.writes) if tensors[name].value is None)
    largest = max((sized[name].size for name in computed), default=0)
    return largest + int(cost.flops(layer, sized) or 0) // _FLOPS_PER_ELEMENT


def _at_usual_sizes(tensor: Tensor) -> Tensor:
    if tensor.shape is None or tensor.is_static:
        return tensor
    guesses = (1, *[_USUAL_SIZE] * len(tensor.shape))
    pairs = zip(tensor.shape, guesses, strict=False)
    return Tensor(tuple(n if isinstance(n, int) else guess for n, guess in pairs), tensor.dtype)
