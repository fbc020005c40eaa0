"""Matches expression patterns in a graph, working back from their result.

A pattern is `(operator, operand, ...)`; a name, which stands for one tensor wherever it appears; a
number, for a constant close to it; or a list of alternatives. Add and Mul match either way round.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from ml_dtypes import bfloat16

from ..graph import Layer
from .editor import Editor, is_op

Pattern: TypeAlias = "str | float | tuple[Pattern, ...] | list[Pattern]"

_COMMUTATIVE = ("Add", "Mul")


@dataclass(frozen=True)
class Match:
    """The layers of an expression, outermost first, and the tensor behind each name."""

    layers: tuple[Layer, ...] = ()
    tensors: dict[str, str] = field(default_factory=dict)

    def layers_of(self, op: str) -> list[Layer]:
        return [layer for layer in self.layers if layer.op == op]


def matches(editor: Editor, result: str, pattern: Pattern, *also: str) -> Iterator[Match]:
    """Yield each match of the pattern at `result` whose inner values nothing else reads.

    Those named in `also` are further results. No name in the pattern stands for an inner value,
    since the layer that replaces the match could not read it.
    """
    for match in _match(editor, result, pattern, Match()):
        names_inner = any(editor.producer(x) in match.layers for x in match.tensors.values())
        if not names_inner and editor.is_closed(match.layers, result, *also):
            yield match


def _match(editor: Editor, tensor: str, pattern: Pattern, so_far: Match) -> Iterator[Match]:
    if isinstance(pattern, str):
        if so_far.tensors.get(pattern, tensor) == tensor:
            yield Match(so_far.layers, so_far.tensors | {pattern: tensor})
    elif isinstance(pattern, list):
        for alternative in pattern:
            yield from _match(editor, tensor, alternative, so_far)
    elif isinstance(pattern, tuple):
        layer = editor.producer(tensor)
        if layer is not None and is_op(layer, str(pattern[0])):
            inside = Match((*so_far.layers, layer), so_far.tensors)
            yield from _operands(editor, layer.inputs, pattern[1:], inside)
            if layer.op in _COMMUTATIVE:
                yield from _operands(editor, layer.inputs[::-1], pattern[1:], inside)
    elif (value := _number(editor, tensor)) is not None and _stands_for(value, pattern):
        yield so_far


def _stands_for(value: float, number: float) -> bool:
    """Whether a constant is the number, as nearly as float32 or a half precision can hold it."""
    halves = (float(half(number)) for half in (np.float16, bfloat16))
    return math.isclose(value, number, rel_tol=2e-5) or value in halves


def _number(editor: Editor, tensor: str) -> float | None:
    value = editor.constant(tensor)
    ordinary = value is not None and value.size == 1 and value.dtype.kind in "fi"
    return float(value.item()) if value is not None and ordinary else None


def _operands(
    editor: Editor, tensors: tuple[str, ...], patterns: tuple[Pattern, ...], so_far: Match
) -> Iterator[Match]:
    if not patterns:
        yield so_far
    elif tensors:
        for match in _match(editor, tensors[0], patterns[0], so_far):
            yield from _operands(editor, tensors[1:], patterns[1:], match)


def product(a: Pattern, b: Pattern, c: Pattern) -> Pattern:
    """The pattern of a * b * c, however it is bracketed."""
    return [("Mul", ("Mul", a, b), c), ("Mul", ("Mul", a, c), b), ("Mul", ("Mul", b, c), a)]
