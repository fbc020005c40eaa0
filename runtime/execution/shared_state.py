"""What all working-memory handles of one loaded network share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import thread_time_ns
from typing import Any

import numpy as np

from ...pipe import ProfilingService
from ...pipe.model import NOT_MEASURED, now_ns
from ...pipe.service.recording.recorder import CPU_TIME_EVERY_NS
from ..planning.cache import PlanCache
from ..planning.description import NetworkDescriber
from ..planning.plan import PlannedStage
from ..profiler import Profiler
from ..profiler_switches import DEBUGGING, RECORDING
from .signature import Signature

Entry = tuple[int, int]
"""When a call was entered, and its thread's processor time then, or NOT_MEASURED."""

DebugCallback = Callable[[int, int, Any], None]
"""Takes a layer's GUID, an output slot, and that output as a read-only array."""


@dataclass(eq=False, slots=True)
class SharedState:
    """The parts of a loaded network that an inference needs, whichever handle runs it."""

    network_id: int
    service: ProfilingService
    signature: Signature
    describer: NetworkDescriber
    plans: PlanCache
    profiler: Profiler
    after_enqueue: Sequence[Callable[[int], None]] = ()
    debug_callback: DebugCallback | None = None
    _cpu_due: bool = True
    _cpu_due_in_ns: int = 0

    def enter(self, entry_ns: int) -> Entry:
        """Note the start of a call, which was at `entry_ns`."""
        if (self._cpu_due and self.profiler._switches[RECORDING]) or self.profiler._captures:
            return entry_ns, thread_time_ns()
        return entry_ns, NOT_MEASURED

    def note_work(self, entry: Entry, times_next: bool) -> None:
        """Decide, as a call ends, whether the next one reads its thread's processor time.

        It does after enough work to repay two system calls, unless sampling will pass over it.
        """
        if entry[1] >= 0:
            self._cpu_due_in_ns = CPU_TIME_EVERY_NS
        self._cpu_due_in_ns -= now_ns() - entry[0]
        self._cpu_due = times_next and self._cpu_due_in_ns <= 0

    def set_debug_callback(self, callback: DebugCallback | None) -> None:
        self.debug_callback = callback
        self.profiler._switches[DEBUGGING] = callback is not None

    def call_debug_callback(self, planned: PlannedStage, results: Sequence[Any]) -> None:
        """Pass the outputs of a one-layer stage to the debug callback."""
        if (callback := self.debug_callback) is None:
            return
        for layer in planned.segment.layers:
            for name, value in zip(planned.segment.outputs, results, strict=True):
                if device := self.signature.owner(value):
                    value = device.to_host(value)
                if isinstance(value, np.ndarray):
                    value = value.view()
                    value.flags.writeable = False
                callback(self.describer.layer(layer).guid, layer.outputs.index(name), value)
