"""Compiles a segment into commands over one planned arena."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...graph import Layer
from ...stopwatch import timed
from ..arena import plan_arena
from ..interface import Allocator, Runner, Segment, Stage, Stamps, Transfer, WorkloadFactory
from . import operators
from .builder import Builder
from .context import ClBackendContext
from .launch import Launch
from .memory import ALIGNMENT, Allocation
from .product import Product
from .runner import ClRunner, Schedule, TensorCopy
from .tiles import FALLBACK_TILE, Config
from .views import Block, View

SAMPLE_EVERY = 512
"""On a GPU, layers are timed in one inference of so many.

Events can more than double an inference's time, and this keeps their cost near 0.3%.
"""


class ClWorkloadFactory(WorkloadFactory):
    """Compiles one network's segments into stages, and holds its weights on the device."""

    def __init__(self, context: ClBackendContext, network_id: int, allocator: Allocator | None):
        self.context, self.resources = context, context.resources_of(network_id)
        self._allocator = allocator
        self._weights: dict[Hashable, View] = {}

    @property
    def weight_bytes(self) -> int:
        return sum(view.block.nbytes for view in self._weights.values())

    def compile(self, segment: Segment) -> Stage:
        with self.context.translating_errors("prepare a network"):
            return ClStage(self, segment)

    def close(self) -> None:
        self._weights.clear()

    def upload(self, key: Hashable | None, make: Callable[[], NDArray[Any]]) -> View:
        if key in self._weights:
            return self._weights[key]
        with timed("packing"):
            array = np.asarray(make(), order="C")
            allocation = self.context.memory.allocate(array.nbytes, "weights", array.ravel())
        block = Block(array.nbytes, self.context.track_allocation(self.resources, allocation))
        view = View.dense(array.shape, array.dtype, block)
        if key is not None:
            self._weights[key] = view
        return view

    def multiply(self, product: Product) -> list[Launch]:
        """Return a product's launches, with the tuner's choice or else the fallback tile."""
        context = self.context
        launches = product.launches(context.tuner.choose(product), context.device)
        if launches[0].fits(context.programs):
            return launches
        return product.launches(Config(FALLBACK_TILE), context.device)

    def allocate_arena(self, nbytes: int) -> Allocation:
        allocation = self.context.memory.allocate(nbytes, "working memory", lender=self._allocator)
        return self.context.track_allocation(self.resources, allocation)


class ClStage(Stage):
    """A segment compiled for OpenCL.

    Its profile rows are the inputs' copies, the layers, then the outputs' copies.
    """

    def __init__(self, factory: ClWorkloadFactory, segment: Segment) -> None:
        self._factory, context = factory, factory.context
        self.rows, self._schedule = _schedule(segment, Builder(segment.tensors, factory))
        self.working_bytes = self._schedule.arena_bytes
        self.device = context.device.name
        usual = 1 if context.device.kind == "cpu" else SAMPLE_EVERY
        self.sample_every = context.options.sample_every or usual
        # A program that does not build fails the plan, not whoever first wants a runner.
        for launch in filter(None, self._schedule.commands):
            context.programs.get(launch.program)

    def create_runner(self, stamps: Stamps) -> Runner:
        factory = self._factory
        with factory.context.translating_errors("set up working memory"):
            arena = factory.allocate_arena(self.working_bytes)
            return ClRunner(factory.context, factory.resources, self._schedule, arena, stamps)


def _schedule(segment: Segment, builder: Builder) -> tuple[list[Layer | Transfer], Schedule]:
    """Lower a segment's layers and copies, and return its profile rows and its schedule."""
    commands: list[Launch | None] = []
    rows: list[Layer | Transfer] = []
    row_ends = []

    def reserve_copy(name: str, view: View) -> TensorCopy:
        """Reserve a command for a copy. An empty tensor gets none: OpenCL rejects it."""
        commands.extend([None] * bool(view.size))
        return TensorCopy(name, view, len(commands) - 1)

    def add_launches() -> None:
        commands.extend(builder.launches)
        builder.launches.clear()

    def end_row(row: Layer | Transfer) -> None:
        rows.append(row)
        row_ends.append(len(commands))

    inputs, outputs = [], []
    for name in segment.inputs:
        tensor = segment.tensors[name]
        view = builder.views[name] = View.dense(tensor.dims, np.dtype(tensor.dtype))
        inputs.append(reserve_copy(name, view))
        end_row(Transfer(name, True))
    for layer in segment.layers:
        operators.lower(builder, layer)
        add_launches()
        end_row(layer)
    for name in segment.outputs:
        view = builder.dense(builder.view(name))
        add_launches()
        outputs.append(reserve_copy(name, view))
        end_row(Transfer(name, False))
    fault = reserve_copy("", builder.fault) if builder.fault_messages else None
    offsets, size = _place_blocks(commands, [*inputs, *outputs], builder.fault.block)
    faults = fault and (fault, builder.fault_messages)
    return rows, Schedule(commands, row_ends, inputs, outputs, faults, offsets, size)


@dataclass(eq=False)
class _Lifetime:
    size: int
    first_step: int
    last_step: int


def _place_blocks(
    commands: Sequence[Launch | None], copies: Sequence[TensorCopy], lasting: Block
) -> tuple[dict[Block, int], int]:
    """Return each block's offset in the arena, and the arena's size.

    Blocks whose lifetimes do not overlap share memory. `lasting` is live throughout.
    """
    uses = [
        (block, step) for step, launch in enumerate(commands) if launch for block in launch.blocks
    ]
    uses += [(copy.view.block, copy.command) for copy in copies]
    lives: dict[Block, _Lifetime] = {}
    for block, step in (*uses, (lasting, -1), (lasting, len(commands))):
        if block.allocation is None:
            life = lives.setdefault(block, _Lifetime(block.nbytes, step, step))
            life.first_step, life.last_step = min(life.first_step, step), max(life.last_step, step)
    offsets, size = plan_arena(lives.values(), ALIGNMENT)
    return {block: offsets[life] for block, life in lives.items()}, size
