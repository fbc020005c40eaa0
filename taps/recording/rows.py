"""What a tap learns from one sampled call: its rows, with their times and shapes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...pipe.model import Fallback, Shape
from ...pipe.model.polynomial import Size
from ...pipe.model.structure import SymbolicShape

Shapes = tuple[Shape, ...]
Cost = Callable[
    [Sequence[SymbolicShape], Sequence[SymbolicShape]], tuple["Size | None", "Size | None"]
]
"""Gives a row's FLOPs and bytes from the shapes of its inputs and outputs."""


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """A layer on a backend. Its name is unique within its model."""

    name: str
    op: str | None
    backend: str
    module: str | None = None
    sources: tuple[str, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()
    device: str | None = None
    cost: Cost | None = None


class Timing(NamedTuple):
    """One call of a row."""

    row: Row
    start_ns: int
    own_ns: int
    parent: Row | None = None
    input_shapes: Shapes = ()
    output_shapes: Shapes = ()


class Sample(Protocol):
    """The timing of one call's layers. Making one turns the runtime's timing on."""

    cost_ns: int
    """What it added to the calling thread's time. It is read after all the `timings`."""

    def stop(self) -> None:
        """Turn the timing off. The calling thread does this, also if the call failed."""

    def timings(self, start_ns: int, end_ns: int) -> Iterable[Timing]:
        """Every call of a row, a parent before its children. The pump's thread asks, once."""


class DeviceClock(Protocol):
    """Times a call whose work goes on after it has returned."""

    def stop(self) -> None:
        """Mark the end of the call's work. The calling thread does this."""

    def is_done(self) -> bool: ...

    def elapsed_ns(self) -> int: ...
