"""Command lists with bound arguments, the OpenCL queues that run them, and their event times."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from ....errors import ExecutionError
from ....pipe.model import now_ns
from . import native
from .devices import in_forked_child
from .launch import Launch, Placement
from .native import Table
from .programs import ProgramCache
from .views import Block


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
        self,
        launches: Sequence[Launch | None],
        programs: ProgramCache,
        place: Placement,
        movable: Sequence[Block | None] = (),
    ) -> None:
        """`movable` are the blocks that `move` may put elsewhere."""
        self._api = api = native.api()
        self._table = np.zeros((len(launches), native.COMMAND_WORDS), np.int64)
        self._sizes = np.zeros((len(launches), 2), np.uint64)
        self._kernels, uses, slots = [], [], {block: i for i, block in enumerate(movable)}
        for index, launch in enumerate(launches):
            if launch is None:
                continue
            kernel = launch.bind(programs, place)
            self._kernels.append(kernel)
            self._sizes[index] = launch.sizes(programs)
            sizes = self._sizes[index].ctypes.data
            self._table[index] = api.EnqueueNDRangeKernel, kernel.int_ptr, 1, 0, sizes, sizes + 8
            uses += [
                (kernel.int_ptr, argument, slots[view.block], view.dtype.itemsize, view.offset, 0)
                for argument, view in launch.numbered_views()
                if view.block in slots
            ]
        self._uses = np.array(uses, np.int64).reshape(-1, 6)

    def move(self, places: Sequence[tuple[int, int]]) -> None:
        """Give each movable block a new (buffer, offset). The caller keeps the buffers alive."""
        if status := native.rebind(self._uses, np.array(places, np.int64), self._api.SetKernelArg):
            raise ExecutionError(f"OpenCL refused an array: {native.status_name(status)}")

    def skip(self, index: int) -> None:
        self._table[index, 0] = 0

    def set_write(self, index: int, buffer: int, offset: int, size: int, address: int) -> None:
        """Make command `index` a copy from the host to the device.

        `buffer` is a raw OpenCL handle. The caller keeps both ends alive.
        """
        self._table[index] = self._api.EnqueueWriteBuffer, buffer, 0, offset, size, address

    def set_read(self, index: int, buffer: int, offset: int, size: int, address: int) -> None:
        self._table[index] = self._api.EnqueueReadBuffer, buffer, 0, offset, size, address

    def set_copy(self, index: int, source: tuple[int, int], to: tuple[int, int], size: int) -> None:
        """Make command `index` a copy within the device. Each end is (buffer, offset)."""
        self._table[index] = self._api.EnqueueCopyBuffer, source[0], to[0], source[1], to[1], size

    def run(self, queues: Queues) -> None:
        self._submit(queues.plain, 0)

    def run_timed(self, queues: Queues) -> Events:
        events = Events(len(self._table))
        address = events.handles.ctypes.data
        events.before_ns = now_ns()
        self._submit(queues.timed, address)
        events.after_ns = now_ns()
        return events

    def _submit(self, queue: Any, events: int) -> None:
        if status := native.submit(self._table, queue.int_ptr, self._api.Finish, events):
            raise ExecutionError(f"the OpenCL device failed: {native.status_name(status)}")
