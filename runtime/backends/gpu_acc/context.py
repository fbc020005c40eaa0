"""ClBackendContext: owns the OpenCL context and queues, and follows the networks that use them."""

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
from .devices import FORKED, Device, inherited
from .memory import Allocation, DeviceMemory
from .options import Options
from .programs import ProgramCache
from .tuning.tuner import Tuner

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Holdings:
    """What one network has on the device. A plan that is dropped takes its share with it."""

    queues: weakref.WeakSet[Queues] = field(default_factory=weakref.WeakSet)
    allocations: weakref.WeakSet[Allocation] = field(default_factory=weakref.WeakSet)
    runners: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    refusal: str | None = None
    """Why its runners may no longer run."""


@dataclass
class Totals:
    """The backend's counters."""

    launches: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0


class ClBackendContext(BackendContext):
    """One for each runtime. It outlives its networks, so that device arrays stay valid."""

    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        with self.reporting("open the device"):
            self.cl_context = cl.Context([device.handle])
            self.queue = cl.CommandQueue(self.cl_context)
            """For the application's device arrays. Inferences have queues of their own."""
            self.memory = DeviceMemory(self.cl_context, device, options.memory_limit)
        self.programs = ProgramCache(self.cl_context, options.fast_math)
        self.tuner = Tuner(self)
        self.totals = Totals()
        self._lock = threading.Lock()
        self._networks: dict[int, Holdings] = {}
        restart_after_fork(self._abandon)

    @property
    def network_ids(self) -> frozenset[int]:
        """The networks that are loaded, or being loaded."""
        with self._lock:
            return frozenset(self._networks)

    def before_load_network(self, network_id: int) -> None:
        self.holdings(network_id)

    def after_load_network(self, network_id: int) -> None:
        self.tuner.save()

    def before_unload_network(self, network_id: int) -> None:
        with self._lock:
            holdings = self._networks.get(network_id)
            busy = list(holdings.queues) if holdings else []
        for queues in busy:
            try:
                queues.drain()
            except cl.Error as error:  # a device that has failed must not keep its networks
                log.warning("a queue of %s could not be drained: %s", self.device.name, error)

    def after_unload_network(self, network_id: int) -> None:
        with self._lock:
            holdings = self._networks.pop(network_id, None)
            if holdings is None:
                return
            holdings.refusal = "its network has been unloaded"
            for allocation in list(holdings.allocations):
                allocation.release()
            if not self._networks:
                self.programs.clear()
        self.tuner.save()

    def after_enqueue_workload(self, network_id: int) -> None:
        # A plan for new shapes is made during an inference, and may have been tuned.
        self.tuner.save()

    def holdings(self, network_id: int) -> Holdings:
        if inherited():
            raise BackendError(f"GpuAcc cannot load a network: {FORKED}")
        with self._lock:
            return self._networks.setdefault(network_id, Holdings())

    def create_queues(self, holdings: Holdings) -> Queues:
        """Each runner has its own, so that one thread never waits for another's kernels."""
        queues = Queues(self.cl_context)
        with self._lock:
            holdings.queues.add(queues)
        return queues

    def hold(self, holdings: Holdings, allocation: Allocation) -> Allocation:
        """Have `allocation` released with the network at the latest."""
        with self._lock:
            holdings.allocations.add(allocation)
        return allocation

    def count(self, launches: int, bytes_to_device: int, bytes_from_device: int) -> None:
        with self._lock:
            self.totals.launches += launches
            self.totals.bytes_to_device += bytes_to_device
            self.totals.bytes_from_device += bytes_from_device

    @contextlib.contextmanager
    def reporting(self, task: str) -> Iterator[None]:
        """Turns pyopencl's errors into ours."""
        if inherited():
            raise BackendError(f"GpuAcc cannot {task}: {FORKED}")
        try:
            yield
        except cl.Error as error:
            raise BackendError(f"GpuAcc could not {task} on {self.device.name}: {error}") from error

    def _abandon(self) -> None:
        """In a forked child even releasing an OpenCL object can hang, so none is ever released."""
        kept: list[object] = [self, *self.programs.built.values()]
        for holdings in self._networks.values():
            holdings.refusal = FORKED
            kept += [*holdings.queues, *holdings.allocations, *holdings.runners]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
        self._lock, self._networks = threading.Lock(), {}
