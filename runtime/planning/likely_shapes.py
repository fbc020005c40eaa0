"""Guesses the input shapes from which a network is planned as it loads."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...pipe.tokens import is_cache
from ..graph import Dim, Layer, TensorInfo
from ..graph.sizes import Size, example
from .plan import ExecutionPlan
from .sequels import Sequel
from .sizes import InputShapes

_IMAGE_SIDE = 224
_LENGTH = 56
"""The guess for a sequence, such as a prompt."""
_SELECTED = 44
"""The guess for a size that the data decide, such as the boxes that pass a threshold."""
_COMPUTED_LENGTH = 200
"""The guess for a size that a layer computes as a value, such as the frames of an utterance."""


def with_batch_of_one(inputs: Sequence[TensorInfo]) -> InputShapes | None:
    """The shapes, if no size is free but the first of each input."""
    declared = [info.shape for info in inputs]
    if any(x is None or not all(isinstance(n, int) for n in x[1:]) for x in declared):
        return None
    return tuple(tuple(n if isinstance(n, int) else 1 for n in x or ()) for x in declared)


def likely_shapes(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[InputShapes]:
    """Shapes with a batch of 1: one set, or for a decoder with a cache, a prompt and a token.

    A wrong guess costs only the time of a plan that is not used.
    """
    if any(info.shape is None for info in inputs):
        return []
    batch = {info.shape[0] for info in inputs if info.shape and len(info.shape) > 1} - {None}
    # A model may leave a head's size free in its past. Its present then has the inferred one.
    presents = (info.shape[-1] for info in outputs if info.shape and len(info.shape) == 4)
    head_size = next((size for size in presents if isinstance(size, int)), None)

    def size(info: TensorInfo, axis: int, declared: Dim, new: int, cached: int) -> int:
        shape = info.shape or ()
        if isinstance(declared, int):
            return declared
        if declared in batch or (axis == 0 and len(shape) > 1):
            return 1
        if is_cache(info.name):
            return head_size if head_size and axis == 3 and isinstance(shape[2], str) else cached
        if len(shape) == 4 and sum(not isinstance(n, int) for n in shape[1:]) > 1:
            return _IMAGE_SIDE
        return _LENGTH if "encoder" in info.name else new + cached * ("mask" in info.name)

    phases = (
        [(_LENGTH, 0), (1, _LENGTH)] if any(is_cache(x.name) for x in inputs) else [(_LENGTH, 0)]
    )
    return [
        tuple(tuple(size(x, *axis, *phase) for axis in enumerate(x.shape or ())) for x in inputs)
        for phase in phases
    ]


def likely_sequel_shapes(plan: ExecutionPlan, sequel: Sequel) -> InputShapes | None:
    """What a plan would leave to its sequel, on usual data; None if a rank is unknown."""
    producers = {name: layer for layer in plan.placements for name in layer.writes}
    values = []
    for info in sequel.declared:
        tensor = plan.tensors[info.name]
        if tensor.shape is None:
            return None
        count = 0 if _selects_the_rest(info.name, producers) else _SELECTED
        shape = [example(n) if isinstance(n, int | Size) else count for n in tensor.shape]
        if tensor._formula is not None and info.name in sequel.holds_sizes:
            values.append(np.array([*map(example, tensor._formula.flat)]))
        else:
            values.append(np.broadcast_to(_COMPUTED_LENGTH, shape))
    return sequel.shapes_of(values)


def _selects_the_rest(name: str, producers: Mapping[str, Layer]) -> bool:
    """Whether a tensor is selected by a negated mask. That is for exceptions, so seldom true."""
    while (layer := producers.get(name)) and layer.op in ("Compress", "Expand", "NonZero"):
        name = layer.inputs[layer.op == "Compress"]
    return layer is not None and layer.op == "Not"
