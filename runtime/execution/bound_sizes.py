"""The sizes for which one working memory of a plan is ready."""

import operator
from array import array
from collections.abc import Sequence

from ..graph import Shape
from ..planning.cache import CachedPlan
from ..planning.sizes import InputShapes
from .executor import Executor


class BoundSizes:
    """Holds the values of a plan's sizes for the latest inputs, and resizes its runners to them.

    A plan for fixed shapes has nothing to resize, and only `described` is of use.
    """

    def __init__(self, cached: CachedPlan) -> None:
        self._cached, self.sizes = cached, cached.plan.sizes
        self.registers = (
            self.sizes.new_registers() if self.sizes else array("q", cached.sizes.values())
        )
        self.described = memoryview(self.registers)[cached.size_registers]
        """The values of the symbols of the plan's description."""
        self.is_ready = array("q", [0])
        """One word: whether the runners were last resized for what the registers hold."""
        self.shapes: InputShapes | None = None if self.sizes else cached.shapes
        """The inputs' shapes at the latest `bind`, if it succeeded."""
        self._output_shapes: list[Shape | None] | None = None

    def bind(self, shapes: InputShapes, executor: Executor) -> bool:
        """Get ready for these shapes. False if the plan, or its stated room, will not do."""
        cached, registers = self._cached, self.registers
        if self.sizes is None:
            return shapes == cached.shapes
        before = self.is_ready[0] and registers[: len(self.sizes.symbols.names)]
        self.is_ready[0], self.shapes, self._output_shapes = 0, None, None
        if not self.sizes.admits(shapes, registers):
            return False
        if not before or before != registers[: len(before)]:
            if any(map(operator.gt, registers[cached.plan.working_registers], cached.rooms)):
                return False
            executor.resize(registers)
        self.is_ready[0], self.shapes = 1, shapes
        return True

    def output_shapes(self, names: Sequence[str]) -> list[Shape | None]:
        """The shapes of the plan's outputs, which have these names; None where the data decide."""
        if self._output_shapes is None and self.sizes is None:
            tensors = map(self._cached.plan.tensors.__getitem__, names)
            self._output_shapes = [x.dims if x.is_static else None for x in tensors]
        elif self._output_shapes is None:
            blocks = self._cached.plan.output_registers
            self._output_shapes = [block and tuple(self.registers[block]) for block in blocks]
        return self._output_shapes
