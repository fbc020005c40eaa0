"""Describes a kernel launch independently of memory."""

from dataclasses import dataclass

from ...graph import Activation
from .devices import GROUP_SIZE
from .programs import Program, ProgramCache
from .views import Block, View

Argument = View | Activation | int | float | tuple[int, ...] | None
"""None is an absent tensor. A tuple is a struct or vector of ints."""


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
    beside: tuple[tuple[int, int], ...] = ()
    """The places among the arguments of the pairs that the kernel gives to MAY_LIE_BESIDE."""

    @property
    def blocks(self) -> list[Block]:
        return [each.block for each in self.arguments if isinstance(each, View)]

    def group_size(self, programs: ProgramCache) -> int:
        most = min(GROUP_SIZE, programs.largest_group(self.program, self.kernel))
        return self.group or 1 << (most.bit_length() - 1)

    def fits(self, programs: ProgramCache) -> bool:
        """Whether the device can run this kernel at this work-group size.

        It builds the program to find out: a kernel that needs many registers allows only small
        groups.
        """
        return self.group <= programs.largest_group(self.program, self.kernel)
