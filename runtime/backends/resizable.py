"""What a backend implements to be planned once over symbols."""

from array import array
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ..graph.sizes import Tape
from .interface import Backend, Segment

Registers: TypeAlias = "array[int]"
"""The values of a tape's registers, for the shapes of one inference."""

_LEAST_ROOM, _LARGEST_DOUBLED = 1 << 20, 256 << 20


@dataclass(frozen=True)
class SymbolicSegment(Segment):
    """A segment whose sizes may be symbolic. Its stage's `working_bytes` may be so too."""

    tape: Tape
    """Where the stage asks for the sizes that its runners will need."""


class Resizable(Protocol):
    """The runner of a symbolic segment."""

    def resize(self, registers: Registers) -> None:
        """Get ready for new sizes. The registers are always the same array."""


def takes_symbols(backend: Backend) -> bool:
    """Whether the backend's own class says so. A subclass is planned for each shape."""
    return bool(vars(type(backend)).get("_takes_symbols"))


def room_for(size: int) -> int:
    """The working memory to reserve for `size` bytes, so that steady growth seldom needs more."""
    if size > _LARGEST_DOUBLED:
        return -(-size // _LARGEST_DOUBLED) * _LARGEST_DOUBLED
    return size and max(_LEAST_ROOM, 1 << (size - 1).bit_length())
