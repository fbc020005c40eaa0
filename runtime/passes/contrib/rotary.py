"""Rotary position embedding from tables of cosines and sines."""

from dataclasses import dataclass

import numpy as np

from .spelling import END, Rule, Spelling


@dataclass(frozen=True, slots=True)
class Rotation:
    """The cosines and sines of some positions, each [batch, 1, tokens, size]."""

    cos: str
    sin: str
    size: int
    """How many values of a head are rotated."""
    interleaved: bool

    @classmethod
    def at(
        cls, e: Spelling, tables: list[str], positions: str, interleaved: bool, size: int = 0
    ) -> "Rotation":
        """Look up positions of the shape [batch, tokens] in the two tables."""
        width = e.last_size(tables[0]) or 0
        e.require(width)
        half, found = size // 2 or width, []
        for table in tables:
            rows = e.add("Gather", table, e.unsqueezed(positions, 1))
            rows = rows if half == width else e.sliced(rows, 0, half)
            if interleaved:
                found.append(e.add("Gather", rows, e.integers(np.arange(half).repeat(2)), axis=-1))
            else:
                found.append(e.add("Concat", rows, rows, axis=-1))
        return cls(found[0], found[1], 2 * half, interleaved)

    def apply(self, e: Spelling, heads: str, head_size: int) -> str:
        """Rotate the start of each head of a [batch, heads, tokens, head_size] tensor."""
        size, half = self.size, self.size // 2
        x = heads if size == head_size else e.sliced(heads, 0, size)
        if self.interleaved:
            swapped = e.add("Gather", x, e.integers(np.arange(size) ^ 1), axis=-1)
            partners = e.add("Mul", swapped, e.constant([-1, 1] * half))
        else:
            back = e.add("Neg", e.sliced(x, half, size))
            partners = e.add("Concat", back, e.sliced(x, 0, half), axis=-1)
        y = e.add("Add", e.add("Mul", x, self.cos), e.add("Mul", partners, self.sin))
        return y if size == head_size else e.add("Concat", y, e.sliced(heads, size, END), axis=-1)


def _rotary_embedding(e: Spelling) -> list[str]:
    x, positions, *tables = e.inputs(4)
    width, is_flat = e.last_size(x) or 0, e.rank(x) == 3
    e.require(width and not e.get("is_packed_batching") and e.get("scale", 1.0) == 1)
    if e.rank(positions) < 2:  # the first token's position alone
        offsets = e.counting(e.size(x, 1 if is_flat else 2))
        positions = e.unsqueezed(e.add("Add", positions, offsets), 0)
    size = e.get("rotary_embedding_dim", 0)
    rotation = Rotation.at(e, tables, positions, bool(e.get("interleaved")), size)
    if not is_flat:
        return [rotation.apply(e, x, width)]
    heads = e.get("num_heads") or width // rotation.size
    split = e.in_heads(x, heads, width // heads)
    return [e.from_heads(rotation.apply(e, split, width // heads), width)]


RULES: dict[str, Rule] = {"RotaryEmbedding": _rotary_embedding}
