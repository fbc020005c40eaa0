"""Runs a lowered segment: gives its tables addresses and, over symbols, sizes."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ....errors import ExecutionError
from ..interface import Runner, Stamps
from ..interruptible import INTERRUPTED
from ..native_entry import IN_NS, UNTIMED, NativeEntry
from ..resizable import Registers, room_for
from . import plan_table
from .kernels import sizes

if TYPE_CHECKING:
    from .stage import CpuStage, SymbolicStage

_TUPLE_ITEMS = tuple.__basicsize__
_EXECUTOR = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class CpuRunner(Runner):
    """Runs a stage, with an arena of its own and a copy of the words that points into it."""

    def __init__(self, stage: "CpuStage", stamps: Stamps) -> None:
        self._stage, self._stamps, self._words = stage, stamps, stage.words.copy()
        start = self._words.ctypes.data
        self._words[stage.links] += start
        self._plan = self._words[stage.plan_at :]
        self._plan[[plan_table.STAMPS, plan_table.POOL]] = stamps.ctypes.data, stage.pool.address
        self._address, self._execute = self._plan.ctypes.data, _EXECUTOR(stage.executor_address)
        self._resize = 0, 0
        self._allocate()

    def _allocate(self) -> None:
        stage = self._stage
        self.output_types, self._array_bytes = stage.output_types, stage.array_bytes
        bases, self._memory = stage.allocate_buffers()
        self._words[[i for i, _ in stage.addresses]] += [bases[x] for _, x in stage.addresses]

    def interrupt(self, stop: bool) -> None:
        self._plan[plan_table.INTERRUPTED] = stop

    def native_entry(self) -> NativeEntry | None:
        stage = self._stage
        return NativeEntry(stage.executor_address, self._address, stage.counts_cycles, self._resize)

    def start_ns(self) -> int:
        return self._plan.item(plan_table.START_NS)

    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        stage = self._stage
        outputs: list[NDArray[Any]] = []
        for slot, (shape, dtype) in enumerate(self.output_types):
            given = into[slot] if into else None
            outputs.append(np.empty(shape, dtype) if given is None else given)
        arrays = (*map(np.ascontiguousarray, inputs), *outputs)
        # Kernels check nothing, and an input may come from a backend that is not ours.
        if [array.nbytes for array in arrays] != self._array_bytes:
            raise ExecutionError("CpuAcc was given an array that is not of the planned size")
        if stage.is_parallel and not stage.pool.started:
            stage.pool.start()
        timing = IN_NS if timed else UNTIMED
        failed = self._execute(self._address, id(arrays) + _TUPLE_ITEMS, timing)
        if failed >= 0:
            raise ExecutionError(stage.faults.get(failed, INTERRUPTED))
        return outputs


class SymbolicRunner(CpuRunner):
    """A runner whose arena grows, and whose words are patched, for each new set of sizes.

    Native code may resize it too, so all that depends on the sizes is read from the registers.
    """

    _stage: "SymbolicStage"

    def _allocate(self) -> None:
        stage, start = self._stage, self._words.ctypes.data
        self._patches, self._tables = stage.patches.copy(), 8 * stage.tables + start
        self._patches[:, 0] = 8 * self._patches[:, 0] + start
        self._state = state = np.zeros(sizes.TABLE_COUNT + 1, np.int64)
        state[[sizes.NEEDED, sizes.CAPACITY]] = stage.working_register, -1
        state[[sizes.PATCHES, sizes.PATCH_COUNT]] = self._patches.ctypes.data, len(self._patches)
        state[[sizes.TABLES, sizes.TABLE_COUNT]] = self._tables.ctypes.data, len(self._tables)
        self._state_address = state.ctypes.data
        self._resize = stage.resize_address, self._state_address

    def resize(self, registers: Registers) -> None:
        stage, self._registers = self._stage, registers
        self._state[sizes.REGISTERS] = registers.buffer_info()[0]
        self._make_room(registers)
        _resizer(stage.resize_address)(self._state_address)

    def _make_room(self, registers: Registers) -> None:
        """Replace an arena that is too small. What it holds is not needed."""
        stage = self._stage
        if (needed := registers[stage.working_register]) > self._state[sizes.CAPACITY]:
            self._state[sizes.CAPACITY], self._memory = -1, None
            self._memory = arena = stage.settings.allocate(room_for(needed))
            self._patches[stage.in_arena, 1] = arena.ctypes.data
            self._state[sizes.CAPACITY] = len(arena)

    def run(self, inputs: Sequence[Any], into: Sequence[Any] | None, timed: bool) -> Sequence[Any]:
        stage, registers = self._stage, self._registers
        self.output_types = [(registers[block], dtype) for block, dtype in stage.output_registers]
        self._array_bytes = registers[stage.byte_registers].tolist()
        return super().run(inputs, into, timed)


@cache
def _resizer(address: int) -> Any:
    """The routine as a function that keeps the GIL, which it would be slow to get back."""
    return ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)
