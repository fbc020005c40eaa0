"""The entry type of the operator table, and the support conditions that operators share."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ....graph import Layer, Shape, Tensors
from ....graph.sizes import larger
from ..builder import Builder
from ..views import View, round_up

Lowering = Callable[[Builder, Layer], View | Sequence[View]]
"""Adds a layer's launches, and gives its output or outputs. It must not fail an accepted layer."""

Condition = Callable[[Layer, Tensors], str | None]
"""Returns the reason to decline a layer, or None. An unknown shape passes."""

Temporary = Callable[[Layer, Tensors], int]
"""Bounds the elements of the largest array that a lowering makes besides the layer's tensors."""

FLOATS = ("float32", "float16")
NUMBERS = (*FLOATS, "int32", "int64")
NUMBERS_AND_BOOL = (*NUMBERS, "bool")
ALL_TYPES = (
    *NUMBERS_AND_BOOL,
    "int8",
    "uint8",
    "int16",
    "uint16",
    "uint32",
    "uint64",
    "float64",
)


@dataclass(frozen=True)
class Rule:
    """How to lower one operator, and the conditions under which GpuAcc supports it."""

    lower: Lowering
    conditions: tuple[Condition, ...] = ()
    types: tuple[str, ...] = FLOATS
    """The element types allowed for the first `typed_inputs` inputs."""
    typed_inputs: int | None = None
    """How many leading inputs `types` applies to. None means all."""
    takes_empty: bool = False
    """Whether an input may have no element although the output has."""
    temporary: Temporary | None = None


def constant(what: str, *slots: int, sizes: bool = False) -> Condition:
    """Return a condition that the inputs at `slots` are constant or omitted.

    With `sizes`, they may hold symbolic sizes too. It passes until shapes are fixed, since any
    input may still be folded into a constant.
    """

    def check(layer: Layer, tensors: Tensors) -> str | None:
        planned = all(tensors[name].is_static for name in (*layer.reads, *layer.writes))
        given = [tensors[name] for slot in slots if (name := layer.input(slot))]
        computed = any(x.value is None and not (sizes and x._formula is not None) for x in given)
        return f"it needs constant {what}" if planned and computed else None

    return check


def padded_size(shape: Shape, *axes: int) -> int:
    """Return a shape's size with those of `axes` that it has padded to the widest vector."""
    wide = {axis % len(shape) for axis in axes if -len(shape) <= axis < len(shape)}
    return math.prod(round_up(size, 8) if i in wide else size for i, size in enumerate(shape))


def largest(sizes: Iterable[int]) -> int:
    """`max`, without a guard on which of the sizes that is."""
    return functools.reduce(larger, sizes)


def one_output(layer: Layer, tensors: Tensors) -> str | None:
    return "it gives only the first output" if any(layer.outputs[1:]) else None


def attribute(name: str, *allowed: object) -> Condition:
    """Return a condition that an attribute is unset or one of `allowed`."""

    def check(layer: Layer, tensors: Tensors) -> str | None:
        value = layer.attributes.get(name)
        return None if value is None or value in allowed else f"it has no kernel for {name}={value}"

    return check
