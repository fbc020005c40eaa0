"""A network's workload factory, and the stage that it compiles a segment into."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....errors import BackendError
from ...stopwatch import timed
from ..interface import Allocator, Runner, Segment, Stage, Stamps, WorkloadFactory
from ..resizable import SymbolicSegment
from .builder import Arrays, Builder, Step
from .chain import Chain
from .context import ClBackendContext
from .launch import Launch
from .memory import Allocation
from .runner import ClRunner
from .schedule import Schedule
from .tuning.candidates import fallbacks
from .views import Block, View, round_up

SAMPLE_EVERY = 512
"""On a GPU, layers are timed in one inference of so many.

Events can more than double an inference's time, and this keeps their cost near 0.3%.
"""


class ClWorkloadFactory(WorkloadFactory):
    """Compiles one network's segments into stages, and holds its weights on the device."""

    def __init__(self, context: ClBackendContext, network_id: int, allocator: Allocator | None):
        self.context, self.resources = context, context.resources_of(network_id)
        self.device, self.options = context.device, context.options
        self._allocator = allocator
        self._weights: dict[Hashable, Sequence[View]] = {}

    @property
    def weight_bytes(self) -> int:
        return sum(views[0].block.nbytes for views in self._weights.values())

    def compile(self, segment: Segment) -> Stage:
        with self.context.translating_errors("prepare a network"):
            return ClStage(self, segment)

    def close(self) -> None:
        self._weights.clear()

    def upload(self, key: Hashable | None, make: Callable[[], Arrays]) -> Sequence[View]:
        if key in self._weights:
            return self._weights[key]
        with timed("packing"):
            content, starts = _end_to_end(arrays := make())
            allocation = self.context.memory.allocate(content.nbytes, "weights", content)
        block = Block(content.nbytes, self.context.track_allocation(self.resources, allocation))
        views = [
            replace(View.dense(x.shape, x.dtype, block), offset=start // x.itemsize)
            for x, start in zip(arrays, starts, strict=True)
        ]
        if key is not None:
            self._weights[key] = views
        return views

    def can_run(self, launch: Launch) -> bool:
        return launch.fits(self.context.programs)

    def launches_of(self, step: Step) -> list[Launch]:
        """Return a step's launches. A product takes the tuner's choice, or else a smaller tile."""
        if isinstance(step, Launch):
            return [step]
        if isinstance(step, Chain):
            return [step.launch()]
        for config in (self.context.tuner.choose(step), *fallbacks(step.problem, self.device)):
            launches = step.launches(config, self.device)
            if launches and self.can_run(launches[0]):
                return launches
        raise BackendError(f"{self.device.name} can run no tile of the matrix product")

    def allocate_arena(self, nbytes: int) -> Allocation:
        allocation = self.context.memory.allocate(nbytes, "working memory", lender=self._allocator)
        return self.context.track_allocation(self.resources, allocation)


class ClStage(Stage):
    """A segment compiled for OpenCL."""

    def __init__(self, factory: ClWorkloadFactory, segment: Segment) -> None:
        self._factory, context = factory, factory.context
        self._schedule = Schedule(segment, Builder(segment.tensors, factory), factory.launches_of)
        self.rows, self.working_bytes = self._schedule.rows, self._schedule.working_bytes
        self._is_symbolic = isinstance(segment, SymbolicSegment)
        self.device = context.device.name
        usual = 1 if context.device.kind == "cpu" else SAMPLE_EVERY
        self.sample_every = context.options.sample_every or usual
        # A program that does not build fails the plan, not whoever first wants a runner.
        for program, _ in self._schedule.kernels:
            context.programs.get(program)

    def create_runner(self, stamps: Stamps) -> Runner:
        factory, schedule = self._factory, self._schedule
        context, allocate = factory.context, factory.allocate_arena
        with context.translating_errors("set up working memory"):
            runner = ClRunner(context, factory.resources, schedule, allocate, stamps)
        if not self._is_symbolic:
            runner.resize(schedule.arguments.tape.registers)
        return runner


def _end_to_end(arrays: Arrays) -> tuple[NDArray[Any], list[int]]:
    """Return the arrays' elements in C order, and the byte at which each array starts."""
    if len(arrays) == 1:
        return arrays[0].ravel(), [0]
    starts = list(accumulate((round_up(x.nbytes, 16) for x in arrays[:-1]), initial=0))
    content = np.zeros(starts[-1] + arrays[-1].nbytes, np.uint8)
    for x, start in zip(arrays, starts, strict=True):
        np.ndarray(x.shape, x.dtype, content.data, start)[...] = x
    return content, starts
