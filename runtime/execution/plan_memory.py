"""What one handle holds for each plan that it has run, within a limit on their memory."""

import threading
from collections import Counter
from functools import partial

from ...pipe.model import Fact, facts, now_ns
from ...pipe.service.recording.call_recorder import CallRecorder
from ...pipe.service.recording.records import Resolver
from ..planning.cache import CachedPlan, PlanKey
from ..planning.sequels import Sequel
from ..planning.sizes import InputShapes
from ..stopwatch import Stopwatch
from .bound_sizes import BoundSizes
from .control_flow.subgraph import Nesting
from .control_flow.times import nested_times
from .device_call import DeviceCall
from .executor import Executor
from .repeated_call import RepeatedCall
from .shared_state import SharedState

Locks = tuple[threading.Lock, threading.Lock]

_KEPT_BYTES = 256 << 20
"""The most working memory that a handle keeps for earlier input shapes and the current one."""
_PLANNING_PARTS = {"compiling": facts.COMPILING, "packing": facts.PACKING, "tuning": facts.TUNING}


class PlanMemory:
    """One handle's executor and recorder for one plan."""

    def __init__(
        self, network: SharedState, cached: CachedPlan, locks: Locks, nesting: Nesting
    ) -> None:
        self.cached, plan = cached, cached.plan
        self.sizes = BoundSizes(cached)
        self.recorder = network.service._call_recorder(
            cached.described, plan.row_groups, plan.sample_every > 1, self.sizes.described
        )
        self.executor = Executor(plan, self.recorder.stamps, nesting)
        self.debugger: tuple[InputShapes, Executor] | None = None
        parts = network, self.executor, self.recorder, self.sizes
        self.on_device = DeviceCall.of(*parts) if cached.is_whole and not cached.start else None
        self.bind_locks(network, locks)

    def bind_locks(self, network: SharedState, locks: Locks) -> None:
        """Make the native form of the call, which takes the handle's locks itself."""
        parts = network, self.executor, self.recorder, self.sizes, locks
        self.repeated = RepeatedCall.of(*parts) if self.cached.is_whole else None

    def bind(self, shapes: InputShapes) -> bool:
        """Get ready for these shapes, if this memory can run them."""
        return not self.cached.evicted and self.sizes.bind(shapes, self.executor)


class PlanMemories:
    """The memories of one handle."""

    def __init__(self, network: SharedState, locks: Locks) -> None:
        self._network, self._locks = network, locks
        self._memories: dict[PlanKey, PlanMemory] = {}
        self.nesting = Executor.new_nesting()
        self.planning: Counter[Fact] = Counter()
        """The time that went into new memories and their plans, for the caller to record."""

    def bind_locks(self, locks: Locks) -> None:
        self._locks = locks
        for memory in self._memories.values():
            memory.bind_locks(self._network, locks)

    def ready_for(self, shapes: InputShapes, start: Sequel | None = None) -> PlanMemory | None:
        """The memory that can run these shapes, if there is one, made ready for them."""
        if (memory := self._memories.get((start, shapes))) is not None and memory.bind(shapes):
            return memory
        for memory in reversed(self._memories.values()):
            if memory.cached.start is start and memory.sizes.sizes and memory.bind(shapes):
                return memory
        return None

    def add(self, shapes: InputShapes, start: Sequel | None, call_ns: int) -> PlanMemory:
        """Set up memory for new shapes, in a call that began at `call_ns`.

        Past the limit the least recently used go, but none that this call has used.
        """
        started_ns = now_ns()
        with Stopwatch() as watch:
            cached = self._network.plans.get(shapes, start)
            self._keep(_KEPT_BYTES - sum(cached.rooms), call_ns if cached.depth else now_ns())
            memory = self._memories[cached.key] = PlanMemory(
                self._network, cached, self._locks, self.nesting
            )
            memory.sizes.bind(shapes, memory.executor)
            parts_ns = dict(watch.read().parts_ns)
        self.planning.update({fact: parts_ns[part] for part, fact in _PLANNING_PARTS.items()})
        self.planning[facts.PLANNING] += now_ns() - started_ns
        return memory

    def nested_rows(self, recorder: CallRecorder, outer: Resolver | None) -> Resolver | None:
        """After a walk with control flow, have `recorder` take the rows inside too.

        `outer` gives the times of the others, if they were timed, and the result those of all.
        """
        nesting, started_ns = self.nesting, now_ns()
        nested = self._network.plans.with_nested_rows(recorder.plan)
        if recorder.extend_plan(nested.described) or nesting.planning_ns:
            spent_ns = now_ns() - started_ns + sum(nesting.planning_ns.values())
            self.planning[facts.PLANNING] += spent_ns
        parts = nesting.tallies.values(), nesting.planning_ns
        return outer and partial(nested_times, nested, outer, *parts)

    def _keep(self, room: int, since_ns: int) -> None:
        """Keep the latest memories that fit in `room` bytes, and all used since a time."""
        kept = {}
        for memory in sorted(self._memories.values(), key=lambda x: -x.cached.last_used):
            cached = memory.cached
            room -= sum(cached.rooms)
            if (room >= 0 or cached.last_used >= since_ns) and not cached.evicted:
                kept[cached.key] = memory
        self._memories = kept
