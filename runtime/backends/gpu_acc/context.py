"""Owns the OpenCL context and queues, and tracks each loaded network's device resources."""

import contextlib
import ctypes
import logging
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyopencl as cl

from ....errors import BackendError
from ....pipe.fork import restart_after_fork
from ..interface import BackendContext
from .commands import Queues
from .devices import FORKED_MESSAGE, Device, in_forked_child
from .memory import Allocation, DeviceMemory
from .options import Options
from .programs import ProgramCache
from .tuning.evaluator import OpenDevice
from .tuning.tuner import Tuner

log = logging.getLogger(__name__)


@dataclass(eq=False)
class NetworkResources:
    """The queues, buffers and runners of one network.

    The references are weak, so dropping a plan frees its resources.
    """

    queues: weakref.WeakSet[Queues] = field(default_factory=weakref.WeakSet)
    allocations: weakref.WeakSet[Allocation] = field(default_factory=weakref.WeakSet)
    runners: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    disabled_reason: str | None = None
    """Why its runners may no longer run."""


@dataclass
class CounterTotals:
    """The running totals behind the backend's profiling counters."""

    launches: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0


class ClBackendContext(BackendContext):
    """The OpenCL context, memory, programs and tuner that a runtime's networks share.

    It outlives the networks, so that the application's device arrays stay valid.
    """

    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        with self.translating_errors("open the device"):
            self.cl_context = cl.Context([device.handle])
            self.queue = cl.CommandQueue(self.cl_context)
            """For the application's device arrays. Inferences have queues of their own."""
            self.memory = DeviceMemory(self.cl_context, device, options.memory_limit)
        self.programs = ProgramCache(self.cl_context, device, options.fast_math)
        self.tuner = Tuner(OpenDevice(device, self.cl_context, self.memory, self.programs), options)
        self.totals = CounterTotals()
        self._lock = threading.Lock()
        self._networks: dict[int, NetworkResources] = {}
        restart_after_fork(self._abandon_after_fork)

    @property
    def network_ids(self) -> frozenset[int]:
        """The networks that are loaded, or being loaded."""
        with self._lock:
            return frozenset(self._networks)

    def before_load_network(self, network_id: int) -> None:
        self.resources_of(network_id)

    def after_load_network(self, network_id: int) -> None:
        self.tuner.save()

    def before_unload_network(self, network_id: int) -> None:
        with self._lock:
            resources = self._networks.get(network_id)
            busy = list(resources.queues) if resources else []
        for queues in busy:
            try:
                queues.drain()
            except cl.Error as error:  # a device that has failed must not keep its networks
                log.warning("a queue of %s could not be drained: %s", self.device.name, error)

    def after_unload_network(self, network_id: int) -> None:
        with self._lock:
            resources = self._networks.pop(network_id, None)
            if resources is None:
                return
            resources.disabled_reason = "its network has been unloaded"
            for allocation in list(resources.allocations):
                allocation.release()
            if not self._networks:
                self.programs.clear()
        self.tuner.save()

    def after_enqueue_workload(self, network_id: int) -> None:
        # A plan for new shapes is made during an inference, and may have been tuned.
        self.tuner.save()

    def resources_of(self, network_id: int) -> NetworkResources:
        """Return a network's resources, registering the network if it is new."""
        if in_forked_child():
            raise BackendError(f"GpuAcc cannot load a network: {FORKED_MESSAGE}")
        with self._lock:
            return self._networks.setdefault(network_id, NetworkResources())

    def create_queues(self, resources: NetworkResources) -> Queues:
        """Create the queues of one runner.

        Runners do not share queues, so one thread never waits for another's kernels.
        """
        queues = Queues(self.cl_context)
        with self._lock:
            resources.queues.add(queues)
        return queues

    def track_allocation(self, resources: NetworkResources, allocation: Allocation) -> Allocation:
        """Record an allocation, so that unloading its network releases it."""
        with self._lock:
            resources.allocations.add(allocation)
        return allocation

    def add_to_counters(self, launches: int, bytes_to_device: int, bytes_from_device: int) -> None:
        with self._lock:
            self.totals.launches += launches
            self.totals.bytes_to_device += bytes_to_device
            self.totals.bytes_from_device += bytes_from_device

    @contextlib.contextmanager
    def translating_errors(self, task: str) -> Iterator[None]:
        """Re-raise pyopencl's errors as a BackendError that names `task`.

        In a forked child it raises before the block runs.
        """
        if in_forked_child():
            raise BackendError(f"GpuAcc cannot {task}: {FORKED_MESSAGE}")
        try:
            yield
        except cl.Error as error:
            raise BackendError(f"GpuAcc could not {task} on {self.device.name}: {error}") from error

    def _abandon_after_fork(self) -> None:
        """In a forked child, disable the inherited networks and leak their OpenCL objects.

        Even releasing such an object can hang there.
        """
        kept: list[object] = [self, *self.programs.built.values()]
        for resources in self._networks.values():
            resources.disabled_reason = FORKED_MESSAGE
            kept += [*resources.queues, *resources.allocations, *resources.runners]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        self._lock, self._networks = threading.Lock(), {}
