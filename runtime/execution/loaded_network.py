"""One loaded network: its plans, its imported buffers and its working memories."""

import weakref
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from ...errors import ModelError, NetworkError
from ...pipe import ProfilingService
from ...pipe.fork import restart_after_fork
from ...pipe.model import now_ns
from ..backends.cpu_acc import CpuAcc
from ..options import MemorySource, NetworkProperties
from ..passes import OptimizedNetwork
from ..passes.assignment import BackendPreference
from ..planning.cache import PlanCache
from ..planning.description import NetworkDescriber
from ..planning.likely_shapes import likely_sequel_shapes, likely_shapes, with_batch_of_one
from ..planning.plan import ExecutionPlan
from ..profiler import Profiler
from .cancellation import Cancellation
from .executor import Executor
from .imported_buffers import ImportedBuffers
from .repeated_call import load_native_code
from .shared_state import SharedState
from .signature import Signature
from .working_memory import WorkingMemHandle

Arrays = Mapping[Any, Any]
"""Inputs or outputs, keyed by name or by binding id."""


class LoadedNetwork:
    """A network that `Runtime.load_network` has made ready to run."""

    def __init__(
        self,
        network_id: int,
        optimized: OptimizedNetwork,
        properties: NetworkProperties,
        preference: BackendPreference,
        service: ProfilingService,
    ) -> None:
        self.id, self.properties = network_id, properties
        self.backends = tuple(backend.name for backend in preference.available)
        self.signature = Signature(optimized.graph, preference.available)
        self.describer = NetworkDescriber(
            optimized, properties.name or optimized.graph.name, service.new_guid
        )
        self.plans = PlanCache(
            network_id, optimized, preference, self.describer, service, properties.max_plans
        )
        self.profiler = Profiler(service, properties.profiling_enabled)
        self.imported_inputs = ImportedBuffers(self.signature.inputs, output=False)
        self.imported_outputs = ImportedBuffers(self.signature.outputs, output=True)
        self.shared = SharedState(
            network_id, service, self.signature, self.describer, self.plans, self.profiler
        )
        self._imports_inputs = properties.input_source is not MemorySource.UNDEFINED
        self._imports_outputs = properties.output_source is not MemorySource.UNDEFINED
        self._handles: weakref.WeakSet[WorkingMemHandle] = weakref.WeakSet()
        self._closed = False
        if any(isinstance(backend, CpuAcc) for backend in preference.available):
            load_native_code()
        self.default_handle = self.create_handle()
        restart_after_fork(self._reset_locks)

    def prepare_likely_plan(self) -> None:
        """Build the first plan at load time, for a batch of 1 and, if it can, for any length."""
        inputs, forms = self.signature.inputs, self.plans.choices.likely_forms()
        if (shapes := with_batch_of_one(inputs)) is None:
            guesses = likely_shapes(inputs, self.signature.outputs)
            # A decoder's flag is false for its prompt, and true once it has a cache.
            pair = zip if len(guesses) == len(forms) else product
            for shapes, form in pair(guesses, forms):
                self._prepare_sequels(self.plans.prepare_over_symbols(shapes, form))
            return
        is_certain = list(shapes) == [info.shape for info in inputs] and forms == [None]
        for form in forms:
            try:
                plan = self.plans.prepare(shapes, form).plan
                Executor.unrecorded(plan)  # working memory that cannot be had fails the load
                self._prepare_sequels(plan)
            except ModelError:
                if is_certain:  # otherwise the guess may be at fault, and not the model
                    raise

    def _prepare_sequels(self, plan: ExecutionPlan | None) -> None:
        while plan and plan.sequel and (shapes := likely_sequel_shapes(plan, plan.sequel)):
            plan = self.plans.prepare_over_symbols(shapes, plan.sequel)

    def create_handle(self) -> WorkingMemHandle:
        handle = WorkingMemHandle(self.shared)
        self._handles.add(handle)
        if self._closed:  # an unload may have missed the handle
            raise NetworkError(f"network {self.id} has been unloaded")
        return handle

    def run(
        self,
        handle: WorkingMemHandle,
        inputs: Arrays,
        outputs: Arrays | None = None,
        imported_inputs: Iterable[int] = (),
        imported_outputs: Iterable[int] = (),
        entry_ns: int = 0,
        cancellation: Cancellation | None = None,
    ) -> list[Any]:
        """Run one inference on a handle, and return the outputs in the network's order.

        `entry_ns` is when the call began, if that was earlier than now.
        """
        imports = imported_inputs or imported_outputs or self._imports_inputs
        plain = outputs is None and not imports
        if plain and cancellation is None and (results := handle._repeat(inputs)) is not None:
            return results
        entry_ns = entry_ns or now_ns()
        if (
            (latest := handle._latest) is not None
            and latest.on_device is not None
            and not (imports or cancellation or self._imports_outputs)
            and (results := handle._repeat_on_device(inputs, outputs, entry_ns)) is not None
        ):
            return results
        entry, signature = self.shared.enter(entry_ns), self.signature
        if plain and (ready := signature.fast_inputs(inputs)):
            return handle._run(*ready, None, entry, cancellation)
        given = signature.by_position(inputs, output=False)
        into = signature.by_position({} if outputs is None else outputs, output=True)
        if self._imports_inputs:
            given = self.imported_inputs.wrap(given, self.properties.input_source)
        if self._imports_outputs:
            into = self.imported_outputs.wrap(into, self.properties.output_source)
        self.imported_inputs.merge(imported_inputs, given)
        self.imported_outputs.merge(imported_outputs, into)
        return handle._run(*signature.convert_inputs(given), into, entry, cancellation)

    def refuse_from_callback(self) -> None:
        """Raise if called from a hook or debug callback, where an unload would deadlock."""
        for handle in list(self._handles):
            handle._refuse_from_callback()

    def close(self) -> None:
        """Wait for the inferences that are running or waiting, then free everything."""
        self._closed = True
        for handle in list(self._handles):
            handle._release()
        self.imported_inputs.clear(None)
        self.imported_outputs.clear(None)
        self.profiler._unloaded()
        self.plans.close()

    def _reset_locks(self) -> None:
        for handle in self._handles:
            handle._reset_locks()
