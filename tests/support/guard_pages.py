"""Runs CpuAcc with every buffer against a page that may not be touched.

A kernel that strays by one byte then kills the process, and one that reads what nothing has
written gets NaN.
"""

import ctypes
import mmap
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from layertap.runtime.backends.cpu_acc import stage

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


@contextmanager
def guard_pages(at_end):
    """For the weights, tables, working memory, inputs and outputs of what is loaded inside."""
    run = stage._Runner.run

    def allocate_buffers(self):
        blocks = {buffer: guarded(buffer.size, at_end, buffer.array) for buffer in self.buffers}
        return {buffer: block.ctypes.data for buffer, block in blocks.items()}, blocks

    def moved(array):
        return guarded(array.nbytes, at_end, array).view(array.dtype).reshape(array.shape)

    def run_guarded(self, inputs, into, timed):
        outputs = [moved(np.full(shape, 1, dtype)) for shape, dtype in self._stage.output_types]
        copies = [moved(array) for array in inputs]
        results = run(self, copies, outputs, timed)
        assert all(a.tobytes() == b.tobytes() for a, b in zip(inputs, copies, strict=True))
        return [np.array(result) for result in results]

    with (
        patch.object(stage.CpuStage, "allocate_buffers", allocate_buffers),
        patch.object(stage._Runner, "run", run_guarded),
        patch.object(stage._Runner, "native_entry", lambda self: None),  # or repeats would escape
    ):
        yield
