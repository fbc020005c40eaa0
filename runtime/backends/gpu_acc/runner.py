"""Runs a compiled segment in one working memory."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from ....errors import ExecutionError, InputError
from ....pipe.model import now_ns
from ... import stopwatch
from ..interface import DeviceTimes, Runner, Stamps
from .commands import CommandList, Events
from .context import ClBackendContext, NetworkResources
from .memory import Allocation
from .native import Table
from .schedule import Schedule, TensorCopy
from .views import Block

Place = tuple[int, int]
"""A raw buffer handle, and an offset in bytes."""


class ClRunner(Runner):
    """Runs a segment's schedule in its own arenas.

    Kernel arguments are bound once, at construction. A run only points the copies at its host
    arrays, and the kernels at its device arrays, which then need no copy.
    """

    def __init__(
        self,
        context: ClBackendContext,
        resources: NetworkResources,
        schedule: Schedule,
        arenas: Sequence[Allocation],
        stamps: Stamps,
    ) -> None:
        self._context, self._resources, self._schedule = context, resources, schedule
        self._arenas, self._stamps = arenas, stamps
        self._queues = context.create_queues(resources)
        self._copies = [*schedule.inputs, *schedule.outputs]
        self._homes = [self._locate(copy) for copy in self._copies]
        self._sizes = [copy.view.nbytes for copy in self._copies]
        movable = _movable_blocks(self._copies)
        self._movable = [block is not None for block in movable]
        self._commands = CommandList(schedule.commands, context.programs, self._place, movable)
        self._moved = False
        self._launch_count = sum(launch is not None for launch in schedule.commands)
        self._events: Events | None = None
        self._fault = np.zeros(1, np.int32)
        if schedule.faults:
            copy = schedule.faults[0]
            self._commands.set_read(copy.command, *self._locate(copy), 4, self._fault.ctypes.data)
        resources.runners.add(self)
        self._warm_up()

    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        if disabled_reason := self._resources.disabled_reason:
            raise ExecutionError(f"GpuAcc cannot run: {disabled_reason}")
        results = [
            np.empty(copy.view.shape, copy.view.dtype) if not into or into[i] is None else into[i]
            for i, copy in enumerate(self._schedule.outputs)
        ]
        commands, (sent, received) = self._commands, self._connect([*inputs, *results])
        if timed:
            self._events = commands.run_timed(self._queues)
            self._stamps[:] = now_ns()
        else:
            commands.run(self._queues)
        self._context.add_to_counters(self._launch_count, sent, received)
        if self._fault[0]:
            messages = self._schedule.faults[1] if self._schedule.faults else ()
            message = messages[self._fault[0] - 1]
            self._clear_fault()
            raise ExecutionError(message)
        return results

    def take_device_times(self) -> DeviceTimes | None:
        events, self._events = self._events, None
        return partial(_row_times, events, self._schedule.row_ends) if events else None

    def _connect(self, arrays: Sequence[Any]) -> tuple[int, int]:
        """Point the commands at the inputs and outputs. Return the bytes to and from the host."""
        commands, first_output, sent, received = self._commands, len(self._schedule.inputs), 0, 0
        on_device: dict[int, Place] = {}
        for slot, (copy, size, array) in enumerate(
            zip(self._copies, self._sizes, arrays, strict=True)
        ):
            if not size:
                continue
            if not isinstance(array, np.ndarray):
                what = "input" if slot < first_output else "output"
                on_device[slot] = wait_for_array(array, f"{what} {copy.name!r}", self._context)
            elif slot < first_output:
                commands.set_write(copy.command, *self._homes[slot], size, array.ctypes.data)
                sent += size
            else:
                commands.set_read(copy.command, *self._homes[slot], size, array.ctypes.data)
                received += size
        if on_device or self._moved:
            self._connect_device_arrays(on_device, _may_overlap([arrays[i] for i in on_device]))
        return sent, received

    def _connect_device_arrays(self, arrays: dict[int, Place], may_overlap: bool) -> None:
        """Have the kernels use each array where it is if they can, and else copy it."""
        places = list(self._homes)
        for slot, place in arrays.items():
            command, home, size = self._copies[slot].command, places[slot], self._sizes[slot]
            if self._movable[slot] and not (place[1] % 16 or may_overlap):
                places[slot] = place
                self._commands.skip(command)
            elif slot < len(self._schedule.inputs):
                self._commands.set_copy(command, place, home, size)
            else:
                self._commands.set_copy(command, home, place, size)
        self._moved = True  # also if the move fails halfway
        self._commands.move(places)
        self._moved = places != self._homes

    def _warm_up(self) -> None:
        """Launch each kernel that has never run, so that its first use is in no layer's time."""
        programs = self._context.programs
        kernels = {(x.program, x.kernel): x for x in self._schedule.commands if x}
        if cold := [x for kernel, x in kernels.items() if kernel not in programs.launched]:
            with stopwatch.timed("compiling"):
                CommandList(cold, programs, self._place).run_timed(self._queues)
            programs.launched.update(kernels)
            self._clear_fault()

    def _clear_fault(self) -> None:
        if self._schedule.faults:
            self._fault[0] = 0
            reset = CommandList([None], self._context.programs, self._place)
            reset.set_write(0, *self._locate(self._schedule.faults[0]), 4, self._fault.ctypes.data)
            reset.run(self._queues)

    def _place(self, block: Block) -> tuple[Any, int]:
        """Return the buffer that holds a block, and the block's offset in bytes."""
        if block.allocation is not None:
            return block.allocation.buffer, 0
        arena, offset = self._schedule.places[block]
        return self._arenas[arena].buffer, offset

    def _locate(self, copy: TensorCopy) -> Place:
        """Return the raw buffer handle and byte offset of a copy's tensor."""
        buffer, start = self._place(copy.view.block)
        return buffer.int_ptr, start + copy.view.offset * copy.view.dtype.itemsize


