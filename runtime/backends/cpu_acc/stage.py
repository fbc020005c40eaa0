"""A lowered segment as tables for the executor, and the runner that gives them addresses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....errors import BackendError, ExecutionError
from ...graph import Layer
from ..arena import plan_arena, rounded_up
from ..interface import BackendSettings, Runner, Segment, Stage, Stamps, Transfer
from .lowerings import lower
from .lowerings.strided import copy
from .pool import Pool, load_executor
from .processors import has_steady_cycle_counter
from .program import Program, Step
from .view import Buffer, View

_NO_STEP = Step(kernel=0, arguments=0, tasks=0, chunks=0)


class CpuStage(Stage):
    """It keeps alive all the constants that its words point into."""

    def __init__(
        self, segment: Segment, program: Program, pool: Pool, settings: BackendSettings
    ) -> None:
        self.pool, self.settings = pool, settings
        self.rows, ends = _lower_all(segment, program)
        self.steps = np.array([(*step, 0) for step in program.steps], np.int64).reshape(-1, 5)
        self.steps[ends, -1] = 1
        self.is_parallel = any(step.chunks > 1 for step in program.steps)
        self.faults = {
            step: f"{self.rows[np.searchsorted(ends, step)]!r} failed: {reason}"
            for step, reason in program.faults.items()
        }
        tensors = [segment.tensors[name] for name in (*segment.inputs, *segment.outputs)]
        self.array_bytes = [tensor.nbytes for tensor in tensors]
        self.output_types = [(x.dims, x.dtype) for x in tensors[len(segment.inputs) :]]

        self.words = np.array(program.words, np.int64)
        self.links = np.array(program.links, np.int64)
        patches = [
            (i, x.slot, program.words[i]) for i, x in program.addresses if x.slot is not None
        ]
        self.patches = np.array(patches, np.int64).reshape(-1, 3)
        self.addresses = [(i, buffer) for i, buffer in program.addresses if buffer.slot is None]
        self.scratch_bytes = rounded_up(program.scratch_bytes)
        self.scratch = Buffer(
            self.scratch_bytes * program.tuning.threads, last_step=len(self.steps)
        )
        self.buffers = list(dict.fromkeys([self.scratch, *(x for _, x in self.addresses)]))
        self.offsets, self.working_bytes = plan_arena(x for x in self.buffers if x.array is None)

    def place(self) -> tuple[dict[Buffer, int], object]:
        """The address of every buffer for one runner, and the memory that the runner must keep."""
        arena = self.settings.allocate(self.working_bytes)
        start = arena.ctypes.data
        bases = {x: x.array.ctypes.data for x in self.buffers if x.array is not None}
        return bases | {buffer: start + offset for buffer, offset in self.offsets.items()}, arena

    def create_runner(self, stamps: Stamps) -> Runner:
        return _Runner(self, stamps)


def _lower_all(segment: Segment, program: Program) -> tuple[list[Layer | Transfer], list[int]]:
    """The rows, and the last step of each."""
    rows: list[Layer | Transfer] = []
    ends: list[int] = []

    def end_row(row: Layer | Transfer) -> None:
        if len(program.steps) == (ends[-1] + 1 if ends else 0):
            program.steps.append(_NO_STEP)
        rows.append(row)
        ends.append(len(program.steps) - 1)

    for layer in segment.layers:
        try:
            lower(program, layer)
        except ValueError as error:
            raise BackendError(f"CpuAcc cannot prepare {layer!r}: {error}") from error
        end_row(layer)
    for slot, name in enumerate(segment.outputs, len(segment.inputs)):
        view = program.view(name)
        if not _can_be_the_callers(view):
            source, view = view, View.dense(view.shape, view.dtype)
            copy(program, source, view)
            end_row(Transfer(name, inward=False))
        view.buffer.slot = slot
    return rows, ends


def _can_be_the_callers(view: View) -> bool:
    buffer = view.buffer
    is_whole = view.is_dense() and buffer.size == view.size * view.dtype.itemsize
    return is_whole and buffer.array is None and buffer.slot is None


class _Runner(Runner):
    def __init__(self, stage: CpuStage, stamps: Stamps) -> None:
        bases, memory = stage.place()
        words, steps, patches = stage.words.copy(), stage.steps.copy(), stage.patches.copy()
        start = words.ctypes.data
        words[stage.links] += start
        if stage.addresses:
            words[[i for i, _ in stage.addresses]] += [bases[x] for _, x in stage.addresses]
        steps[:, 1] = start + 8 * steps[:, 1]
        patches[:, 0] = start + 8 * patches[:, 0]
        tables = steps.ctypes.data, len(steps), patches.ctypes.data, len(patches)
        shared = stamps.ctypes.data, stage.pool.address, bases[stage.scratch], stage.scratch_bytes
        plan = np.array([*tables, *shared, has_steady_cycle_counter()], np.int64)
        self._stage, self._plan, self._execute = stage, plan.ctypes.data, load_executor().run
        self._kept = memory, words, steps, patches, stamps, plan

    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        stage = self._stage
        outputs: list[NDArray[Any]] = []
        for slot, (shape, dtype) in enumerate(stage.output_types):
            given = into[slot] if into else None
            outputs.append(np.empty(shape, dtype) if given is None else given)
        arrays = (*map(np.ascontiguousarray, inputs), *outputs)
        # Kernels check nothing, and an input may come from a backend that is not ours.
        if [array.nbytes for array in arrays] != stage.array_bytes:
            raise ExecutionError("CpuAcc was given an array that is not of the planned size")
        if stage.is_parallel and not stage.pool.started:
            stage.pool.start()
        failed = self._execute(self._plan, id(arrays), 1 if timed else 0)
        if failed >= 0:
            raise ExecutionError(stage.faults[failed])
        return outputs
