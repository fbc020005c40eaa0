"""The short way through a call of a plan that runs wholly on one device.

A small network keeps a GPU busy for a few hundred microseconds, of which the ordinary way's Python
would be a sixth.
"""

from typing import Any, Self

import numpy as np

from ...pipe.service.recording.call_recorder import CallRecorder
from ...pipe.service.recording.ring import WATCHED
from ..planning.sizes import InputShapes
from ..profiler_switches import CAPTURING, DEBUGGING, RECORDING
from .bound_sizes import BoundSizes
from .executor import Executor
from .shared_state import SharedState
from .signature import C_ALIGNED_FLAGS


class DeviceCall:
    """Runs the calls whose arrays need no conversion and whose rows are not timed."""

    def __init__(
        self, network: SharedState, executor: Executor, recorder: CallRecorder, sizes: BoundSizes
    ) -> None:
        (planned,), signature = executor.plan.stages, network.signature
        assert planned.backend is not None
        self._executor, self._recorder, self._sizes = executor, recorder, sizes
        self._run, self._owns = executor.last_runner.run, planned.backend.owns
        self._switches, self._output_names = network.profiler._switches, signature.output_names
        self._inputs = [(info.name, info.dtype) for info in signature.inputs]
        self._outputs = [(info.name, info.dtype) for info in signature.outputs]
        self._ring_counts = recorder.ring_counts
        self._takes = planned.takes
        self._gives = [self._output_names.index(name) for name in planned.segment.outputs]
        self._results = [planned.segment.outputs.index(name) for name in self._output_names]

    @classmethod
    def of(
        cls, network: SharedState, executor: Executor, recorder: CallRecorder, sizes: BoundSizes
    ) -> Self | None:
        """None unless one stage on a device takes tensors, and makes each output once."""
        stages, signature = executor.plan.stages, network.signature
        if (
            len(stages) > 1
            or not stages[0].stage.device
            or sorted(stages[0].segment.outputs) != sorted(signature.output_names)
            or any(info.dtype is None for info in (*signature.inputs, *signature.outputs))
        ):
            return None
        return cls(network, executor, recorder, sizes)

    def take_inputs(self, inputs: Any) -> tuple[list[Any], InputShapes] | None:
        """The inputs and their shapes; None if any needs a conversion or an error message."""
        if type(inputs) is not dict or len(inputs) != len(self._inputs):
            return None
        values, shapes = [], []
        for name, dtype in self._inputs:
            x: Any = inputs.get(name)
            if type(x) is np.ndarray:
                if x.flags.num & C_ALIGNED_FLAGS != C_ALIGNED_FLAGS:
                    return None
            elif not self._owns(x):
                return None
            if x.dtype != dtype:
                return None
            values.append(x)
            shapes.append(x.shape)
        return values, tuple(shapes)

    def run(self, values: list[Any], outputs: Any, entry_ns: int) -> list[Any] | None:
        """Give the outputs, or None to leave the call to the ordinary way.

        The caller holds the handle's lock, and has made the memory ready for these inputs.
        """
        switches, executor = self._switches, self._executor
        recording = switches[RECORDING]
        if switches[CAPTURING] or switches[DEBUGGING]:
            return None
        # The call before a timed one decides whether that reads its thread's processor time.
        if recording and (executor.untimed_ahead < 2 or self._ring_counts[WATCHED]):
            return None
        into = None
        if outputs is not None and (into := self._destinations(outputs)) is None:
            return None
        values = [values[slot] for slot in self._takes]
        if recording:
            executor.untimed_ahead -= 1
            results = self._recorder.record_untimed(entry_ns, self._run, values, into)
        else:
            self._recorder.count_only()
            results = self._run(values, into, False)
        return [results[slot] for slot in self._results]

    def _destinations(self, outputs: Any) -> list[Any] | None:
        """The caller's arrays in the stage's order. None unless all are right and on the device."""
        if type(outputs) is not dict:
            return None
        shapes, into, unknown = self._sizes.output_shapes(self._output_names), [], len(outputs)
        for position in self._gives:
            name, dtype = self._outputs[position]
            if (y := outputs.get(name)) is not None:
                if not self._owns(y) or y.dtype != dtype or y.shape != shapes[position]:
                    return None
                unknown -= 1
            into.append(y)
        return None if unknown else into
