"""Sizes that are expressions over the sizes of a network's inputs, and the guards on them.

Planning treats a `Size` as the `int` that its annotations name. Arithmetic builds an expression.
A comparison answers as the example does, and records a guard: the plan then admits only inputs for
which the answer is the same. Whatever needs the number itself raises `NumberNeeded`, and the
network is then planned for each shape. So code that ignores symbols is never wrong, only slow.
"""

from .functions import (
    Indices,
    broadcast_shapes,
    example,
    indices,
    is_below,
    is_symbolic,
    larger,
    length,
    require,
    same,
    smaller,
    stays_below,
)
from .size import NumberNeeded, Size
from .symbols import Symbols
from .tape import Tape

__all__ = [
    "Indices",
    "NumberNeeded",
    "Size",
    "Symbols",
    "Tape",
    "broadcast_shapes",
    "example",
    "indices",
    "is_below",
    "is_symbolic",
    "larger",
    "length",
    "require",
    "same",
    "smaller",
    "stays_below",
]
