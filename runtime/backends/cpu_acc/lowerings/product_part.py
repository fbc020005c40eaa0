"""The operands of one step of a float32 product, which every method takes alike."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..program import Program
from ..view import View
from .strided import by_row


class Part(NamedTuple):
    """out = epilogue(a @ weights + bias + residual), over some or all of a product's terms."""

    a: View
    taps: Sequence[int]
    weights: View
    panel_bytes: int
    """From one panel to the next, with the terms of the other parts."""
    bias: View | None
    residual: View | None
    out: View
    epilogue: list[Any]

    def arguments(self, program: Program, batch_rank: int = 0) -> dict[str, Any]:
        """The arguments that the methods' kernels have in common."""
        return {
            "row_count": math.prod(self.out.shape[batch_rank:-1]),
            "a": by_row(program, self.a, batch_rank),
            "taps": list(self.taps),
            "weights": self.weights,
            "panel_bytes": self.panel_bytes,
            "out": by_row(program, self.out, batch_rank),
            "residual": by_row(program, self.residual, batch_rank),
            "epilogue": self.epilogue,
        }
