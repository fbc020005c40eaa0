"""The activation that a kernel applies to its results while they are still in the cache.

A clip costs two instructions, so every kernel has one built in. Any other function is a call to
`activate`, which spares the large kernels a variant for each.
"""

from collections.abc import Callable

from ..jit import Code, Float, Int, Value, Words, fma, routine, where
from . import maths

ACTIVATIONS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "clip": lambda x, alpha, beta: x.clip(alpha, beta),
    "leaky_relu": lambda x, alpha, beta: where(x < 0, x * alpha, x),
    "sigmoid": lambda x, alpha, beta: maths.sigmoid(x),
    "tanh": lambda x, alpha, beta: maths.tanh(x),
    "hard_sigmoid": lambda x, alpha, beta: fma(x, alpha, beta).clip(0, 1),
    "hard_swish": lambda x, alpha, beta: x * fma(x, alpha, beta).clip(0, 1),
    "silu": lambda x, alpha, beta: x * maths.sigmoid(x * alpha),
    "gelu": lambda x, alpha, beta: maths.gelu(x),
    "gelu_tanh": lambda x, alpha, beta: maths.gelu_tanh(x),
}


@routine
def activate(
    k: Code, base: Int, rows: Words, count: Int, size: Int, alpha: Float, beta: Float, *, kind: str
) -> None:
    """Apply an activation in place, to `count` rows of `size` values at `base + rows[i]`."""
    for index in k.range(0, count):
        row = base + rows[index]
        for span in k.spans(size):
            span.store(row, ACTIVATIONS[kind](span.load(row), alpha, beta))


class Epilogue:
    """Applies the activation that the table `[low, high, activate or 0, alpha, beta]` gives."""

    def __init__(self, table: Words) -> None:
        self._table = table
        self.low, self.high = table.real(0), table.real(1)

    def clip(self, value: Value) -> Value:
        return value.clip(self.low, self.high)

    def finish(self, base: Value | int, rows: Words, count: Value | int, size: Value) -> None:
        """Apply whatever is not a clip to rows that have been stored."""
        k, table = self._table.code, self._table
        with k.when(table[2].differs(0)):
            k.call(table[2], base, rows, count, size, table.real(3), table.real(4))
