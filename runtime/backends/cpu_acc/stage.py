"""A lowered segment as tables for the executor, and the runner that gives them addresses."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....errors import ExecutionError
from ...graph import Layer
from ..arena import plan_arena, rounded_up
from ..interface import BackendSettings, Runner, Segment, Stage, Stamps, Transfer
from ..interruptible import INTERRUPTED
from ..native_entry import IN_NS, UNTIMED, NativeEntry
from .batch_slicing import lower_layers
from .lowerings.strided import copy
from .processors import has_steady_cycle_counter
from .program import Program, Step
from .thread_pool import ThreadPool, load_executor
from .view import Buffer, View

_TUPLE_ITEMS = tuple.__basicsize__
_NO_STEP = Step(kernel=0, arguments=0, tasks=0, chunks=0)


class CpuStage(Stage):
    """A lowered segment: its tables of steps and arguments, and the layout of its arena.

    It keeps alive all the constants that its words point into.
    """

    def __init__(
        self, segment: Segment, program: Program, pool: ThreadPool, settings: BackendSettings
    ) -> None:
        self.pool, self.settings = pool, settings
        self.rows, ends = _lower_all(segment, program)
        self.steps = np.array([(*step, -1) for step in program.steps], np.int64).reshape(-1, 5)
        self.steps[list(ends), -1] = list(ends.values())
        self.is_parallel = any(step.chunks > 1 for step in program.steps)
        last_steps = list(ends)
        self.faults = {
            step: f"{self.rows[ends[last_steps[bisect_left(last_steps, step)]]]!r} failed: {reason}"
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
            self.scratch_bytes * program.config.threads, last_step=len(self.steps)
        )
        self.buffers = list(dict.fromkeys([self.scratch, *(x for _, x in self.addresses)]))
        self.offsets, self.working_bytes = plan_arena(x for x in self.buffers if x.array is None)

    def allocate_buffers(self) -> tuple[dict[Buffer, int], object]:
        """Allocate one runner's arena. Returns each buffer's address, and the memory to keep."""
        arena = self.settings.allocate(self.working_bytes)
        start = arena.ctypes.data
        bases = {x: x.array.ctypes.data for x in self.buffers if x.array is not None}
        return bases | {buffer: start + offset for buffer, offset in self.offsets.items()}, arena

    def create_runner(self, stamps: Stamps) -> Runner:
        return _Runner(self, stamps)


def _lower_all(segment: Segment, program: Program) -> tuple[list[Layer | Transfer], dict[int, int]]:
    """Lower every layer, and copy each output that cannot be written in place.

    The rows, and for each step that ends a row or a slice of one, that row's index.
    """
    rows: dict[Layer | Transfer, int] = {}
    ends: dict[int, int] = {}

    def end_row(row: Layer | Transfer) -> None:
        if not program.steps or len(program.steps) - 1 in ends:
            program.steps.append(_NO_STEP)
        ends[len(program.steps) - 1] = rows.setdefault(row, len(rows))

    for layer in lower_layers(program, segment):
        end_row(layer)
    for slot, name in enumerate(segment.outputs, len(segment.inputs)):
        view = program.view(name)
        if not _can_use_callers_array(view):
            source, view = view, View.dense(view.shape, view.dtype)
            copy(program, source, view)
            end_row(Transfer(name, inward=False))
        view.buffer.slot = slot
    return list(rows), ends


def _can_use_callers_array(view: View) -> bool:
    """Whether an output can be written straight into the caller's array."""
    buffer = view.buffer
    is_whole = view.is_dense() and buffer.size == view.size * view.dtype.itemsize
    return is_whole and buffer.array is None and buffer.slot is None


class _Runner(Runner):
    """Runs a stage, with an arena of its own and a copy of the tables that points into it."""

    def __init__(self, stage: CpuStage, stamps: Stamps) -> None:
        bases, memory = stage.allocate_buffers()
        words, steps, patches = stage.words.copy(), stage.steps.copy(), stage.patches.copy()
        start = words.ctypes.data
        words[stage.links] += start
        if stage.addresses:
            words[[i for i, _ in stage.addresses]] += [bases[x] for _, x in stage.addresses]
        steps[:, 1] = start + 8 * steps[:, 1]
        patches[:, 0] = start + 8 * patches[:, 0]
        tables = steps.ctypes.data, len(steps), patches.ctypes.data, len(patches)
        shared = stage.pool.address, bases[stage.scratch], stage.scratch_bytes
        plan = np.array(
            [*tables, stamps.ctypes.data, len(stage.rows), *shared, has_steady_cycle_counter(), 0],
            np.int64,
        )
        run = load_executor().run
        self._stage, self._plan, self._execute = stage, plan.ctypes.data, run.ctypes
        self._entry = NativeEntry(run.address, self._plan, has_steady_cycle_counter())
        self._stamps, self._kept = stamps, (memory, words, steps, patches, plan)

    def interrupt(self, stop: bool) -> None:
        self._kept[-1][load_executor().INTERRUPTED // 8] = stop

    def native_entry(self) -> NativeEntry | None:
        return self._entry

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
        failed = self._execute(self._plan, id(arrays) + _TUPLE_ITEMS, IN_NS if timed else UNTIMED)
        if failed >= 0:
            raise ExecutionError(stage.faults.get(failed, INTERRUPTED))
        return outputs
