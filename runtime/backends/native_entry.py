"""How a runner offers its stage to native code, so that a repeated call needs no Python."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

UNTIMED, IN_NS, IN_TICKS = range(3)
"""How a run is timed. IN_NS writes each row's end into the stamps, as `Runner.run` does. IN_TICKS
writes each row's duration there, and the first row's start into the word before them."""


@dataclass(frozen=True, slots=True)
class NativeEntry:
    """A C function `int64 run(state, arrays, timing)`, to be called without the GIL.

    `arrays` points at the segment's inputs and then its outputs, as ndarray objects that suit
    `Runner.run`. The result is negative for success. After a failure, `Runner.run` says why.
    """

    function: int
    state: int
    counts_cycles: bool
    """Whether a tick is one of the processor's cycle counter, or else a nanosecond."""
    resize: tuple[int, int] = (0, 0)
    """A C function `int64 resize(state)` and its state, if `Resizable.resize` has a native form.
    It gives 0 for success, and otherwise the runner must be resized from Python."""


@runtime_checkable
class NativeRunner(Protocol):
    """A runner that has such an entry. It may be used once `run` has succeeded."""

    def native_entry(self) -> NativeEntry | None: ...

    def start_ns(self) -> int:
        """When the first row of the latest timed `Runner.run` began, after its work in Python."""
