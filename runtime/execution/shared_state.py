"""What all working-memory handles of one loaded network share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...pipe import ProfilingService
from ..planning.cache import PlanCache
from ..planning.description import NetworkDescriber
from ..planning.plan import PlannedStage
from ..profiler import Profiler
from .signature import Signature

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
