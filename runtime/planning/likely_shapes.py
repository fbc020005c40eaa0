"""Guesses the input shapes from which a network is planned as it loads."""

from collections.abc import Sequence

from ...pipe.tokens import is_cache
from ..graph import Dim, TensorInfo
from .sizes import InputShapes

_IMAGE_SIDE, _LENGTH = 224, 56


def with_batch_of_one(inputs: Sequence[TensorInfo]) -> InputShapes | None:
    """The shapes, if no size is free but the first of each input."""
    declared = [info.shape for info in inputs]
    if any(x is None or not all(isinstance(n, int) for n in x[1:]) for x in declared):
        return None
    return tuple(tuple(n if isinstance(n, int) else 1 for n in x or ()) for x in declared)


def likely_shapes(inputs: Sequence[TensorInfo]) -> list[InputShapes]:
    """Shapes with a batch of 1: one set, or for a decoder with a cache, a prompt and a token.

    A wrong guess costs only the time of a plan that is not used.
    """
    if any(info.shape is None for info in inputs):
        return []
    batch = {info.shape[0] for info in inputs if info.shape and len(info.shape) > 1} - {None}

    def size(info: TensorInfo, axis: int, declared: Dim, new: int, cached: int) -> int:
        shape = info.shape or ()
        if isinstance(declared, int):
            return declared
        if declared in batch or (axis == 0 and len(shape) > 1):
            return 1
        if is_cache(info.name):
            return cached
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
