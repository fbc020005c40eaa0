"""Allocates device memory eagerly, counts it and enforces the memory limit."""

import threading
import weakref
from typing import Any

import pyopencl as cl
from numpy.typing import NDArray

from ....errors import BackendError
from ..interface import Allocator
from .devices import Device, in_forked_child

ALIGNMENT = 256


class Allocation:
    """A device buffer that is freed by `release`, or when it is garbage collected."""

    def __init__(self, memory: "DeviceMemory", buffer: Any, nbytes: int, lender: Allocator | None):
        self.buffer, self.nbytes = buffer, nbytes
        self.release = weakref.finalize(self, memory.free, buffer, nbytes, lender)
        self.release.atexit = False


class DeviceMemory:
    """Allocates one backend's device buffers, and keeps their total within the limit."""

    def __init__(self, cl_context: Any, device: Device, limit_bytes: int | None) -> None:
        self._cl_context, self._device = cl_context, device
        self._queue = cl.CommandQueue(cl_context)
        self._limit_bytes = min(limit_bytes or device.memory_bytes, device.memory_bytes)
        self._lock = threading.RLock()  # a finalizer may run in the middle of an allocation
        self.used_bytes = 0

    @property
    def largest_allocation(self) -> int:
        """The most bytes that the limits leave for one more buffer."""
        return min(self._device.largest_buffer_bytes, self._limit_bytes - self.used_bytes) & -16

    def allocate(
        self,
        nbytes: int,
        purpose: str,
        content: NDArray[Any] | None = None,
        lender: Allocator | None = None,
    ) -> Allocation:
        """Allocate a buffer filled with `content`, or with zeros.

        `purpose` appears in the out-of-memory error. `lender` is the user's custom allocator.
        """
        nbytes = max(-(-nbytes // 16) * 16, 16)  # OpenCL has no empty buffers
        with self._lock:
            if nbytes > self._device.largest_buffer_bytes:
                most = self._device.largest_buffer_bytes
                raise self._out_of_memory(nbytes, purpose, f"a buffer may have {most:,}")
            if self.used_bytes + nbytes > self._limit_bytes:
                left = self._limit_bytes - self.used_bytes
                raise self._out_of_memory(
                    nbytes, purpose, f"{left:,} of {self._limit_bytes:,} are left"
                )
            try:
                allocation = Allocation(self, self._buffer(nbytes, lender), nbytes, lender)
                self.used_bytes += nbytes
                self._commit(allocation, content)
            except cl.Error as error:
                raise self._out_of_memory(nbytes, purpose, str(error)) from None
        return allocation

    def free(self, buffer: Any, nbytes: int, lender: Allocator | None) -> None:
        if in_forked_child():
            return
        with self._lock:
            self.used_bytes -= nbytes
        if lender is not None:
            lender.free(buffer)
        else:
            buffer.release()

    def _buffer(self, nbytes: int, lender: Allocator | None) -> Any:
        if lender is None:
            return cl.Buffer(self._cl_context, cl.mem_flags.READ_WRITE, nbytes)
        buffer = lender.allocate(nbytes, ALIGNMENT)
        ours = isinstance(buffer, cl.MemoryObjectHolder) and buffer.context == self._cl_context
        if not ours or buffer.size < nbytes:
            lender.free(buffer)
            raise BackendError(
                f"the custom allocator did not give a buffer of {nbytes} bytes in GpuAcc's context"
            )
        return buffer

    def _commit(self, allocation: Allocation, content: NDArray[Any] | None) -> None:
        """Write to a new buffer, which forces the driver to allocate it.

        Drivers allocate lazily, so running out of memory would otherwise fail an inference instead
        of the load.
        """
        try:
            if content is not None and content.size:
                cl.enqueue_copy(self._queue, allocation.buffer, content)
            else:
                cl.enqueue_fill_buffer(
                    self._queue, allocation.buffer, bytes(16), 0, allocation.nbytes
                )
            # A blocking write may return before the data is there for other queues.
            self._queue.finish()
        except cl.Error:
            allocation.release()
            raise

    def _out_of_memory(self, nbytes: int, purpose: str, cause: str) -> BackendError:
        return BackendError(
            f"out of device memory on {self._device.name}: {nbytes:,} bytes for {purpose}; {cause}"
        )
