"""Runs CpuAcc with every buffer against a page that may not be touched.

A kernel that strays by one byte then kills the process, and one that reads what nothing has
written gets NaN.
"""

import ctypes
import math
import mmap
import operator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from layertap.runtime.backends.cpu_acc import runner, stage
from layertap.runtime.graph.sizes import Size
from layertap.runtime.graph.sizes.symbols import Op

PAGE = mmap.PAGESIZE


def guarded(size, at_end, content=None):
    """`size` bytes that end, or else start, at a forbidden page."""
    inner = -(-size // PAGE) * PAGE
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * PAGE), np.uint8)
    for offset in (0, PAGE + inner):
        page = ctypes.c_void_p(whole.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(PAGE), 0) == 0
    start = PAGE + (inner - size if at_end else 0)
    block = whole[start : start + size]
    block[:] = 0xFF if content is None else np.frombuffer(content.tobytes(), np.uint8)
    return block


_FUNCTIONS = {Op.DIVIDE: operator.floordiv, Op.MINIMUM: min, Op.MAXIMUM: max}


def value_of(size, symbols, known=None):
    """A symbolic size for these values of its symbols, worked out without the tape."""
    known = {} if known is None else known

    def atom(index):
        if index not in known:
            op, *operands = size.symbols.atoms[index][:3]
            values = (value_of(x, symbols, known) for x in operands)
            known[index] = symbols[index] if op is Op.SYMBOL else _FUNCTIONS[op](*values)
        return known[index]

    if not isinstance(size, Size):
        return size
    return sum(factor * math.prod(map(atom, monomial)) for monomial, factor in size.terms)


def check_arena(stage, sizes, registers):
    """Buffers that are live together must lie apart, and all of them within the arena."""
    starts = np.array([registers[stage.register(stage.offsets[x])] for x in sizes])
    ends = np.add(starts, [*sizes.values()])
    first, last = np.array([(x.first_step, x.last_step) for x in sizes]).T
    assert starts.min() >= 0 and ends.max() <= registers[stage.working_register]
    meet = (first[:, None] <= last) & (starts[:, None] < ends) & (starts < ends)
    assert not np.triu(meet & meet.T, 1).any()


@contextmanager
def guard_pages(at_end):
    """For the weights, tables, working memory, inputs and outputs of what is loaded inside."""
    run, numbers = runner.CpuRunner.run, stage.SymbolicStage._numbers
    constants = {}

    def allocate_buffers(self):
        blocks = {buffer: guarded(buffer.size, at_end, buffer.array) for buffer in self.buffers}
        return {buffer: block.ctypes.data for buffer, block in blocks.items()}, blocks

    def with_guarded_constants(self, segment, program):
        for buffer in (x for x in self.buffers if x.array is not None):
            if buffer not in constants:
                buffer.array = constants[buffer] = moved(buffer.array)
        self.register, self.zero = segment.tape.register, segment.tape.register(0)
        return numbers(self, segment, program)

    def make_room(self, registers):
        """Give each buffer memory of its own, of its very size for these inputs."""
        sizes = {x: value_of(x.size, registers) for x in self._stage.offsets}
        check_arena(self._stage, sizes, registers)
        self._memory = {buffer: guarded(size, at_end) for buffer, size in sizes.items()}
        buffers = [x for _, x in self._stage.addresses if x.array is None]
        self._patches[self._stage.in_arena, 1] = [self._memory[x].ctypes.data for x in buffers]
        self._patches[self._stage.in_arena, 3] = self._stage.zero
        self._state[runner.sizes.CAPACITY] = 1 << 62

    def moved(array):
        return guarded(array.nbytes, at_end, array).view(array.dtype).reshape(array.shape)

    def run_guarded(self, inputs, into, timed):
        outputs = [moved(np.full(shape, 1, dtype)) for shape, dtype in self.output_types]
        copies = [moved(array) for array in inputs]
        results = run(self, copies, outputs, timed)
        assert all(a.tobytes() == b.tobytes() for a, b in zip(inputs, copies, strict=True))
        return [np.array(result) for result in results]

    with (
        patch.object(stage.CpuStage, "allocate_buffers", allocate_buffers),
        patch.object(stage.SymbolicStage, "_numbers", with_guarded_constants),
        patch.object(runner.SymbolicRunner, "_make_room", make_room),
        patch.object(runner.CpuRunner, "run", run_guarded),
        patch.object(runner.CpuRunner, "native_entry", lambda _: None),  # or repeats would escape
    ):
        yield
