"""Walks a plan's stages in one working memory, and stamps the clock between them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from ...errors import BackendError, ExecutionError, InputError, LayertapError, one_line
from ...pipe.model import NOT_MEASURED, Column, now_ns
from ...pipe.service.recording.records import Layout, Resolver
from ..backends import Backend, Runner
from ..backends.interface import DeviceTimes, Stamps
from ..backends.interruptible import Interruptible
from ..backends.layerwise import LayerwiseRunner
from ..backends.native_entry import NativeEntry, NativeRunner
from ..backends.resizable import Registers, Resizable, SymbolicSegment
from ..graph.sizes import example
from ..planning.control_flow import ControlFlowStage
from ..planning.plan import ExecutionPlan, PlannedStage
from .control_flow.runner import ControlFlowRunner
from .control_flow.subgraph import Nesting

Observer = Callable[[PlannedStage, Sequence[Any]], None]


class Executor:
    """Runs one plan with a runner for each stage.

    `stamps` has, for each stage, its start and then the end of each of its rows. So neither the
    set-up of a native stage nor the wait for the GIL after it is in a row.
    """

    def __init__(self, plan: ExecutionPlan, stamps: Stamps, nesting: Nesting) -> None:
        self.plan = plan
        self.has_control_flow = any(isinstance(x.stage, ControlFlowStage) for x in plan.stages)
        self.resume_ns = NOT_MEASURED
        """The latest timed walk's time between its stages' last rows and Python's going on."""
        self.stamps, self._words = stamps, stamps.data
        self._runners: list[tuple[PlannedStage, Runner, int, int]] = []
        for index, planned in enumerate(plan.stages):
            first, last = planned.rows.start + index, planned.rows.stop + index
            runner = _runner(planned, stamps[first + 1 : last + 1], nesting)
            self._runners.append((planned, runner, first, last))
        self._on_devices = [(x.rows, runner) for x, runner, *_ in self._runners if x.stage.device]
        self._interruptible: list[Interruptible] = [
            x for _, x, *_ in self._runners if isinstance(x, Interruptible)
        ]
        self._native_starts = {
            first: x.start_ns for _, x, first, _ in self._runners if isinstance(x, NativeRunner)
        }
        self._sample_every, self._next_timed = plan.sample_every, 0
        self.untimed_ahead = 0
        """How many inferences the stages' sampling passes over before it has one's rows timed."""

    @classmethod
    def unrecorded(cls, plan: ExecutionPlan, nesting: Nesting | None = None) -> "Executor":
        """An executor whose timestamps go to no recorder."""
        return cls(
            plan,
            np.zeros(Layout((), plan.row_groups).stamp_count, np.int64),
            nesting or cls.new_nesting(),
        )

    @classmethod
    def new_nesting(cls) -> Nesting:
        """What the executors of one working memory need, to run control flow."""
        return Nesting(cls._of_subgraph)

    @classmethod
    def _of_subgraph(cls, plan: ExecutionPlan, nesting: Nesting) -> "Executor":
        executor = cls.unrecorded(plan, nesting)
        for _, runner, *_ in executor._runners:
            if isinstance(runner, LayerwiseRunner):
                runner.copies_sequences = False
        return executor

    def native_entry(self) -> NativeEntry | None:
        """The plan's first stage as one native function, if it is one."""
        runner = self._runners[0][1]
        return runner.native_entry() if isinstance(runner, NativeRunner) else None

    @property
    def last_runner(self) -> Runner:
        return self._runners[-1][1]

    def resize(self, registers: Registers) -> None:
        """Make the runners of a plan over symbols ready for new sizes."""
        for planned, runner, *_ in self._runners:
            try:
                if isinstance(planned.segment, SymbolicSegment):
                    cast(Resizable, runner).resize(registers)
            except MemoryError as error:
                size = registers[self.plan.working_registers][self.plan.stages.index(planned)]
                raise _no_room(size) from error

    def interrupt(self, stop: bool) -> None:
        """Have a walk fail at its next layer, or no longer. Any thread may call this."""
        for runner in self._interruptible:
            runner.interrupt(stop)

    def take_sample(self) -> bool:
        """Count an inference, and return whether its rows are to be timed."""
        if (every := self._sample_every) == 1:
            return True
        if self.untimed_ahead:
            self.untimed_ahead -= 1
            return False
        # Powers of two as well, at first, so that a short run has more than one sample.
        count = self._next_timed
        self._next_timed = min(2 * count or 1, every) if count < every else count + every
        self.untimed_ahead = self._next_timed - count - 1
        return True

    def walk(self, values: list[Any], timed: bool) -> list[Any]:
        """Run the stages on host inputs, and return newly allocated outputs."""
        for planned, runner, first, last in self._runners:
            if timed and first:
                self._words[first] = now_ns()
            values += runner.run([values[slot] for slot in planned.takes], None, timed)
            if timed:
                self._after_timed_stage(runner, first, last)
            for slot in planned.frees:
                values[slot] = None
        return [values[slot] for slot in self.plan.outputs]

    def walk_with_buffers(
        self,
        into: Mapping[int, Any],
        owner: Callable[[Any], Backend | None],
        observe: Observer | None,
        values: list[Any],
        timed: bool,
    ) -> list[Any]:
        """Like `walk`, but with the caller's output arrays, device arrays and an observer."""
        by_slot = {self.plan.outputs[position]: array for position, array in into.items()}
        for planned, runner, first, last in self._runners:
            if timed and first:
                self._words[first] = now_ns()
            inputs = [values[slot] for slot in planned.takes]
            for i, value in enumerate(inputs):
                if (device := owner(value)) and device is not planned.backend:
                    inputs[i] = device.to_host(value)
            destinations = [by_slot.get(slot) for slot in planned.gives]
            for name, array in zip(planned.segment.outputs, destinations, strict=True):
                if array is not None and owner(array) not in (None, planned.backend):
                    raise InputError(f"output {name!r} is not made on the device of its array")
            values += runner.run(inputs, destinations, timed)
            if timed:
                self._after_timed_stage(runner, first, last)
            if observe:
                observe(planned, values[planned.gives.start :])
            for slot in planned.frees:
                values[slot] = None
        return [values[slot] for slot in self.plan.outputs]

    def device_times(self) -> Resolver | None:
        """After a timed walk, what will give the rows' times; None if the stamps are all."""
        return self.row_times() if self._on_devices else None

    def row_times(self) -> Resolver:
        """After a timed walk, what will give the starts and ends of the plan's own rows."""
        devices = [(rows, runner.take_device_times()) for rows, runner in self._on_devices]
        return partial(_row_times, self.plan.row_groups, self.stamps.copy(), devices)

    def _after_timed_stage(self, runner: Runner, first: int, last: int) -> None:
        """Keep the time in Python before and after a native stage out of its rows."""
        if start_ns := self._native_starts.get(first):
            self._words[first] = start_ns()
        ended_ns = max(self._words[first], self._words[last])
        waited_ns = 0 if type(runner) is LayerwiseRunner else now_ns() - ended_ns  # it has the GIL
        self.resume_ns = waited_ns + self.resume_ns if first else waited_ns


def _runner(planned: PlannedStage, stamps: Stamps, nesting: Nesting) -> Runner:
    if isinstance(planned.stage, ControlFlowStage):
        return ControlFlowRunner(planned.stage, stamps, nesting)
    try:
        return planned.stage.create_runner(stamps)
    except LayertapError:
        raise
    except MemoryError as error:
        raise _no_room(example(planned.stage.working_bytes)) from error
    except Exception as error:
        name = planned.backend.name if planned.backend else "the runtime"
        raise BackendError(f"{name} could not set up its memory: {one_line(error)}") from error


def _no_room(size: int) -> ExecutionError:
    return ExecutionError(f"there is no room for {size:,} bytes of working memory")


def _row_times(
    row_groups: tuple[int, ...], stamps: Stamps, devices: list[tuple[slice, DeviceTimes | None]]
) -> tuple[Column, Column]:
    """Each row's start and end, from the host's timestamps or the device's where it has them."""
    firsts = Layout((), row_groups).row_starts()
    starts, ends = np.array(stamps[firsts]), np.array(stamps[1:][firsts])
    for rows, times in devices:
        if times is not None:
            starts[rows], ends[rows] = times()
    return starts, ends
