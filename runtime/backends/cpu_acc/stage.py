"""A lowered segment as one table of words, which holds the executor's plan and all it points at."""

from bisect import bisect_left
from typing import Any

import numpy as np

from ...graph import Layer
from ...graph.sizes import Size, is_symbolic, same
from ..arena import plan_arena, rounded_up
from ..interface import BackendSettings, Runner, Segment, Stage, Stamps, Transfer
from ..resizable import SymbolicSegment
from .batch_slicing import lower_layers
from .executor import executor
from .kernels.sizes import resize
from .lowerings.strided import copy
from .processors import has_steady_cycle_counter
from .program import Program, Step
from .runner import CpuRunner, SymbolicRunner
from .thread_pool import ThreadPool
from .view import Buffer, View

_NO_STEP = Step(kernel=0, arguments=0, tasks=0, chunks=0)


class CpuStage(Stage):
    """A lowered segment: its words, and the layout of its arena.

    It keeps alive all the constants that its words point into.
    """

    def __init__(
        self, segment: Segment, program: Program, pool: ThreadPool, settings: BackendSettings
    ) -> None:
        self.pool, self.settings = pool, settings
        self.rows, ends = _lower_all(segment, program)
        self.is_parallel = any(is_symbolic([x.chunks]) or x.chunks > 1 for x in program.steps)
        self.kernels = [step.kernel for step in program.steps]
        last_steps = list(ends)
        self.faults = {
            step: f"{self.rows[ends[last_steps[bisect_left(last_steps, step)]]]!r} failed: {reason}"
            for step, reason in program.faults.items()
        }
        tensors = [segment.tensors[name] for name in (*segment.inputs, *segment.outputs)]
        self.array_bytes = [tensor.nbytes for tensor in tensors]
        self.output_types: list[tuple[Any, Any]] = [
            (x.dims, x.dtype) for x in tensors[len(segment.inputs) :]
        ]
        self.tables = np.array([program.write(x) for x in program.tables.symbolic], np.int64)
        self.plan_at = _write_plan(program, ends, len(self.rows))
        self.counts_cycles = has_steady_cycle_counter()
        self.executor_address = program.address(
            executor, counts_cycles=self.counts_cycles, data_offset=object.__basicsize__
        )
        self.links = np.array(program.links, np.int64)
        self.addresses = [(i, buffer) for i, buffer in program.addresses if buffer.slot is None]
        self.buffers = list(dict.fromkeys(x for _, x in self.addresses))
        self.offsets, self.working_bytes = plan_arena(x for x in self.buffers if x.array is None)
        self.words = np.array(self._numbers(segment, program), np.int64)

    def _numbers(self, segment: Segment, program: Program) -> list[int]:
        """The words as each runner starts with them."""
        return program.words

    def allocate_buffers(self) -> tuple[dict[Buffer, int], object]:
        """Allocate one runner's arena. Returns each buffer's address, and the memory to keep."""
        arena = self.settings.allocate(self.working_bytes)
        start = arena.ctypes.data
        bases = {x: x.array.ctypes.data for x in self.buffers if x.array is not None}
        return bases | {buffer: start + offset for buffer, offset in self.offsets.items()}, arena

    def create_runner(self, stamps: Stamps) -> Runner:
        return CpuRunner(self, stamps)


class SymbolicStage(CpuStage):
    """A stage over symbols. The words that depend on sizes, or on the arena, are patches."""

    def _numbers(self, segment: Segment, program: Program) -> list[int]:
        assert isinstance(segment, SymbolicSegment)
        tape = segment.tape
        words: list[Any] = list(program.words)
        register = tape.register
        zero, patches = register(0), []
        constants = {x: x.array.ctypes.data for x in self.buffers if x.array is not None}
        for index, buffer in self.addresses:
            if buffer.array is None:
                patches.append((index, 0, register(words[index]), register(self.offsets[buffer])))
                words[index] = 0
        self.in_arena = slice(len(patches))
        bases = {i: constants[buffer] for i, buffer in self.addresses if buffer.array is not None}
        for index, word in enumerate(words):
            if type(word) is Size:
                patches.append((index, bases.pop(index, 0), register(word), zero))
                words[index] = 0
        for index, base in bases.items():
            words[index] += base
        self.patches = np.array(patches, np.int64).reshape(-1, 4)
        """As `kernels.sizes.resize` reads them, but with a word's index for its address."""
        self.working_register = register(self.working_bytes)
        self.byte_registers = tape.block(self.array_bytes)
        self.output_registers = [(tape.block(shape), dtype) for shape, dtype in self.output_types]
        self.resize_address = program.address(resize)
        return words

    def create_runner(self, stamps: Stamps) -> Runner:
        return SymbolicRunner(self, stamps)


def _write_plan(program: Program, ends: dict[int, int], row_count: int) -> int:
    """Append the steps, the patches and the plan, as `plan_table` lays them out. Give its index."""
    words, links = program.words, program.links
    steps_at = len(words)
    for index, (kernel, arguments, tasks, chunks) in enumerate(program.steps):
        links.append(len(words) + 1)
        words += kernel, 8 * arguments, tasks, chunks, ends.get(index, -1)
    patches_at = len(words)
    for index, buffer in program.addresses:
        if buffer.slot is not None:
            links.append(len(words))
            words += 8 * index, buffer.slot, words[index]
            words[index] = 0
    each = rounded_up(program.scratch_bytes)
    scratch = View.dense((each * program.config.threads,), np.dtype(np.uint8))
    scratch.buffer.first_step = 0
    tables = 8 * steps_at, len(program.steps), 8 * patches_at, (len(words) - patches_at) // 3
    plan_at = program.write([*tables, None, row_count, None, scratch, each, 0, 0])
    links += plan_at, plan_at + 2
    return plan_at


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
    program.share_overwritten_buffers()
    return list(rows), ends


def _can_use_callers_array(view: View) -> bool:
    """Whether an output can be written straight into the caller's array."""
    buffer = view.buffer
    is_free = buffer.array is None and buffer.slot is None
    return is_free and view.is_dense() and same(buffer.size, view.size * view.dtype.itemsize)
