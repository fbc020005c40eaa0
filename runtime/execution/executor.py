"""Walks a plan's stages in one working memory, and records the inference."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...errors import BackendError, ExecutionError, InputError, LayertapError, one_line
from ...pipe.model import Column
from ...pipe.service import Recorder
from ..backends import Backend, Runner
from ..backends.interface import DeviceTimes, Stamps
from ..planning.plan import ExecutionPlan, PlannedStage

Observer = Callable[[PlannedStage, Sequence[Any]], None]


class Executor:
    """Runs one plan: it holds a runner for each stage, writing to the given timestamps."""

    def __init__(self, plan: ExecutionPlan, stamps: Stamps) -> None:
        self.plan = plan
        self._runners = [
            (planned, _runner(planned, stamps[1:][planned.rows])) for planned in plan.stages
        ]
        self._on_devices = [
            (planned.rows, x) for planned, x in self._runners if planned.stage.device
        ]
        self._sample_every = max(planned.stage.sample_every for planned in plan.stages)
        self._count = 0

    @classmethod
    def unrecorded(cls, plan: ExecutionPlan) -> "Executor":
        """An executor whose timestamps go to no recorder."""
        return cls(plan, np.zeros(plan.row_count + 1, np.int64))

    def walk(self, values: list[Any], timed: bool) -> list[Any]:
        """Run the stages on host inputs, and return newly allocated outputs."""
        for planned, runner in self._runners:
            values += runner.run([values[slot] for slot in planned.takes], None, timed)
            for slot in planned.frees:
                values[slot] = None
        return [values[slot] for slot in self.plan.outputs]

    def walk_general(
        self,
        into: Mapping[int, Any],
        owner: Callable[[Any], Backend | None],
        observe: Observer | None,
        values: list[Any],
        timed: bool,
    ) -> list[Any]:
        """Like `walk`, but with the caller's output arrays, device arrays and an observer."""
        by_slot = {self.plan.outputs[position]: array for position, array in into.items()}
        for planned, runner in self._runners:
            inputs = [values[slot] for slot in planned.takes]
            for i, value in enumerate(inputs):
                if (device := owner(value)) and device is not planned.backend:
                    inputs[i] = device.to_host(value)
            destinations = [by_slot.get(slot) for slot in planned.gives]
            for name, array in zip(planned.segment.outputs, destinations, strict=True):
                if array is not None and owner(array) not in (None, planned.backend):
                    raise InputError(f"output {name!r} is not made on the device of its array")
            values += runner.run(inputs, destinations, timed)
            if observe:
                observe(planned, values[planned.gives.start :])
            for slot in planned.frees:
                values[slot] = None
        return [values[slot] for slot in self.plan.outputs]

    def record(
        self,
        walk: Callable[[list[Any], bool], list[Any]],
        values: list[Any],
        recorder: Recorder,
        wait_ns: int,
        timed: bool | None,
    ) -> list[Any]:
        """Run `walk` and record the inference. If `timed` is None, the stages' sampling decides."""
        if timed is None:
            count, every = self._count, self._sample_every
            # Powers of two as well, at first, so that a short run has more than one sample.
            timed = not count % every or (count < every and count.bit_count() == 1)
            self._count = count + 1
        recorder.begin(wait_ns, timed)
        try:
            results = walk(values, timed)
        except BaseException as error:
            recorder.fail(type(error).__name__)
            raise
        if not timed:
            recorder.commit_untimed()
        elif self._on_devices:
            devices = [(rows, runner.take_device_times()) for rows, runner in self._on_devices]
            recorder.commit_later(partial(_row_times, recorder.stamps.copy(), devices))
        else:
            recorder.commit()
        return results


def _runner(planned: PlannedStage, stamps: Stamps) -> Runner:
    try:
        return planned.stage.create_runner(stamps)
    except LayertapError:
        raise
    except MemoryError as error:
        size = planned.stage.working_bytes
        raise ExecutionError(f"there is no room for {size:,} bytes of working memory") from error
    except Exception as error:
        name = planned.backend.name if planned.backend else "the runtime"
        raise BackendError(f"{name} could not set up its memory: {one_line(error)}") from error


def _row_times(
    stamps: Stamps, devices: list[tuple[slice, DeviceTimes | None]]
) -> tuple[Column, Column]:
    """Each row's start and end, from the host's timestamps or the device's where it has them."""
    starts, ends = np.array(stamps[:-1]), np.array(stamps[1:])
    for rows, times in devices:
        if times is not None:
            starts[rows], ends[rows] = times()
    return starts, ends
