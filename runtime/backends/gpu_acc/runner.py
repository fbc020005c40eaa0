"""Runs a compiled segment in one working memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from ....errors import ExecutionError, InputError
from ....pipe.model import now_ns
from ..interface import DeviceTimes, Runner, Stamps
from .commands import CommandList, Events
from .context import ClBackendContext, Holdings
from .launch import Launch
from .memory import Allocation
from .native import Table
from .views import Block, View


class Port(NamedTuple):
    """A dense tensor that one command copies in or out."""

    name: str
    view: View
    command: int


@dataclass(frozen=True)
class Schedule:
    """A segment's commands, before any memory is there for them. A None is a port's copy."""

    commands: Sequence[Launch | None]
    row_ends: Sequence[int]
    """For each row, the number of commands up to its end."""
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    faults: tuple[Port, Sequence[str]] | None
    """Where kernels complain of their data, and what each complaint means."""
    offsets: Mapping[Block, int]
    arena_bytes: int


class ClRunner(Runner):
    """Every kernel's arguments are bound here, once. A run only points the copies at its arrays."""

    def __init__(
        self,
        context: ClBackendContext,
        holdings: Holdings,
        schedule: Schedule,
        arena: Allocation,
        stamps: Stamps,
    ) -> None:
        self._context, self._holdings, self._schedule = context, holdings, schedule
        self._arena, self._stamps = arena, stamps
        self._queues = context.create_queues(holdings)
        self._commands = CommandList(schedule.commands, context.programs, self._place)
        self._launch_count = sum(launch is not None for launch in schedule.commands)
        self._inputs = [(port, self._where(port), port.view.nbytes) for port in schedule.inputs]
        self._outputs = [(port, self._where(port), port.view.nbytes) for port in schedule.outputs]
        self._events: Events | None = None
        self._fault = np.zeros(1, np.int32)
        if schedule.faults:
            port = schedule.faults[0]
            self._commands.set_read(port.command, *self._where(port), 4, self._fault.ctypes.data)
        holdings.runners.add(self)
        self._warm_up()

    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        if refusal := self._holdings.refusal:
            raise ExecutionError(f"GpuAcc cannot run: {refusal}")
        commands, sent, received, results = self._commands, 0, 0, []
        for (port, where, size), value in zip(self._inputs, inputs, strict=True):
            if size and isinstance(value, np.ndarray):
                commands.set_write(port.command, *where, size, value.ctypes.data)
                sent += size
            elif size:
                source = settle(value, f"input {port.name!r}", self._context)
                commands.set_copy(port.command, source, where, size)
        for slot, (port, where, size) in enumerate(self._outputs):
            value = into[slot] if into else None
            if value is None:
                value = np.empty(port.view.shape, port.view.dtype)
            results.append(value)
            if size and isinstance(value, np.ndarray):
                commands.set_read(port.command, *where, size, value.ctypes.data)
                received += size
            elif size:
                target = settle(value, f"output {port.name!r}", self._context)
                commands.set_copy(port.command, where, target, size)
        if timed:
            self._events = commands.run_timed(self._queues)
            self._stamps[:] = now_ns()
        else:
            commands.run(self._queues)
        self._context.count(self._launch_count, sent, received)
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
            CommandList(cold, programs, self._place).run_timed(self._queues)
            programs.launched.update(kernels)
            self._clear_fault()

    def _clear_fault(self) -> None:
        if self._schedule.faults:
            self._fault[0] = 0
            reset = CommandList([None], self._context.programs, self._place)
            reset.set_write(0, *self._where(self._schedule.faults[0]), 4, self._fault.ctypes.data)
            reset.run(self._queues)

    def _place(self, block: Block) -> tuple[Any, int]:
        if block.allocation is not None:
            return block.allocation.buffer, 0
        return self._arena.buffer, self._schedule.offsets[block]

    def _where(self, port: Port) -> tuple[int, int]:
        buffer, start = self._place(port.view.block)
        return buffer.int_ptr, start + port.view.offset * port.view.dtype.itemsize


def settle(array: Any, what: str, context: ClBackendContext) -> tuple[int, int]:
    """Wait for the application's work on a device array, and give its buffer and offset."""
    if array.context != context.cl_context:
        raise InputError(f"{what} is in another OpenCL context; make it with GpuAcc's `to_device`")
    if not (array.flags.c_contiguous and isinstance(array.base_data, cl.MemoryObjectHolder)):
        raise InputError(f"{what} must lie in C order in an OpenCL buffer")
    array.finish()
    if array.queue is not None:
        array.queue.finish()
    return array.base_data.int_ptr, array.offset


def _row_times(events: Events, row_ends: Sequence[int]) -> tuple[Table, Table]:
    """A row spans its commands. One without any takes no time, where the row before it ended."""
    ends = np.array(row_ends)
    if not ends[-1]:
        return np.full(len(ends), events.after_ns), np.full(len(ends), events.after_ns)
    start_ns, end_ns = events.resolve()
    firsts = np.concatenate([[0], ends[:-1]])
    row_end_ns = np.concatenate([start_ns[:1], end_ns])[ends]
    return np.where(
        firsts < ends, start_ns[np.minimum(firsts, len(start_ns) - 1)], row_end_ns
    ), row_end_ns
