"""Checks the application's device arrays before kernels use them."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import pyopencl as cl

from ....errors import InputError

Place = tuple[int, int]
"""A raw buffer handle, and an offset in bytes."""


class SameArrays:
    """Recognises the device arrays of an earlier call, without keeping them alive."""

    def __init__(self, arrays: Sequence[Any] | None) -> None:
        self._known = arrays and [(weakref.ref(x), x.base_data.int_ptr, x.offset) for x in arrays]

    def are(self, arrays: Sequence[Any]) -> bool:
        if not self._known:
            return False
        for array, (known, buffer, offset) in zip(arrays, self._known, strict=True):
            if known() is not array or array.base_data.int_ptr != buffer or array.offset != offset:
                return False
        return True


NO_ARRAYS = SameArrays(None)


def place_of(array: Any, what: str, cl_context: Any) -> Place:
    """Return where an array lies. Raises InputError, naming `what`, if kernels cannot use it."""
    if array.context != cl_context:
        raise InputError(f"{what} is in another OpenCL context; make it with GpuAcc's `to_device`")
    if not (_is_in_c_order(array) and isinstance(array.base_data, cl.MemoryObjectHolder)):
        raise InputError(f"{what} must lie in C order in an OpenCL buffer")
    return array.base_data.int_ptr, array.offset


def _is_in_c_order(array: Any) -> bool:
    """Whether an array is dense and in C order.

    pyopencl's `flags` are slow, and a decoder has dozens of new arrays for each token.
    """
    step = array.dtype.itemsize
    for size, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def wait_for(arrays: Iterable[Any]) -> None:
    """Wait for the arrays' pending work, and for their queues."""
    finished = None
    for array in arrays:
        if array.events:
            array.finish()
        if array.queue is not finished and array.queue is not None:
            (finished := array.queue).finish()


def may_overlap(arrays: Sequence[Any]) -> bool:
    """Whether two arrays share a byte, or one lies in a sub-buffer of some other buffer."""
    buffers = {array.base_data.int_ptr: array.base_data for array in arrays}
    parent = cl.mem_info.ASSOCIATED_MEMOBJECT
    if any(buffer.get_info(parent) for buffer in buffers.values()):
        return True
    if len(buffers) == len(arrays):
        return False
    spans = sorted((x.base_data.int_ptr, x.offset, x.offset + x.nbytes) for x in arrays)
    return any(a[0] == b[0] and b[1] < a[2] for a, b in itertools.pairwise(spans))
