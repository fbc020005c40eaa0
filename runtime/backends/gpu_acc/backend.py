"""The GpuAcc backend class. Modules that need pyopencl are imported on first use."""

import sys
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ....errors import BackendError
from ...graph import Layer, Shape, Tensors
from ..interface import Backend, BackendSettings, WorkloadFactory
from . import operators
from .devices import FORKED_MESSAGE, Device, choose_device, in_forked_child
from .options import OPTION_NAMES, Options

if TYPE_CHECKING:
    from ....pipe import ProfilingService
    from .context import ClBackendContext


class GpuAcc(Backend):
    """Runs layers on an OpenCL device. Its device arrays are `pyopencl.array.Array`s."""

    name = "GpuAcc"
    option_names = OPTION_NAMES
    takes_fused_layers = _takes_symbols = True

    def __init__(self, settings: BackendSettings | None = None) -> None:
        super().__init__(settings)
        self.options = Options.parse(self.settings.options)
        self._device: Device | None = None
        self._context: ClBackendContext | None = None
        self._array_type: Any = ()
        self._lock = threading.Lock()

    @property
    def device(self) -> Device:
        if in_forked_child():
            raise BackendError(FORKED_MESSAGE)
        self._device = self._device or choose_device(self.options.device)
        return self._device

    @property
    def context(self) -> "ClBackendContext":
        """The backend's OpenCL context. The first access opens the device."""
        device = self.device
        with self._lock:
            if self._context is None:
                from .context import ClBackendContext

                self._context = ClBackendContext(device, self.options)
            return self._context

    def unavailable(self) -> str | None:
        try:
            self.describe()
        except BackendError as error:
            return str(error)
        return None

    def describe(self) -> str:
        return self.device.describe()

    def decline(self, layer: Layer, tensors: Tensors) -> str | None:
        return operators.decline(layer, tensors, self.device)

    def create_context(self) -> "ClBackendContext":
        return self.context

    def create_workload_factory(self, network_id: int) -> WorkloadFactory:
        context = self.context
        from .stage import ClWorkloadFactory

        return ClWorkloadFactory(context, network_id, self.settings.allocator)

    def register_counters(self, service: "ProfilingService") -> None:
        totals, memory = self.context.totals, self.context.memory
        from .evidence import GpuEvidence

        service._add_evidence(GpuEvidence(self.device, memory))
        counters = (
            ("Kernel launches", "Kernels run by inferences", "launches", lambda: totals.launches),
            ("Bytes to device", "Copied from the host", "bytes", lambda: totals.bytes_to_device),
            ("Bytes from device", "Copied to the host", "bytes", lambda: totals.bytes_from_device),
            ("Device memory", "Weights and working memory", "bytes", lambda: memory.used_bytes),
        )
        for name, description, units, read in counters:
            is_level = name == "Device memory"
            service.register_counter(
                self.name, name, description, units=units, absolute=is_level, read=read
            )

    def to_device(self, array: ArrayLike) -> Any:
        """Copy a host array to the device, for use as an input."""
        host = np.asarray(array)
        result = self.empty(host.shape, host.dtype.newbyteorder("="))
        with self.context.translating_errors("copy an array"):
            result.set(np.asarray(host, result.dtype, order="C"))
            result.queue.finish()
        return result

    def empty(self, shape: Shape, dtype: DTypeLike = np.float32) -> Any:
        """Allocate an uninitialised device array, for use as an output."""
        with self.context.translating_errors("make an array"):
            from pyopencl.array import Array

            return Array(self.context.queue, tuple(shape), np.dtype(dtype))

    def owns(self, value: object) -> bool:
        if type(value) is self._array_type:
            return True
        self._array_type = getattr(sys.modules.get("pyopencl.array"), "Array", ())
        return isinstance(value, self._array_type)

    def to_host(self, value: Any) -> NDArray[Any]:
        from .device_arrays import place_of, wait_for

        with self.context.translating_errors("read an array"):
            place_of(value, "an input", self.context.cl_context)
            wait_for([value])
            return np.asarray(value.get(self.context.queue))
