"""Runs a compiled segment in one working memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from ....errors import ExecutionError, InputError
from ....pipe.model import now_ns
from ... import stopwatch
from ..interface import DeviceTimes, Runner, Stamps
from .commands import CommandList, Events
from .context import ClBackendContext, NetworkResources
from .launch import Launch
from .memory import Allocation
from .native import Table
from .views import Block, View


class TensorCopy(NamedTuple):
    """The copy of one dense tensor into or out of a segment, and the index of its command."""

    name: str
    view: View
    command: int


@dataclass(frozen=True)
class Schedule:
    """A segment's commands and arena layout, shared by all of its runners.

    A None among the commands is the slot of a `TensorCopy`.
    """

    commands: Sequence[Launch | None]
    row_ends: Sequence[int]
    """For each row, the number of commands up to its end."""
    inputs: Sequence[TensorCopy]
    outputs: Sequence[TensorCopy]
    faults: tuple[TensorCopy, Sequence[str]] | None
    """The copy that reads back the kernels' error flag, and the message for each code."""
    offsets: Mapping[Block, int]
    arena_bytes: int


class ClRunner(Runner):
    """Runs a segment's schedule in one arena.

    Kernel arguments are bound once, at construction. A run only points the input and output copies
    at its arrays.
    """

    def __init__(
        self,
        context: ClBackendContext,
        resources: NetworkResources,
        schedule: Schedule,
        arena: Allocation,
        stamps: Stamps,
    ) -> None:
        self._context, self._resources, self._schedule = context, resources, schedule
        self._arena, self._stamps = arena, stamps
        self._queues = context.create_queues(resources)
        self._commands = CommandList(schedule.commands, context.programs, self._place)
        self._launch_count = sum(launch is not None for launch in schedule.commands)
        self._inputs = [(copy, self._locate(copy), copy.view.nbytes) for copy in schedule.inputs]
        self._outputs = [(copy, self._locate(copy), copy.view.nbytes) for copy in schedule.outputs]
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
        commands, sent, received, results = self._commands, 0, 0, []
        for (copy, where, size), value in zip(self._inputs, inputs, strict=True):
            if size and isinstance(value, np.ndarray):
                commands.set_write(copy.command, *where, size, value.ctypes.data)
                sent += size
            elif size:
                source = wait_for_array(value, f"input {copy.name!r}", self._context)
                commands.set_copy(copy.command, source, where, size)
        for slot, (copy, where, size) in enumerate(self._outputs):
            value = into[slot] if into else None
            if value is None:
                value = np.empty(copy.view.shape, copy.view.dtype)
            results.append(value)
            if size and isinstance(value, np.ndarray):
                commands.set_read(copy.command, *where, size, value.ctypes.data)
                received += size
            elif size:
                target = wait_for_array(value, f"output {copy.name!r}", self._context)
                commands.set_copy(copy.command, where, target, size)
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
        return self._arena.buffer, self._schedule.offsets[block]

    def _locate(self, copy: TensorCopy) -> tuple[int, int]:
        """Return the raw buffer handle and byte offset of a copy's tensor."""
        buffer, start = self._place(copy.view.block)
        return buffer.int_ptr, start + copy.view.offset * copy.view.dtype.itemsize


def wait_for_array(array: Any, what: str, context: ClBackendContext) -> tuple[int, int]:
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
