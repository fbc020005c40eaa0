"""Working-memory handles: the private state in which one inference at a time runs."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from ...errors import NetworkError, one_line
from ...pipe.model import NOT_MEASURED, now_ns
from ...pipe.model.inferences import Failure
from ..planning.sizes import InputShapes
from ..profiler_switches import RECORDING
from .cancellation import Cancellation
from .executor import Executor
from .output_buffers import Walk, walk_into_outputs
from .plan_memory import PlanMemories, PlanMemory
from .route import Route, RouteRecorders
from .shared_state import Entry, SharedState

T = TypeVar("T")


def _decline(feed: object) -> None:
    return None


class WorkingMemHandle:
    """The working memory for one inference at a time.

    Handles of one network share its weights and run in parallel. Callers of one handle take turns.
    """

    def __init__(self, network: SharedState) -> None:
        self.network_id = network.network_id
        self._network: SharedState | None = network
        self._memories: PlanMemories | None = None
        self._routes: RouteRecorders = {}
        self._reset_locks()
        self._memories = PlanMemories(network, (self._turn, self._queue))

    def _reset_locks(self) -> None:
        self._turn, self._queue = threading.Lock(), threading.Lock()
        self._in_callback: int | None = None
        self._latest: PlanMemory | None = None
        self._repeat: Callable[[Any], list[Any] | None] = _decline
        """Runs a call like the latest one natively. For any other it gives None at once."""
        if self._memories is not None:
            self._memories.bind_locks((self._turn, self._queue))

    def _is_busy(self) -> bool:
        return self._turn.locked() or self._queue.locked()

    def _repeat_on_device(self, inputs: Any, outputs: Any, entry_ns: int) -> list[Any] | None:
        """Run a call the short way if a plan on a device can, with no waiting. Otherwise None."""
        if self._turn.locked() or self._queue.locked():
            return None
        with self._turn:
            network, memories, bound = self._network, self._memories, self._latest
            if network is None or memories is None or bound is None or bound.on_device is None:
                return None
            if (ready := bound.on_device.take_inputs(inputs)) is None:
                return None
            values, shapes = ready
            if shapes != bound.sizes.shapes and not bound.bind(shapes):
                bound.cached.last_used = entry_ns
                bound = memories.ready_for(shapes)
            if bound is None or bound.on_device is None:
                return None
            self._latest = bound
            if (results := bound.on_device.run(values, outputs, entry_ns)) is not None:
                for hook in network.after_enqueue:
                    self._run_callback(hook, self.network_id)
            return results

    def _run(
        self,
        values: list[Any],
        shapes: InputShapes,
        into: Mapping[int, Any] | None,
        entry: Entry,
        cancellation: Cancellation | None,
    ) -> list[Any]:
        """Wait for the handle, then run one inference.

        `into` is None where all inputs are on the host and all outputs are newly allocated.
        """
        if self._turn.locked() or self._queue.locked():
            asked_ns = now_ns()
            return self._in_turn(
                lambda: self._infer(values, shapes, into, entry, cancellation, now_ns() - asked_ns)
            )
        with self._turn:
            return self._infer(values, shapes, into, entry, cancellation, 0)

    def _in_turn(self, action: Callable[[], T]) -> T:
        """Run `action` with the handle locked, queueing behind earlier callers.

        One lock alone is unfair: a thread in a loop would take it again before a waiter wakes.
        """
        self._refuse_from_callback()
        with self._queue, self._turn:  # Ctrl-C could come between a bare `acquire` and its `try`
            return action()

    def _refuse_from_callback(self) -> None:
        if self._in_callback == threading.get_ident():
            raise NetworkError(
                "a hook or debug callback cannot run or unload the network that called it"
            )

    def _release(self) -> None:
        """Wait for the running inference, then let go of the network."""

        def release() -> None:
            self._network, self._memories, self._routes = None, None, {}
            self._latest, self._repeat = None, _decline

        self._in_turn(release)

    def _infer(
        self,
        values: list[Any],
        shapes: InputShapes,
        into: Mapping[int, Any] | None,
        entry: Entry,
        cancellation: Cancellation | None,
        wait_ns: int,
    ) -> list[Any]:
        """Run and record one inference. The caller holds the handle's lock."""
        if (network := self._network) is None or (memories := self._memories) is None:
            raise NetworkError(f"network {self.network_id} has been unloaded")
        ready_ns, (entry_ns, entry_cpu_ns) = now_ns(), entry
        choices = network.plans.choices
        form = choices.form_for(values) if choices.settings else None
        bound = memories.ready_for(shapes, form)
        memories.planning.clear()
        if (latest := self._latest) is not None:  # its repeats have left no such mark
            latest.cached.last_used = ready_ns - 1
        if bound is None:
            self._latest, self._repeat, latest = None, _decline, None
            network.signature.check_shapes(shapes)
            bound = memories.add(shapes, form, ready_ns)
        if form is not None and bound.repeated is not None:
            bound.repeated.expect_settings(values)
        bound.cached.last_used = ready_ns
        executor, recorder, profiler = bound.executor, bound.recorder, network.profiler
        route = executor.plan.sequel and Route(network, memories, bound, into, cancellation)
        walker = route or executor
        walk: Walk = walker.walk
        if debugging := network.debug_callback is not None:
            walk = self._debug_walk(network, bound, shapes, into or {}, values)
        elif route is None and into is not None:
            planned = bound.sizes.output_shapes(network.signature.output_names)
            walk = walk_into_outputs(network.signature, executor, planned, into, values, None)
        if cancellation is not None and (debugging or route is None):
            walk = cancellation.guard(executor, walk)

        captures = profiler._claim() if profiler._captures else ()
        if not (captures or profiler._switches[RECORDING]):
            recorder.count_only()
            memories.nesting.begin(False)
            results = walk(values, False)
            self._after_success(network, bound)
            return results
        timed = not debugging and (bool(captures) or executor.take_sample())
        memories.nesting.begin(timed)
        nests, resolve = False, None
        recorder.begin_call(entry_ns, entry_cpu_ns, ready_ns - entry_ns - wait_ns, wait_ns)
        try:
            try:
                try:
                    results = walk(values, timed)
                    nests = walker.has_control_flow
                    if timed:
                        resolve = walker.row_times() if nests else walker.device_times()
                finally:
                    recorder = route.recorder(self._routes) if route else recorder
                    if nests:
                        resolve = memories.nested_rows(recorder, resolve)
                    for fact, time_ns in memories.planning.items():
                        recorder.note(fact, time_ns)
            except BaseException as error:
                failure = Failure(type(error).__name__, one_line(error))
                recorder.end_call(timed, NOT_MEASURED, error_type=failure)
                raise
            try:
                self._after_success(network, bound)
            finally:
                network.note_work(entry, not executor.untimed_ahead)
                recorder.end_call(timed, walker.resume_ns if timed else NOT_MEASURED, resolve)
        finally:
            for capture in captures:
                capture._finished(recorder.start_ns)
        return results

    def _after_success(self, network: SharedState, bound: PlanMemory) -> None:
        """Call the backends' hooks, and offer the next call to this plan's short way."""
        for hook in network.after_enqueue:
            self._run_callback(hook, network.network_id)
        if (repeated := bound.repeated) is not None:
            repeated.notice_imports()
            self._latest, self._repeat = bound, repeated.function
        elif bound.on_device is not None:
            self._latest, self._repeat = bound, _decline

    def _debug_walk(
        self,
        network: SharedState,
        bound: PlanMemory,
        shapes: InputShapes,
        into: Mapping[int, Any],
        values: list[Any],
    ) -> Walk:
        if bound.debugger is None or bound.debugger[0] != shapes:
            bound.debugger = shapes, Executor.unrecorded(network.plans.for_debugging(shapes))
        debugger = bound.debugger[1]
        outputs = map(debugger.plan.tensors.__getitem__, network.signature.output_names)
        return walk_into_outputs(
            network.signature,
            debugger,
            [x.dims if x.is_static else None for x in outputs],
            into,
            values,
            partial(self._run_callback, network.call_debug_callback),
        )

    def _run_callback(self, callback: Callable[..., None], *arguments: Any) -> None:
        """Call a hook or debug callback, noting the thread so that re-entry can be refused."""
        self._in_callback = threading.get_ident()
        try:
            callback(*arguments)
        finally:
            self._in_callback = None
