"""Describes a kernel launch independently of memory, and binds its arguments to buffers."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ....errors import BackendError
from ...graph import Activation
from .devices import GROUP_SIZE
from .programs import ACTIVATIONS, Program, ProgramCache
from .views import Block, View, round_up

Argument = View | Activation | int | float | tuple[int, ...] | None
"""None is an absent tensor. A tuple is a struct or vector of ints."""

Placement = Callable[[Block], tuple[Any, int]]
"""Gives the buffer that holds a block, and the block's offset in bytes."""

_LARGEST_FLOAT = 3.4028234663852886e38


@dataclass(frozen=True, slots=True)
class Launch:
    """One kernel launch of `items` work-items along one dimension.

    The global size is rounded up to whole work-groups, and kernels ignore the extra work-items.
    """

    program: Program
    kernel: str
    items: int
    arguments: tuple[Argument, ...]
    group: int = 0
    """The work-group size that the kernel was compiled for, or 0 if any will do."""

    @property
    def blocks(self) -> list[Block]:
        return [each.block for each in self.arguments if isinstance(each, View)]

    def sizes(self, programs: ProgramCache) -> tuple[int, int]:
        """Return the global size and the work-group size."""
        most = min(GROUP_SIZE, programs.largest_group(self.program, self.kernel))
        group = self.group or 1 << (most.bit_length() - 1)
        return round_up(self.items, group), group

    def numbered_views(self) -> Iterator[tuple[int, View]]:
        """Yield each view, with the index of its buffer among the kernel's arguments."""
        index = 0
        for each in self.arguments:
            if isinstance(each, View):
                yield index, each
            index += 2 if each is None or isinstance(each, View) else 1

    def fits(self, programs: ProgramCache) -> bool:
        """Whether the device can run this kernel at this work-group size.

        It builds the program to find out: a kernel that needs many registers allows only small
        groups.
        """
        return self.group <= programs.largest_group(self.program, self.kernel)

    def bind(self, programs: ProgramCache, place: Placement) -> Any:
        """Create a kernel object with every argument set. It does not keep the buffers alive."""
        import pyopencl as cl

        if not self.fits(programs):
            raise BackendError(f"the device cannot run {self.kernel!r} in groups of {self.group}")
        kernel = cl.Kernel(programs.get(self.program), self.kernel)
        values = (value for each in self.arguments for value in _encoded(each, place))
        for index, value in enumerate(values):
            kernel.set_arg(index, value)
        return kernel


def _encoded(argument: Argument, place: Placement) -> Iterator[Any]:
    """Yield the OpenCL argument values for one argument. A view is a buffer and an offset."""
    match argument:
        case View():
            buffer, start = place(argument.block)
            yield from (
                buffer,
                struct.pack("q", start // argument.dtype.itemsize + argument.offset),
            )
        case None:
            yield from (None, struct.pack("q", 0))
        case Activation(kind, alpha, beta):
            yield struct.pack("i", ACTIVATIONS.index(kind)) + _float(alpha) + _float(beta)
        case float():
            yield _float(argument)
        case tuple():
            yield b"".join(map(_int, argument))
        case _:
            yield _int(argument)


def _int(value: int) -> bytes:
    # Only the stride of an axis of size 1 can be too large, and nothing is multiplied by it but 0.
    return struct.pack("I", value & 0xFFFFFFFF)


def _float(value: float) -> bytes:
    return struct.pack("f", value * float("inf") if abs(value) > _LARGEST_FLOAT else value)
