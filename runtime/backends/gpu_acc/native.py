"""Drives an OpenCL queue from compiled code: one call an inference, without the GIL.

Through pyopencl every launch makes an event and a Python object for it. Here a launch that is not
timed makes neither, and no signal handler can run between an enqueue and its wait.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from ...stopwatch import count_lookup, timed

Table = NDArray[np.int64]

COMMAND_WORDS = 6
"""The length of a command: a function's address and five arguments.

The four clEnqueue functions used here all take a queue, five arguments of their own, an empty wait
list and a place for an event. A command whose address is 0 is skipped.
"""

_PROFILING_QUEUED, _PROFILING_START, _PROFILING_END = 0x1280, 0x1282, 0x1283


class Api(NamedTuple):
    """Addresses of OpenCL's functions, less the prefix `cl`."""

    EnqueueNDRangeKernel: int
    EnqueueReadBuffer: int
    EnqueueWriteBuffer: int
    EnqueueCopyBuffer: int
    SetKernelArg: int
    Finish: int
    GetEventProfilingInfo: int
    ReleaseEvent: int


@functools.cache
def api() -> Api:
    """Return the addresses of the OpenCL functions.

    They are looked up through pyopencl's extension, so they belong to the same ICD loader as its
    objects.
    """
    library = ctypes.CDLL(cl._cl.__file__)
    functions = (library[f"cl{name}"] for name in Api._fields)
    return Api(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))


def _call_typer(context: Any, address: Any, words: Any) -> Any:
    """Define the Numba intrinsic that calls `cl_int f(...)` at an address.

    On 64-bit Linux every integer and pointer argument is passed as one word.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [builder.extract_value(values[1], i) for i in range(len(words))]
        prototype = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(words))
        return builder.call(builder.inttoptr(values[0], prototype.as_pointer()), arguments)

    return types.int32(types.int64, types.UniTuple(types.int64, len(words))), emit


_call = intrinsic(_call_typer)


def _compiled(signature: str) -> Callable[[Callable[..., int]], Callable[..., int]]:
    @timed("compiling")
    def decorate(function: Callable[..., int]) -> Any:
        try:
            compiled = njit(signature, nogil=True, cache=True)(function)
        except (RuntimeError, OSError):  # nowhere to keep the cache
            compiled = njit(signature, nogil=True)(function)
        count_lookup("numba", function, hit=bool(compiled.stats.cache_hits))
        return compiled

    return decorate


@_compiled("int32(int64[:, ::1], int64[:, ::1], int64[::1], int64[::1], int64, int64)")
def set_views(
    views: Table, places: Table, registers: Table, offsets: Table, first: int, set_argument: int
) -> int:
    """Point kernel arguments at their tensors. Return the first error code or 0.

    `views` are as in `Arguments`, but start with the kernel. A place is (buffer, offset in bytes).
    Those before `first` keep their buffers, and their offsets unless `offsets` held another.
    """
    for i, (kernel, argument, block, other, itemsize, register) in enumerate(views):
        place, status = places[block], 0
        offset = place[1] // itemsize + registers[register]
        if i >= first:
            is_left_out = other >= 0 and places[other, 0] == place[0]
            buffer = 0 if is_left_out else np.int64(place.ctypes.data)
            status = _call(set_argument, (kernel, argument, 8, buffer))
        if not status and (i >= first or offset != offsets[i]):
            offsets[i], address = offset, np.int64(offsets.ctypes.data) + 8 * i
            status = _call(set_argument, (kernel, argument + 1, 8, address))
        if status:
            return status
    return 0


@_compiled("int32(int64[:, ::1], int64[::1], int64[:, ::1], int64[::1], int64[::1], int64)")
def set_sizes(
    ranges: Table, items: Table, sized: Table, words: Table, registers: Table, set_argument: int
) -> int:
    """Set what follows from sizes. Return the first error code or 0.

    `ranges` has each launch's global and local size. The other tables are as in `Arguments`.
    """
    for i, register in enumerate(items):
        ranges[i, 0] = -(-registers[register] // ranges[i, 1]) * ranges[i, 1]
    values = registers[words].astype(np.int32)
    for kernel, argument, first, count in sized:
        address = np.int64(values[first:].ctypes.data)
        status: int = _call(set_argument, (kernel, argument, 4 * count, address))
        if status:
            return status
    return 0


@_compiled("int32(int64[:, ::1], int64, int64, int64)")
def submit(commands: Table, queue: int, finish: int, events: int) -> int:
    """Enqueue all commands, wait for them, and return the first error code or 0.

    `events` is the address of an array that receives their events, or 0 for none.
    """
    status = 0
    for i in range(len(commands)):
        c, event = commands[i], events + 8 * i if events else 0
        status = _call(c[0], (queue, c[1], c[2], c[3], c[4], c[5], 0, 0, event)) if c[0] else 0
        if status:
            break
    # Even after a failure: what was enqueued may read or write the caller's arrays.
    finished: int = _call(finish, (queue,))
    return status if status else finished


@_compiled("int32(int64[::1], int64, int64, int64)")
def collect_events(events: Table, get_info: int, release: int, times: int) -> int:
    """Read the events' times, release the events, and return the first error code or 0.

    `times` is the address of rows of (queued, start, end), or 0 to release only.
    """
    status = 0
    for i in range(len(events)):
        if events[i] and times:
            for j, name in enumerate((_PROFILING_QUEUED, _PROFILING_START, _PROFILING_END)):
                if not status:
                    status = _call(get_info, (events[i], name, 8, times + 8 * (3 * i + j), 0))
        if events[i]:
            _call(release, (events[i],))
            events[i] = 0
    return status


def status_name(status: int) -> str:
    return str(cl.status_code.to_string(status, "error %d"))
