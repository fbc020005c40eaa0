"""A working-memory handle: all that one inference at a time needs to itself."""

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
from .signature import READY

T = TypeVar("T")

_KEPT_BYTES = 256 << 20
"""A handle keeps the working memory of earlier input shapes, up to so much in all."""


class _PlanMemory:
    """A plan's share of one handle."""

    def __init__(self, network: SharedState, prepared: CachedPlan) -> None:
        self.prepared = prepared
        self.recorder = network.service.recorder(prepared.described)
        self.executor = Executor(prepared.plan, self.recorder.stamps)
        self.debugger: Executor | None = None


class WorkingMemHandle:
    """Handles of one network share its weights, and run in parallel. Callers of one take turns."""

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
        """One inference. `into` is None where all inputs are on the host, and outputs are new."""
        if self._turn.locked() or self._queue.locked():
            asked_ns = now_ns()
            return self._in_turn(lambda: self._infer(values, shapes, into, now_ns() - asked_ns))
        with self._turn:
            return self._infer(values, shapes, into, 0)

    def _in_turn(self, action: Callable[[], T]) -> T:
        """A lock alone is unfair: a thread in a loop would take it again before a waiter wakes."""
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
        network = self._network
        if network is None:
            raise NetworkError(f"network {self.network_id} has been unloaded")
        bound = self._bound.get(shapes)
        if bound is None or bound.prepared.evicted:
            bound = self._bind(network, shapes)
        bound.prepared.last_used = now_ns()
        executor, profiler, timed = bound.executor, network.profiler, None
        walk: Callable[[list[Any], bool], list[Any]] = executor.walk
        if network.debug_callback is not None:
            walk, timed = self._debug_walk(network, bound, into or {}, values), False
        elif into is not None:
            walk = _careful_walk(network, executor, into, values, None)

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
            self._call_out(hook, network.network_id)
        return results

    def _bind(self, network: SharedState, shapes: InputShapes) -> _PlanMemory:
        network.signature.check_shapes(shapes)
        prepared, kept = network.plans.get(shapes), {}
        room = _KEPT_BYTES - prepared.plan.working_bytes
        for other in sorted(self._bound.values(), key=lambda x: -x.prepared.last_used):
            room -= other.prepared.plan.working_bytes
            if room >= 0 and not other.prepared.evicted:
                kept[other.prepared.shapes] = other
        self._bound = kept
        kept[shapes] = _PlanMemory(network, prepared)
        return kept[shapes]

    def _debug_walk(
        self, network: SharedState, bound: _PlanMemory, into: Mapping[int, Any], values: list[Any]
    ) -> Callable[[list[Any], bool], list[Any]]:
        if bound.debugger is None:
            bound.debugger = Executor.unrecorded(network.plans.for_debugging(bound.prepared))
        return _careful_walk(
            network, bound.debugger, into, values, partial(self._call_out, network.show)
        )

    def _call_out(self, callback: Callable[..., None], *arguments: Any) -> None:
        """To other people's code, while this thread has the turn."""
        self._in_callback = threading.get_ident()
        try:
            callback(*arguments)
        finally:
            self._in_callback = None


def _careful_walk(
    network: SharedState,
    executor: Executor,
    into: Mapping[int, Any],
    inputs: list[Any],
    observe: Callable[[PlannedStage, Sequence[Any]], None] | None,
) -> Callable[[list[Any], bool], list[Any]]:
    """A walk into the caller's arrays. One that a kernel cannot write to is filled afterwards."""
    signature = network.signature
    direct: dict[int, Any] = {}
    later: dict[int, Any] = {}
    on_host = [x for x in (*inputs, *into.values()) if isinstance(x, np.ndarray)]
    for position, array in into.items():
        planned = executor.plan.tensors[signature.output_names[position]]
        signature.check_destination(position, array, planned.dims if planned.is_static else None)
        awkward = isinstance(array, np.ndarray) and (
            array.flags.num & READY != READY
            or sum(np.may_share_memory(array, x) for x in on_host) > 1
        )
        (later if awkward else direct)[position] = array

    def walk(values: list[Any], timed: bool) -> list[Any]:
        results = executor.walk_general(direct, signature.owner, observe, values, timed)
        for position, array in later.items():
            signature.check_destination(position, array, results[position].shape)
            np.copyto(array, results[position])
            results[position] = array
        return results

    return walk
