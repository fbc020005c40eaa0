"""Turns a segment into a list of commands, and places their memory in arenas."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...graph import Layer
from ..arena import plan_arena
from ..interface import Segment, Transfer
from . import operators
from .builder import Builder, Step
from .fusion import fuse
from .launch import Launch
from .memory import ALIGNMENT
from .views import Block, View


class TensorCopy(NamedTuple):
    """The copy of one dense tensor into or out of a segment, and the index of its command."""

    name: str
    view: View
    command: int


@dataclass(frozen=True)
class Schedule:
    """A segment's commands and memory layout, shared by all of its runners.

    A None among the commands is the slot of a `TensorCopy`.
    """

    rows: Sequence[Layer | Transfer]
    commands: Sequence[Launch | None]
    row_ends: Sequence[int]
    """For each row, the number of commands up to its end."""
    inputs: Sequence[TensorCopy]
    outputs: Sequence[TensorCopy]
    faults: tuple[TensorCopy, Sequence[str]] | None
    """The copy that reads back the kernels' error flag, and the message for each code."""
    places: Mapping[Block, tuple[int, int]]
    """Each block's arena, and its offset there."""
    arena_bytes: Sequence[int]


def schedule(
    segment: Segment, builder: Builder, launches_of: Callable[[Step], list[Launch]]
) -> Schedule:
    """Lower a segment. Its rows are the inputs' copies, the layers, then the outputs' copies."""
    rows, views, step_ends = _lower(segment, builder)
    leaving = [view for row, view in views.items() if not row.inward]
    steps = fuse(builder.steps, (view.block for view in leaving))
    commands: list[Launch | None] = []
    copies: dict[bool, list[TensorCopy]] = {True: [], False: []}
    row_ends = []

    def reserve_copy(name: str, view: View) -> TensorCopy:
        """Reserve a command for a copy. An empty tensor gets none: OpenCL rejects it."""
        commands.extend([None] * bool(view.size))
        return TensorCopy(name, view, len(commands) - 1)

    for row, (first, end) in zip(rows, itertools.pairwise([0, *step_ends]), strict=True):
        commands += [launch for step in steps[first:end] if step for launch in launches_of(step)]
        if isinstance(row, Transfer):
            copies[row.inward].append(reserve_copy(row.tensor, views[row]))
        row_ends.append(len(commands))
    inputs, outputs = copies[True], copies[False]
    fault = [reserve_copy("", builder.fault)] if builder.fault_messages else []
    lives = _lifetimes(commands, [*inputs, *outputs, *fault])
    memory = _place_blocks(lives, builder.device.largest_buffer_bytes)
    faults = (fault[0], builder.fault_messages) if fault else None
    return Schedule(rows, commands, row_ends, inputs, outputs, faults, *memory)


def _lower(
    segment: Segment, builder: Builder
) -> tuple[list[Layer | Transfer], dict[Transfer, View], list[int]]:
    """Return the rows, the view that each copy moves, and the number of steps up to each row."""
    rows: list[Layer | Transfer] = [
        *(Transfer(name, True) for name in segment.inputs),
        *segment.layers,
        *(Transfer(name, False) for name in segment.outputs),
    ]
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


@dataclass(eq=False)
class _Lifetime:
    size: int
    first_step: int
    last_step: int


def _lifetimes(
    commands: Sequence[Launch | None], copies: Sequence[TensorCopy]
) -> dict[Block, _Lifetime]:
    """Return the first and last command that uses each block of working memory."""
    uses = [
        (block, step) for step, launch in enumerate(commands) if launch for block in launch.blocks
    ]
    uses += [(copy.view.block, copy.command) for copy in copies]
    uses += [(block, end) for block, _ in uses if block.lasting for end in (-1, len(commands))]
    lives: dict[Block, _Lifetime] = {}
    for block, step in uses:
        if block.allocation is None:
            life = lives.setdefault(block, _Lifetime(block.nbytes, step, step))
            life.first_step, life.last_step = min(life.first_step, step), max(life.last_step, step)
    return lives


def _place_blocks(
    lives: Mapping[Block, _Lifetime], most_bytes: int
) -> tuple[dict[Block, tuple[int, int]], list[int]]:
    """Return each block's arena and offset, and the arenas' sizes.

    Blocks whose lifetimes do not overlap share memory. Those that would end beyond the device's
    largest buffer go into a further arena.
    """
    places: dict[Block, tuple[int, int]] = {}
    sizes: list[int] = []
    while lives:
        offsets, _ = plan_arena(lives.values(), ALIGNMENT)
        ends = {block: offsets[life] + life.size for block, life in lives.items()}
        inside = [
            block for block in lives if ends[block] <= most_bytes or not offsets[lives[block]]
        ]
        places |= {block: (len(sizes), offsets[lives[block]]) for block in inside}
        sizes.append(max(ends[block] for block in inside))
        lives = {block: life for block, life in lives.items() if block not in places}
    return places, sizes