def _movable_blocks(copies: Sequence[TensorCopy]) -> list[Block | None]:
    """Return each copy's block if a caller's array can stand in for it, and else None.

    The tensor must be the whole of a block of working memory that no other copy moves.
    """
    uses = Counter(copy.view.block for copy in copies)
    return [
        x.block
        if uses[x.block] == 1 and x.nbytes == x.block.nbytes and not x.block.allocation
        else None
        for _, x, _ in copies
    ]


def _may_overlap(arrays: Sequence[Any]) -> bool:
    """Whether two device arrays share a buffer, or one lies in a sub-buffer of some other."""
    buffers = {array.base_data.int_ptr: array.base_data for array in arrays}
    parent = cl.mem_info.ASSOCIATED_MEMOBJECT
    return len(buffers) < len(arrays) or any(x.get_info(parent) for x in buffers.values())


def wait_for_array(array: Any, what: str, context: ClBackendContext) -> Place:
    """Check a user's device array, wait for its pending work, and return (buffer, offset)."""
    if array.context != context.cl_context:
        raise InputError(f"{what} is in another OpenCL context; make it with GpuAcc's `to_device`")
    if not (array.flags.c_contiguous and isinstance(array.base_data, cl.MemoryObjectHolder)):
        raise InputError(f"{what} must lie in C order in an OpenCL buffer")
    array.finish()
    if array.queue is not None:
        array.queue.finish()
    return array.base_data.int_ptr, array.offset


def _row_times(events: Events, row_ends: Sequence[int]) -> tuple[Table, Table]:
    """Return each profile row's start and end, from the events of its commands.

    A row without commands takes no time, and lies where the previous row ended.
    """
    ends = np.array(row_ends)
    if not ends[-1]:
        return np.full(len(ends), events.after_ns), np.full(len(ends), events.after_ns)
    start_ns, end_ns = events.resolve()
    firsts = np.concatenate([[0], ends[:-1]])
    row_end_ns = np.concatenate([start_ns[:1], end_ns])[ends]
    return np.where(
        firsts < ends, start_ns[np.minimum(firsts, len(start_ns) - 1)], row_end_ns
    ), row_end_ns
