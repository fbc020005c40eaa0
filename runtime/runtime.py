"""The runtime: Arm NN's `IRuntime`, in snake_case and with exceptions for status codes."""

import itertools
import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

from ..errors import BackendError, ModelError, NetworkError
from ..pipe import ProfilingService, model
from ..pipe.arguments import check_kind, require
from ..pipe.fork import restart_after_fork
from ..text import printable
from .backends.contexts import BackendContexts, Hooks
from .configuration import library_versions, settings_of
from .device_spec import DeviceSpec
from .execution.loaded_network import Arrays, LoadedNetwork
from .execution.shared_state import DebugCallback
from .execution.signature import Binding
from .execution.working_memory import WorkingMemHandle
from .fork_barrier import delaying_forks
from .graph import TensorInfo
from .options import CreationOptions, MemorySource, NetworkProperties
from .passes import OptimizedNetwork
from .passes.assignment import BackendPreference
from .passes.slow_layers import slow_layers_warning
from .profiler import Profiler, ProfilerFeed
from .stopwatch import Stopwatch

log = logging.getLogger(__name__)


class Runtime:
    """Loads networks and runs them. Every method may be called from any thread."""

    @delaying_forks()
    def __init__(self, options: CreationOptions | None = None) -> None:
        options = CreationOptions() if options is None else options
        check_kind("a runtime's options", options, CreationOptions)
        self.device_spec = DeviceSpec(options)
        self._networks: dict[int, LoadedNetwork] = {}
        self._hooks: dict[int, Hooks] = {}
        self._ids = itertools.count()
        self._closed = False
        self._feed = ProfilerFeed()
        self._reset_locks()
        restart_after_fork(self._reset_locks)
        self.profiling_service = ProfilingService(
            replace(options.profiling, sinks=(*options.profiling.sinks, self._feed)),
            initialiser=self,
            reporter=self,
            versions=library_versions(),
            settings=settings_of(options),
        )
        self._contexts = BackendContexts(self.profiling_service)
        self.profiling_service.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def initialise_profiling_service(self, service: ProfilingService) -> None:
        """Register Arm NN's five counters."""
        self._counters = service._register_armnn_counters()
        self.device_spec._attach_counters(
            self._counters.backends_registered.add, self._counters.backends_unregistered.add
        )

    def report_structure(self, service: ProfilingService) -> None:
        """Describe every loaded network and its plans."""
        with self._reporting:
            for network in list(self._networks.values()):
                network.plans.report(service)

    @delaying_forks()
    def load_network(
        self, optimized: OptimizedNetwork, properties: NetworkProperties | None = None
    ) -> int:
        """Load a network and return its id, which is never reused.

        A failed load leaves nothing behind.
        """
        if not isinstance(optimized, OptimizedNetwork):
            raise ModelError(f"load what `optimize` gives, not a {type(optimized).__name__}")
        properties = NetworkProperties() if properties is None else properties
        check_kind("a network's properties", properties, NetworkProperties)
        with self._loading_or_unloading(), Stopwatch(optimized._preparation) as watch:
            return self._load(optimized, properties, watch)

    def _load(
        self, optimized: OptimizedNetwork, properties: NetworkProperties, watch: Stopwatch
    ) -> int:
        with self._lock:
            preference = BackendPreference(self.device_spec._choose(optimized.backends))
            network_id, hooks = next(self._ids), self._contexts.of(preference.available)
        for backend, reason in preference.backends:
            if reason is not None:
                log.warning("%s is passed over, as it is unavailable: %s", backend.name, reason)
        if slow := slow_layers_warning(
            optimized.assignment, optimized.fallbacks, optimized.tensors
        ):
            log.warning("%s: %s", printable(properties.name or optimized.graph.name), slow)
        network = LoadedNetwork(
            network_id, optimized, properties, preference, self.profiling_service
        )
        network.shared.after_enqueue = hooks.after_enqueue
        try:
            hooks.call_or_raise("before_load_network", network_id)
            network.prepare_likely_plan()
            hooks.call_or_raise("after_load_network", network_id)
            with self._lock:
                self._require_open()
                if self.profiling_service.options.enabled:
                    self._feed.profilers[network.describer.network.guid] = network.profiler
                network.plans.announce(watch.read())
                self._networks[network_id], self._hooks[network_id] = network, hooks
                self._counters.network_loads.add()
        except BaseException:
            hooks.call_and_log("before_unload_network", network_id)
            network.close()
            hooks.call_and_log("after_unload_network", network_id)
            raise
        return network_id

    def unload_network(self, network_id: int) -> None:
        """Wait for the network's running inferences, then free it. A backend may refuse."""
        self._network(network_id).refuse_from_callback()
        with self._loading_or_unloading():
            with self._lock:
                network = self._network(network_id)
                self._hooks[network_id].call_or_raise("before_unload_network", network_id)
                hooks = self._withdraw(network_id)
            self._free(network, hooks)

    def close(self) -> None:
        """Unload every network, even if a backend refuses, and flush the telemetry. Idempotent."""
        with self._lock:
            for network in self._networks.values():
                network.refuse_from_callback()
            self._closed = True
            self._lock.wait_for(lambda: set(self._busy_threads) <= {threading.get_ident()})
            loaded = [(x, self._withdraw(x.id)) for x in list(self._networks.values())]
        try:
            for network, hooks in loaded:
                hooks.call_and_log("before_unload_network", network.id)
                try:
                    self._free(network, hooks)
                except BackendError as error:
                    log.warning("%s", error)
        finally:
            self._contexts.clear()
            self.device_spec.close()
            self.profiling_service.close()

    def get_input_tensor_info(self, network_id: int, binding: Binding) -> TensorInfo:
        """Describe an input, given its name or binding id (its position among the inputs)."""
        signature = self._network(network_id).signature
        return signature.inputs[signature.position(binding, output=False)]

    def get_output_tensor_info(self, network_id: int, binding: Binding) -> TensorInfo:
        """Describe an output, given its name or binding id."""
        signature = self._network(network_id).signature
        return signature.outputs[signature.position(binding, output=True)]

    def get_structure(self, network_id: int) -> model.Network:
        """The network's layers with their GUIDs, as profilers see them."""
        return self._network(network_id).describer.network

    def enqueue_workload(
        self,
        network_id: int,
        inputs: Arrays | None = None,
        outputs: Arrays | None = None,
        *,
        imported_inputs: Iterable[int] = (),
        imported_outputs: Iterable[int] = (),
    ) -> dict[str, Any]:
        """Run one inference in the network's own working memory, and return the outputs by name.

        An output for which the caller gives an array, or an imported id, is written there.
        """
        network = self._network(network_id)
        results = network.run(
            network.default_handle, _or_empty(inputs), outputs, imported_inputs, imported_outputs
        )
        return dict(zip(network.signature.output_names, results, strict=True))

    def create_working_mem_handle(self, network_id: int) -> WorkingMemHandle:
        """Create working memory for one more concurrent inference.

        It is freed with the handle or the network.
        """
        network = self._network(network_id)
        if not network.properties.async_enabled:
            raise NetworkError(f"network {network_id} was loaded with async_enabled=False")
        return network.create_handle()

    def execute(
        self,
        handle: WorkingMemHandle,
        inputs: Arrays | None = None,
        outputs: Arrays | None = None,
        *,
        imported_inputs: Iterable[int] = (),
        imported_outputs: Iterable[int] = (),
    ) -> dict[str, Any]:
        """Run one inference, as `enqueue_workload` does, in the handle's working memory."""
        if not isinstance(handle, WorkingMemHandle):
            raise NetworkError(f"handle must be a WorkingMemHandle, not {handle!r:.60}")
        network = self._network(handle.network_id)
        if handle._network is not network.shared:
            raise NetworkError("the handle belongs to a network of another runtime")
        results = network.run(handle, _or_empty(inputs), outputs, imported_inputs, imported_outputs)
        return dict(zip(network.signature.output_names, results, strict=True))

    def import_inputs(
        self, network_id: int, inputs: Arrays, source: MemorySource = MemorySource.MALLOC
    ) -> list[int]:
        """Register the caller's buffers as inputs, with no copy, and return their ids in order."""
        network = self._network(network_id)
        return network.imported_inputs.add(
            network.signature.by_position(inputs, output=False), source
        )

    def import_outputs(
        self, network_id: int, outputs: Arrays, source: MemorySource = MemorySource.MALLOC
    ) -> list[int]:
        """Register the caller's buffers as outputs, with no copy, and return their ids in order."""
        network = self._network(network_id)
        return network.imported_outputs.add(
            network.signature.by_position(outputs, output=True), source
        )

    def clear_imported_inputs(self, network_id: int, ids: Iterable[int] | None = None) -> None:
        """Release these imported inputs; for None, all of them."""
        self._network(network_id).imported_inputs.clear(ids)

    def clear_imported_outputs(self, network_id: int, ids: Iterable[int] | None = None) -> None:
        """Release these imported outputs; for None, all of them."""
        self._network(network_id).imported_outputs.clear(ids)

    def get_profiler(self, network_id: int) -> Profiler | None:
        """The network's profiler; None if no such network is loaded."""
        network = self._networks.get(network_id)
        return network.profiler if network else None

    def register_debug_callback(self, network_id: int, callback: DebugCallback | None) -> None:
        """Have `callback(layer_guid, output_slot, tensor)` called after each layer; None stops it.

        Meanwhile the network runs a layer at a time, and its inferences have no layer times.
        """
        require(callback is None or callable(callback), "a debug callback", "callable", callback)
        self._network(network_id).shared.set_debug_callback(callback)

    def _network(self, network_id: int) -> LoadedNetwork:
        try:
            return self._networks[network_id]
        except (KeyError, TypeError):
            self._require_open()
            raise NetworkError(f"there is no loaded network with id {network_id!r}") from None

    def _require_open(self) -> None:
        if self._closed:
            raise NetworkError("the runtime is closed")

    @contextmanager
    def _loading_or_unloading(self) -> Iterator[None]:
        """Mark a load or an unload as in progress, so that `close` waits for it."""
        with self._lock:
            self._require_open()
            self._busy_threads.append(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                with suppress(ValueError):  # a hook forked, and this is the child
                    self._busy_threads.remove(threading.get_ident())
                self._lock.notify_all()

    def _withdraw(self, network_id: int) -> Hooks:
        """Remove a network from the loaded ones, and return its hooks."""
        with self._reporting:  # or a report under way would bring the network back
            del self._networks[network_id]
        return self._hooks.pop(network_id)

    def _free(self, network: LoadedNetwork, hooks: Hooks) -> None:
        try:
            network.close()
        finally:
            self._counters.network_unloads.add()
            hooks.call_and_log("after_unload_network", network.id)

    def _reset_locks(self) -> None:
        self._lock, self._reporting = threading.Condition(), threading.Lock()
        self._busy_threads: list[int] = []


def _or_empty(inputs: Arrays | None) -> Arrays:
    return {} if inputs is None else inputs
