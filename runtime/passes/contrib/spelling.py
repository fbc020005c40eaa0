"""`Spelling`: an `Expansion` with shorthands for sizes, slices and heads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..expansion import Expansion

END = np.iinfo(np.int64).max
LOWEST = float(np.finfo(np.float32).min)


class UnknownVariantError(Exception):
    """The layer uses an option that its expansion does not cover."""


class Spelling(Expansion):
    """Collects the standard layers that spell one contrib operator."""

    def inputs(self, count: int) -> list[str]:
        """The first so many inputs, empty where absent. Any later one is an unknown variant."""
        self.require(not any(self.layer.inputs[count:]))
        return [self.layer.input(slot) for slot in range(count)]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.layer.attributes.get(attribute, default)

    def require(self, condition: object) -> None:
        """Leave the layer as it is unless the condition holds."""
        if not condition:
            raise UnknownVariantError

    def rank(self, name: str) -> int:
        """The rank of one of the layer's inputs, which must be known."""
        if (rank := self.tensors[name].rank) is None:
            raise UnknownVariantError
        return rank

    def last_size(self, name: str) -> int | None:
        """The last size of one of the layer's inputs, if it is there and is fixed."""
        size = (self.tensors[name].shape or [None])[-1] if name else None
        return size if isinstance(size, int) else None

    def value(self, name: str) -> NDArray[Any]:
        """The value of one of the layer's inputs, which must be a constant."""
        if (value := self.tensors[name].value) is None:
            raise UnknownVariantError
        return value

    def integers(self, values: Any) -> str:
        return self.constant(values, np.int64)

    def size(self, x: str, axis: int) -> str:
        """One of a tensor's sizes, as a scalar."""
        return self.add("Gather", self.add("Shape", x), self.integers(axis))

    def counting(self, count: str) -> str:
        """The numbers from 0 up to a scalar."""
        return self.add("Range", self.integers(0), count, self.integers(1))

    def unsqueezed(self, x: str, *axes: int) -> str:
        return self.add("Unsqueeze", x, self.integers(axes))

    def reshaped(self, x: str, *shape: int) -> str:
        return self.add("Reshape", x, self.integers(shape))

    def sliced(self, x: str, start: int, end: int, axis: int = -1) -> str:
        return self.add("Slice", x, *(self.integers([n]) for n in (start, end, axis)))

    def biased(self, x: str, bias: str) -> str:
        return self.add("Add", x, bias) if bias else x

    def in_heads(self, x: str, heads: int, size: int | None) -> str:
        """[batch, tokens, heads x size] as [batch, heads, tokens, size]."""
        split = self.reshaped(x, 0, 0, heads, size or -1)
        return self.add("Transpose", split, perm=[0, 2, 1, 3])

    def from_heads(self, x: str, width: int | None) -> str:
        """The inverse of `in_heads`."""
        return self.reshaped(self.add("Transpose", x, perm=[0, 2, 1, 3]), 0, 0, width or -1)


Rule = Callable[[Spelling], Sequence[str]]
"""Adds an operator's layers and returns its outputs, with "" for any that it cannot give."""
