"""Working-memory handles: the private state in which one inference at a time runs."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ...errors import NetworkError
from ...pipe.model import now_ns
from ..planning.cache import CachedPlan
from ..planning.plan import PlannedStage
from ..planning.specialise import InputShapes
from .executor import Executor
from .shared_state import SharedState
from .signature import C_ALIGNED_FLAGS

T = TypeVar("T")

_KEPT_BYTES = 256 << 20
"""The most working memory that a handle keeps for earlier input shapes and the current one."""


class _PlanMemory:
    """One handle's executor and recorder for one plan."""

    def __init__(self, network: SharedState, cached: CachedPlan) -> None:
        self.cached = cached
        self.recorder = network.service.recorder(cached.described)
        self.executor = Executor(cached.plan, self.recorder.stamps)
        self.debugger: Executor | None = None


class WorkingMemHandle:
    """The working memory for one inference at a time.

    Handles of one network share its weights and run in parallel. Callers of one handle take turns.
    """

    def __init__(self, network: SharedState) -> None:
        self.network_id = network.network_id
        self._network: SharedState | None = network
        self._bound: dict[InputShapes, _PlanMemory] = {}
        self._reset_locks()

    def _reset_locks(self) -> None:
        self._turn, self._queue = threading.Lock(), threading.Lock()
        self._in_callback: int | None = None

    def _is_busy(self) -> bool:
        return self._turn.locked() or self._queue.locked()

    def _run(
        self, values: list[Any], shapes: InputShapes, into: Mapping[int, Any] | None
    ) -> list[Any]:
        """Wait for the handle, then run one inference.

        `into` is None where all inputs are on the host and all outputs are newly allocated.
        """
        if self._turn.locked() or self._queue.locked():
            asked_ns = now_ns()
            return self._in_turn(lambda: self._infer(values, shapes, into, now_ns() - asked_ns))
        with self._turn:
            return self._infer(values, shapes, into, 0)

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
            self._network, self._bound = None, {}

        self._in_turn(release)

    def _infer(
        self, values: list[Any], shapes: InputShapes, into: Mapping[int, Any] | None, wait_ns: int
    ) -> list[Any]:
        """Run and record one inference. The caller holds the handle's lock."""
        network = self._network
        if network is None:
            raise NetworkError(f"network {self.network_id} has been unloaded")
        bound = self._bound.get(shapes)
        if bound is None or bound.cached.evicted:
            bound = self._bind(network, shapes)
        bound.cached.last_used = now_ns()
        executor, profiler, timed = bound.executor, network.profiler, None
        walk: Callable[[list[Any], bool], list[Any]] = executor.walk
        if network.debug_callback is not None:
            walk, timed = self._debug_walk(network, bound, into or {}, values), False
        elif into is not None:
            walk = _walk_into_outputs(network, executor, into, values, None)

        if profiler._captures and (captures := profiler._claim()):
            try:
                results = executor.record(walk, values, bound.recorder, wait_ns, timed is None)
            finally:
                for capture in captures:
                    capture._finished(int(bound.recorder.stamps[0]))
        elif profiler._enabled:
            results = executor.record(walk, values, bound.recorder, wait_ns, timed)
        else:
            bound.recorder.count_only()
            results = walk(values, False)
        for hook in network.after_enqueue:
            self._run_callback(hook, network.network_id)
        return results

    def _bind(self, network: SharedState, shapes: InputShapes) -> _PlanMemory:
        """Set up working memory for new shapes, dropping the least recently used past the limit."""
        network.signature.check_shapes(shapes)
        cached, kept = network.plans.get(shapes), {}
        room = _KEPT_BYTES - cached.plan.working_bytes
        for other in sorted(self._bound.values(), key=lambda x: -x.cached.last_used):
            room -= other.cached.plan.working_bytes
            if room >= 0 and not other.cached.evicted:
                kept[other.cached.shapes] = other
        self._bound = kept
        kept[shapes] = _PlanMemory(network, cached)
        return kept[shapes]

    def _debug_walk(
        self, network: SharedState, bound: _PlanMemory, into: Mapping[int, Any], values: list[Any]
    ) -> Callable[[list[Any], bool], list[Any]]:
        if bound.debugger is None:
            bound.debugger = Executor.unrecorded(network.plans.for_debugging(bound.cached))
        return _walk_into_outputs(
            network,
            bound.debugger,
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


def _walk_into_outputs(
    network: SharedState,
    executor: Executor,
    into: Mapping[int, Any],
    inputs: list[Any],
    observe: Callable[[PlannedStage, Sequence[Any]], None] | None,
) -> Callable[[list[Any], bool], list[Any]]:
    """Make a walk that writes outputs to the caller's arrays, and accepts device arrays.

    An array that is strided, misaligned or aliased is filled by a copy afterwards.
    """
    signature = network.signature
    direct: dict[int, Any] = {}
    later: dict[int, Any] = {}
    on_host = [x for x in (*inputs, *into.values()) if isinstance(x, np.ndarray)]
    for position, array in into.items():
        planned = executor.plan.tensors[signature.output_names[position]]
        signature.check_destination(position, array, planned.dims if planned.is_static else None)
        needs_copy = isinstance(array, np.ndarray) and (
            array.flags.num & C_ALIGNED_FLAGS != C_ALIGNED_FLAGS
            or sum(np.may_share_memory(array, x) for x in on_host) > 1
        )
        (later if needs_copy else direct)[position] = array

    def walk(values: list[Any], timed: bool) -> list[Any]:
        results = executor.walk_general(direct, signature.owner, observe, values, timed)
        for position, array in later.items():
            signature.check_destination(position, array, results[position].shape)
            np.copyto(array, results[position])
            results[position] = array
        return results

    return walk
