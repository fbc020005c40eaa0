"""Runs a compiled segment in one working memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ....errors import ExecutionError
from ....pipe.model import now_ns
from ... import stopwatch
from ..interface import DeviceTimes, Runner, Stamps
from ..layerwise import LayerwiseRunner
from ..resizable import Registers, room_for
from .commands import CommandList, Events
from .context import ClBackendContext, NetworkResources
from .device_arrays import NO_ARRAYS, Place, SameArrays, may_overlap, place_of, wait_for
from .memory import Allocation
from .native import Table
from .schedule import Schedule, TensorCopy


class ClRunner(Runner):
    """Runs a segment's schedule in its own arenas.

    Kernel arguments are set for each new set of sizes. A run only points the copies at its host
    arrays, and the kernels at its device arrays, which then need no copy.
    """

    def __init__(
        self,
        context: ClBackendContext,
        resources: NetworkResources,
        schedule: Schedule,
        allocate: Callable[[int], Allocation],
        stamps: Stamps,
    ) -> None:
        self._context, self._resources, self._schedule = context, resources, schedule
        self._allocate, self._stamps = allocate, stamps
        self._queues, self._arenas = context.create_queues(resources), dict[int, Allocation]()
        self._copies = [*schedule.inputs, *schedule.outputs]
        self._labels = [f"input {copy.name!r}" for copy in schedule.inputs]
        self._labels += [f"output {copy.name!r}" for copy in schedule.outputs]
        movable = [copy.place for copy in self._copies if copy.is_movable]
        self._commands = CommandList(schedule.arguments, context.programs, movable)
        self._launch_count = sum(launch is not None for launch in schedule.arguments.launches)
        self._events: Events | None = None
        self._fault = np.zeros(1, np.int32)
        self._fault_address = self._fault.ctypes.data
        self._places = np.zeros((len(schedule.places), 2), np.int64)
        self._bound_arenas: list[Allocation] | None = None
        """Those that the kernels' arguments point into."""
        self._from_sizes = schedule.from_sizes and LayerwiseRunner(schedule.from_sizes, stamps)
        resources.runners.add(self)

    def resize(self, registers: Registers) -> None:
        """Lay out the memory and set every kernel's arguments for new sizes."""
        self._refuse_if_disabled()
        schedule, values = self._schedule, np.array(registers, np.int64)
        known, self._bound_arenas = self._bound_arenas, None
        self._make_room([registers[each] for each in schedule.arena_registers])
        arenas = [self._arenas[index] for index in range(len(self._arenas))]
        if arenas != known:
            buffers = np.array([*(arena.buffer.int_ptr for arena in arenas), 0])
            arena_of, own_buffer, _ = schedule.places.T
            self._places[:, 0] = np.where(arena_of < 0, own_buffer, buffers[arena_of])
        self._places[:, 1] = values[schedule.places[:, 2]]
        self._commands.bind(values, self._places, same_buffers=arenas == known)
        self._registers, self._bound_arenas = registers, arenas
        self._homes = [self._home(copy) for copy in self._copies]
        self._sizes = [registers[copy.nbytes] for copy in self._copies]
        self._moved, self._connected = False, NO_ARRAYS
        if copy := schedule.fault:
            self._commands.set_read(copy.command, *self._home(copy), 4, self._fault_address)
        if known is None:
            self._warm_up()
        if on_host := self._from_sizes:
            on_host.resize(registers)
            self._write(schedule.uploads, on_host.run((), None, False))

    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        self._refuse_if_disabled()
        results = list(into or [None] * len(self._schedule.outputs))
        for slot, result in enumerate(results):
            if result is None:
                copy = self._schedule.outputs[slot]
                results[slot] = np.empty(self._registers[copy.shape], copy.dtype)
        commands, arrays, sent, received = self._commands, [*inputs, *results], 0, 0
        if self._connected.are(arrays):
            wait_for(arrays)
        else:
            sent, received = self._connect(arrays)
        if timed:
            self._events = commands.run_timed(self._queues)
            self._stamps[:] = now_ns()
        else:
            commands.run(self._queues)
        self._context.add_to_counters(self._launch_count, sent, received)
        if code := self._fault.item():
            self._clear_fault()
            raise ExecutionError(self._schedule.fault_messages[code - 1])
        return results

    def take_device_times(self) -> DeviceTimes | None:
        events, self._events = self._events, None
        return partial(_row_times, events, self._schedule.row_ends) if events else None

    def _refuse_if_disabled(self) -> None:
        if disabled_reason := self._resources.disabled_reason:
            raise ExecutionError(f"GpuAcc cannot run: {disabled_reason}")

    def _make_room(self, needed: Sequence[int]) -> None:
        """Replace each arena that is too small. One that has grown is likely to grow again."""
        for index, size in enumerate(needed):
            if (arena := self._arenas.get(index)) and arena.nbytes >= size:
                continue
            with self._context.translating_errors("set up working memory"):
                spare = 0
                if arena:
                    self._arenas.pop(index).release()
                    spare = min(room_for(size), self._context.memory.largest_allocation)
                self._arenas[index] = self._allocate(max(size, spare))

    def _home(self, copy: TensorCopy) -> Place:
        """Return where a copy's tensor lies in the runner's own memory."""
        buffer, start = self._places[copy.place].tolist()
        return buffer, start + self._registers[copy.offset]

    def _connect(self, arrays: Sequence[Any]) -> tuple[int, int]:
        """Point the commands at the inputs and outputs. Return the bytes to and from the host."""
        commands, first_output, sent, received = self._commands, len(self._schedule.inputs), 0, 0
        on_device: dict[int, Place] = {}
        self._connected = NO_ARRAYS
        for slot, array in enumerate(arrays):
            command, size = self._copies[slot].command, self._sizes[slot]
            if not size:
                continue
            if not isinstance(array, np.ndarray):
                on_device[slot] = place_of(array, self._labels[slot], self._context.cl_context)
            elif slot < first_output:
                commands.set_write(command, *self._homes[slot], size, array.ctypes.data)
                sent += size
            else:
                commands.set_read(command, *self._homes[slot], size, array.ctypes.data)
                received += size
        if on_device or self._moved:
            wait_for(theirs := [arrays[slot] for slot in on_device])
            self._connect_device_arrays(on_device, may_overlap(theirs))
        if on_device and len(on_device) == len(arrays):
            self._connected = SameArrays(arrays)
        return sent, received

    def _connect_device_arrays(self, arrays: dict[int, Place], overlap: bool) -> None:
        """Have the kernels use each array where it is if they can, and else copy it."""
        commands, places, moved = self._commands, self._places.copy(), False
        for slot, place in arrays.items():
            copy, home, size = self._copies[slot], self._homes[slot], self._sizes[slot]
            if copy.is_movable and not (place[1] % 16 or overlap):
                places[copy.place], moved = place, True
                commands.skip(copy.command)
            elif slot < len(self._schedule.inputs):
                commands.set_copy(copy.command, place, home, size)
            else:
                commands.set_copy(copy.command, home, place, size)
        self._moved = True  # also if the move fails halfway
        commands.move(places)
        self._moved = moved

    def _warm_up(self) -> None:
        """Launch each kernel that has never run, so that its first use is in no layer's time."""
        launched, kernels = self._context.programs.launched, self._schedule.kernels
        if cold := [command for kernel, command in kernels.items() if kernel not in launched]:
            with stopwatch.timed("compiling"):
                self._commands.run_some(cold, self._queues)
            launched.update(kernels)
            self._clear_fault()

    def _clear_fault(self) -> None:
        if self._schedule.fault:
            self._fault[0] = 0
            self._write([self._schedule.fault], [self._fault])

    def _write(self, copies: Sequence[TensorCopy], arrays: Sequence[Any]) -> None:
        """Copy host arrays to their homes now, outside any inference's commands."""
        pairs = zip(copies, arrays, strict=True)
        self._commands.write_now([(self._home(x), y) for x, y in pairs if y.size], self._queues)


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
    first_start_ns = start_ns[np.minimum(firsts, len(start_ns) - 1)]
    return np.where(firsts < ends, first_start_ns, row_end_ns), row_end_ns
