"""What GpuAcc knows of one operator, and the conditions that many operators share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....graph import Layer, Tensors
from ..builder import Builder
from ..views import View

Lowering = Callable[[Builder, Layer], View | Sequence[View]]
"""Adds a layer's launches, and gives its output or outputs. It must not fail an accepted layer."""

Condition = Callable[[Layer, Tensors], str | None]
"""Gives the reason to decline. Shapes may be unknown, and then count as good."""

FLOATS = ("float32",)
NUMBERS = (*FLOATS, "int32", "int64")
VALUES = (*NUMBERS, "bool")
ANYTHING = (*VALUES, "int8", "uint8", "int16", "uint16", "uint32", "uint64", "float16", "float64")


@dataclass(frozen=True)
class Rule:
    lower: Lowering
    conditions: tuple[Condition, ...] = ()
    types: tuple[str, ...] = FLOATS
    """Those of the inputs before the slot `typed`."""
    typed: int | None = None
    takes_empty: bool = False
    """Whether an input may have no element although the output has."""


def constant(what: str, *slots: int) -> Condition:
    """The inputs at `slots` are absent or constant. Until shapes are fixed, any may become so."""

    def check(layer: Layer, tensors: Tensors) -> str | None:
        planned = all(tensors[name].is_static for name in (*layer.reads, *layer.writes))
        given = [tensors[name] for slot in slots if (name := layer.input(slot))]
        computed = any(tensor.value is None for tensor in given)
        return f"it needs constant {what}" if planned and computed else None

    return check


def one_output(layer: Layer, tensors: Tensors) -> str | None:
    return "it gives only the first output" if any(layer.outputs[1:]) else None


def attribute(name: str, *allowed: object) -> Condition:
    """The attribute is at its default, or one of `allowed`."""

    def check(layer: Layer, tensors: Tensors) -> str | None:
        value = layer.attributes.get(name)
        return None if value is None or value in allowed else f"it has no kernel for {name}={value}"

    return check
