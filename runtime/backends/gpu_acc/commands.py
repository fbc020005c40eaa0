"""Command lists with bound arguments, the OpenCL queues that run them, and their event times."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ....errors import BackendError, ExecutionError
from ....pipe.model import now_ns
from . import native
from .arguments import Arguments
from .devices import in_forked_child
from .native import Table
from .programs import ProgramCache


class Queues:
    """A pair of in-order queues: one for untimed runs, and one with profiling enabled.

    A profiling queue is slower even when no event is requested. Every submission waits for its
    commands, so the two are never busy together.
    """

    def __init__(self, cl_context: Any) -> None:
        timing = cl.command_queue_properties.PROFILING_ENABLE
        self.plain = cl.CommandQueue(cl_context)
        self.timed = cl.CommandQueue(cl_context, properties=timing)

    def drain(self) -> None:
        self.plain.finish()
        self.timed.finish()


class Events:
    """The OpenCL events of one timed submission, kept until their times are read."""

    def __init__(self, count: int) -> None:
        self.handles = np.zeros(count, np.int64)
        self.before_ns = self.after_ns = 0
        weakref.finalize(self, _release, self.handles).atexit = False

    def resolve(self) -> tuple[Table, Table]:
        """Return each command's start and end on the host's clock.

        This releases the events, so it can be called only once.
        """
        api, times = native.api(), np.zeros((len(self.handles), 3), np.int64)
        ran = self.handles != 0
        if in_forked_child() or not ran.any():
            raise ExecutionError("the device's events are gone")
        if status := native.collect_events(
            self.handles, api.GetEventProfilingInfo, api.ReleaseEvent, times.ctypes.data
        ):
            raise ExecutionError(f"OpenCL gave no event times: {native.status_name(status)}")
        start_ns, end_ns = on_host_clock(times[ran], self.before_ns, self.after_ns)
        # A skipped command takes no time, and lies where the one before it ended.
        done = np.cumsum(ran)
        ends = np.concatenate([start_ns[:1], end_ns])[done]
        return np.where(ran, start_ns[done - 1], ends), ends


def on_host_clock(times: Table, before_ns: int, after_ns: int) -> tuple[Table, Table]:
    """Convert device times, rows of (queued, start, end), to starts and ends on the host's clock.

    The first command was queued just after `before_ns`. That gives the offset afresh for each
    submission, so drift never adds up. Drivers take the queued time from the host and the others
    from the device, and where those disagree `before_ns` and `after_ns` bound the offset.
    """
    queued, start, end = times.T
    offset = max(min(before_ns - queued[0], after_ns - end.max()), before_ns - start.min())
    return start + offset, np.maximum(start, end) + offset


def _release(handles: Table) -> None:
    if not in_forked_child():
        native.collect_events(handles, 0, native.api().ReleaseEvent, 0)


class CommandList:
    """A table of OpenCL commands that `native.submit` enqueues.

    A None among the launches reserves a slot for `set_write`, `set_read` or `set_copy`.
    """

    def __init__(
        self, arguments: Arguments, programs: ProgramCache, movable: Sequence[int] = ()
    ) -> None:
        """`movable` are the numbers of the blocks that `move` may put elsewhere."""
        self._api, self._arguments, count = native.api(), arguments, len(arguments.launches)
        self._table = np.zeros((count, native.COMMAND_WORDS), np.int64)
        self._sizes = np.ones((count, 2), np.int64)
        self._kernels = []
        for index, launch in enumerate(arguments.launches):
            if launch is None:
                continue
            if not launch.fits(programs):
                raise BackendError(
                    f"the device cannot run {launch.kernel!r} in groups of {launch.group}"
                )
            self._kernels.append(kernel := cl.Kernel(programs.get(launch.program), launch.kernel))
            for argument, value in arguments.fixed[index]:
                kernel.set_arg(argument, value)
            self._sizes[index, 1], at = launch.group_size(programs), self._sizes[index].ctypes.data
            self._table[index] = self._api.EnqueueNDRangeKernel, kernel.int_ptr, 1, 0, at, at + 8
        is_movable = np.isin(arguments.views[:, 2:4], movable).any(axis=1)
        self._views = np.concatenate([arguments.views[~is_movable], arguments.views[is_movable]])
        self._sized, self._first_movable = arguments.sized.copy(), int((~is_movable).sum())
        for table in (self._views, self._sized):
            table[:, 0] = self._table[table[:, 0], 1]
        self._offsets = np.zeros(len(self._views), np.int64)

    def bind(self, registers: Table, places: Table, same_buffers: bool = False) -> None:
        """Set the sizes, and each block's (buffer, offset). The caller keeps the buffers alive.

        `same_buffers` says that no block but the movable ones has had another since the last call.
        """
        self._registers, arguments = registers, self._arguments
        tables = self._sizes, arguments.items, self._sized, arguments.words
        _check(native.set_sizes(*tables, registers, self._api.SetKernelArg))
        self._set_views(places, self._first_movable if same_buffers else 0)

    def move(self, places: Table) -> None:
        """Give the movable blocks new places."""
        self._set_views(places, self._first_movable)

    def _set_views(self, places: Table, first: int) -> None:
        tables = self._views, places, self._registers, self._offsets
        _check(native.set_views(*tables, first, self._api.SetKernelArg))

    def skip(self, index: int) -> None:
        self._table[index, 0] = 0

    def set_write(self, index: int, buffer: int, offset: int, size: int, address: int) -> None:
        """Make command `index` a copy from the host to the device.

        `buffer` is a raw OpenCL handle. The caller keeps both ends alive.
        """
        self._table[index] = self._api.EnqueueWriteBuffer, buffer, 0, offset, size, address

    def set_read(self, index: int, buffer: int, offset: int, size: int, address: int) -> None:
        """Make command `index` a copy to the host.

        It blocks: NVIDIA's driver would hand any other to a thread, which takes 30 µs longer.
        """
        self._table[index] = self._api.EnqueueReadBuffer, buffer, 1, offset, size, address

    def set_copy(self, index: int, source: tuple[int, int], to: tuple[int, int], size: int) -> None:
        """Make command `index` a copy within the device. Each end is (buffer, offset)."""
        self._table[index] = self._api.EnqueueCopyBuffer, source[0], to[0], source[1], to[1], size

    def run(self, queues: Queues) -> None:
        self._submit(self._table, queues.plain, 0)

    def run_timed(self, queues: Queues) -> Events:
        return self._submit_timed(self._table, queues)

    def run_some(self, indices: Sequence[int], queues: Queues) -> None:
        """Run only these commands. With events, so that the driver sets those up too."""
        self._submit_timed(self._table[list(indices)], queues)

    def write_now(self, writes: Sequence[tuple[tuple[int, int], Any]], queues: Queues) -> None:
        """Copy host arrays, each to its (buffer, offset), apart from the list."""
        rows = [
            (self._api.EnqueueWriteBuffer, buffer, 0, offset, array.nbytes, array.ctypes.data)
            for (buffer, offset), array in writes
        ]
        self._submit(np.array(rows, np.int64).reshape(-1, native.COMMAND_WORDS), queues.plain, 0)

    def _submit_timed(self, table: Table, queues: Queues) -> Events:
        events = Events(len(table))
        address = events.handles.ctypes.data
        events.before_ns = now_ns()
        self._submit(table, queues.timed, address)
        events.after_ns = now_ns()
        return events

    def _submit(self, table: Table, queue: Any, events: int) -> None:
        if status := native.submit(table, queue.int_ptr, self._api.Finish, events):
            raise ExecutionError(f"the OpenCL device failed: {native.status_name(status)}")


def _check(status: int) -> None:
    if status:
        raise ExecutionError(f"OpenCL refused an argument: {native.status_name(status)}")
