"""Turns a segment into a list of commands, and places their memory in arenas."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...graph import Layer
from ...graph.sizes import same
from ..cpu_ref import reference_workload
from ..interface import Segment, Transfer
from ..layerwise import LayerwiseStage
from ..resizable import SymbolicSegment
from . import operators
from .arenas import place_blocks
from .arguments import Arguments
from .builder import Builder, Step
from .fusion import fuse
from .launch import Launch
from .norm_folding import foldable_norms
from .product import Product
from .views import HALF, Block, View


class TensorCopy(NamedTuple):
    """The copy of one dense tensor into or out of a segment."""

    name: str
    command: int
    place: int
    """The number of its block."""
    is_movable: bool
    """Whether a caller's array can stand in for that block."""
    dtype: np.dtype[Any]
    shape: slice
    """The registers with its shape; likewise its offset in the block and its size, in bytes."""
    offset: int
    nbytes: int


class Schedule:
    """A segment's commands and memory layout, shared by all of its runners.

    Its rows are the inputs' copies, the layers, then the outputs' copies. A None among the launches
    is the slot of a `TensorCopy`.
    """

    def __init__(
        self, segment: Segment, builder: Builder, launches_of: Callable[[Step], list[Launch]]
    ) -> None:
        self.rows, views, step_ends = _lower(segment, builder)
        steps = fuse(builder.steps, (view.block for row, view in views.items() if not row.inward))
        zeros = Block(0, lasting=True)
        steps = [replace(x, zeros=zeros) if isinstance(x, Product) else x for x in steps]
        commands: list[Launch | None] = []
        slots: dict[Transfer, int] = {}
        self.row_ends: list[int] = []
        """For each row, the number of commands up to its end."""
        for row, (first, end) in zip(self.rows, itertools.pairwise([0, *step_ends]), strict=True):
            commands += [x for step in steps[first:end] if step for x in launches_of(step)]
            if isinstance(row, Transfer):
                commands += [None] * bool(views[row].size)  # OpenCL rejects an empty copy
                slots[row] = len(commands) - 1
            self.row_ends.append(len(commands))
        self.fault_messages = builder.fault_messages
        commands += [None] * bool(self.fault_messages)
        self.kernels = {(x.program, x.kernel): i for i, x in enumerate(commands) if x}
        """A command for each distinct kernel."""

        symbolic = segment if isinstance(segment, SymbolicSegment) else None
        self.arguments = Arguments(commands, symbolic.tape if symbolic else None)
        self._uses = [(x, i) for i, launch in enumerate(commands) if launch for x in launch.blocks]
        self._copies_of = Counter(view.block for view in views.values())
        copies = {row: self._copy(row.tensor, view, slots[row]) for row, view in views.items()}
        self.inputs = [copy for row, copy in copies.items() if row.inward]
        self.outputs = [copy for row, copy in copies.items() if not row.inward]
        last = len(commands) - 1
        self.fault = self._copy("", builder.fault, last) if self.fault_messages else None
        """The copy that reads back the kernels' error flag."""
        self.uploads = [self._copy(name, view, -1) for name, view in builder.uploads.items()]
        self.from_sizes = _host_stage(symbolic, builder) if symbolic and self.uploads else None
        """Computes the `uploads`, for each new set of sizes."""
        self._lay_out(builder.device.largest_buffer_bytes)

    def _copy(self, name: str, view: View, command: int) -> TensorCopy:
        tape, blocks, block = self.arguments.tape, self.arguments.blocks, view.block
        self._uses.append((block, command))
        is_own = self._copies_of[block] == 1 and not (block.allocation or block.lasting)
        return TensorCopy(
            *(name, command, blocks.setdefault(block, len(blocks))),
            is_movable=is_own and same(view.nbytes, block.nbytes),
            dtype=view.dtype,
            shape=tape.block(view.shape),
            offset=tape.register(view.offset * view.dtype.itemsize),
            nbytes=tape.register(view.nbytes),
        )

    def _lay_out(self, most_bytes: int) -> None:
        places, sizes = place_blocks(self._uses, most_bytes)
        register = self.arguments.tape.register
        self.working_bytes: int = sum(sizes)
        self.arena_registers = [*map(register, sizes)]
        rows = [
            (-1, block.allocation.buffer.int_ptr, register(0))
            if block.allocation
            else (places[block][0], 0, register(places[block][1]))
            for block in self.arguments.blocks
        ]
        self.places = np.array(rows, np.int64).reshape(-1, 3)
        """For each block: its arena, or -1 and its own buffer; and the register of its offset."""


def _lower(
    segment: Segment, builder: Builder
) -> tuple[list[Layer | Transfer], dict[Transfer, View], list[int]]:
    """Return the rows, the view that each copy moves, and the number of steps up to each row."""
    rows: list[Layer | Transfer] = [
        *(Transfer(name, True) for name in segment.inputs),
        *segment.layers,
        *(Transfer(name, False) for name in segment.outputs),
    ]
    folds = foldable_norms(segment)
    builder.foldable = {x.norm: x for x in folds if builder.precision(x.dense).dtype == HALF}
    views, step_ends = {}, []
    for row in rows:
        if isinstance(row, Transfer):
            name, tensor = row.tensor, segment.tensors[row.tensor]
            if row.inward:
                views[row] = builder.views[name] = View.dense(tensor.dims, np.dtype(tensor.dtype))
            else:
                views[row] = builder.dense(builder.view(name), np.dtype(tensor.dtype))
        else:
            operators.lower(builder, row)
        step_ends.append(len(builder.steps))
    return rows, views, step_ends


def _host_stage(segment: SymbolicSegment, builder: Builder) -> LayerwiseStage:
    """Return a stage that runs, on numpy, the layers whose results follow from sizes alone."""
    outputs, needed, layers = tuple(builder.uploads), set(builder.uploads), tuple[Layer, ...]()
    for layer in reversed(builder.host_layers):
        if not needed.isdisjoint(layer.writes):
            layers = layer, *layers
            needed.update(layer.reads)
    workloads = [reference_workload(layer, segment.tensors) for layer in layers]
    return LayerwiseStage(replace(segment, layers=layers, inputs=(), outputs=outputs), workloads)
