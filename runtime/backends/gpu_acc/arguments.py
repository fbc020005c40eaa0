"""The kernel arguments of a list of launches, as tables that native code can set for any sizes."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...graph import Activation
from ...graph.sizes import Symbols, Tape, is_symbolic
from .launch import Argument, Launch
from .programs import ACTIVATIONS
from .views import Block, View

_LARGEST_FLOAT = 3.4028234663852886e38


class Arguments:
    """Sorts arguments into those that are fixed, the views, and those that follow from sizes.

    The tables name the tape's registers. Without symbols, those simply hold constants.
    """

    def __init__(self, launches: Sequence[Launch | None], tape: Tape | None = None) -> None:
        self.launches, self.tape = launches, tape or Tape(Symbols((), ()))
        self.blocks: dict[Block, int] = {}
        """Numbers the blocks, for a table of their places."""
        self.fixed: list[list[tuple[int, Any]]] = [[] for _ in launches]
        """For each launch, the index and the value of each argument that never changes."""
        register, views, sized, words = self.tape.register, [], [], list[int]()
        for command, launch in enumerate(launches):
            given, beside = (launch.arguments, dict(launch.beside)) if launch else ((), {})
            for position, (index, each) in enumerate(_numbered(given)):
                numbers = each if isinstance(each, tuple) else (each,)
                if isinstance(each, View):
                    other = given[beside[position]] if position in beside else None
                    blocks = self._number(each), self._number(other)
                    offset = each.dtype.itemsize, register(each.offset)
                    views.append((command, index, *blocks, *offset))
                elif is_symbolic(numbers):
                    sized.append((command, index, len(words), len(numbers)))
                    words += map(register, numbers)
                else:
                    self.fixed[command] += enumerate(_encoded(each), index)
        self.views = np.array(views, np.int64).reshape(-1, 6)
        """Rows of (command, argument, block, the block that it may lie beside or -1, element size,
        the register with the offset)."""
        self.sized = np.array(sized, np.int64).reshape(-1, 4)
        """Rows of (command, argument, its first word among `words`, the number of its words)."""
        self.words = np.array(words, np.int64)
        self.items = np.array([register(x.items if x else 0) for x in launches], np.int64)

    def _number(self, view: Argument) -> int:
        return (
            self.blocks.setdefault(view.block, len(self.blocks)) if isinstance(view, View) else -1
        )


def _numbered(arguments: Sequence[Argument]) -> Iterator[tuple[int, Argument]]:
    """Yield each argument with its index in OpenCL, where a tensor is a buffer and an offset."""
    index = 0
    for each in arguments:
        yield index, each
        index += 2 if each is None or isinstance(each, View) else 1


def _encoded(argument: Any) -> Sequence[Any]:
    match argument:
        case None:
            return None, struct.pack("q", -1)
        case Activation(kind, alpha, beta):
            return [struct.pack("i", ACTIVATIONS.index(kind)) + _float(alpha) + _float(beta)]
        case float():
            return [_float(argument)]
        case tuple():
            return [b"".join(map(_int, argument))]
        case _:
            return [_int(argument)]


def _int(value: int) -> bytes:
    # Only the stride of an axis of size 1 can be too large, and nothing is multiplied by it but 0.
    return struct.pack("I", value & 0xFFFFFFFF)


def _float(value: float) -> bytes:
    return struct.pack("f", value * float("inf") if abs(value) > _LARGEST_FLOAT else value)
