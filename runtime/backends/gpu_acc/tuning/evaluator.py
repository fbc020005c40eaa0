"""Checks and times configurations of one product, on random operands that stay on the device."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .....errors import BackendError, ExecutionError
from ..arguments import Arguments
from ..commands import CommandList, Queues
from ..devices import Device
from ..launch import Launch
from ..memory import Allocation, DeviceMemory
from ..product import Product
from ..programs import Program, ProgramCache, type_macros
from ..tiles import Config
from ..views import HALF, Block, View

log = logging.getLogger(__name__)

_CACHE_FLOATS = 16 << 20
"""Writing this many floats evicts a GPU's last-level cache."""


@dataclass(frozen=True)
class OpenDevice:
    """A device with the context, memory and programs that running a kernel on it takes."""

    device: Device
    cl_context: Any
    memory: DeviceMemory
    programs: ProgramCache


class CandidateEvaluator:
    """Checks candidate configurations of one product against a reference, and times them.

    It owns random operands, and the result that a plain reference kernel computes from them.
    """

    def __init__(self, opened: OpenDevice, product: Product) -> None:
        self._opened, self._queues = opened, Queues(opened.cl_context)
        self._memory: dict[Block, Allocation] = {}
        _, inner, _, n = shape = product.out.shape
        a, b = _scratch_view(product.a), _scratch_view(product.b)
        dtype, bias = product.a.dtype, View.dense([inner * n])
        residual = product.residual and View.dense((1, *shape[1:]), dtype)
        out, self._expected = View.dense(shape, dtype), View.dense(shape)
        self._product = Product(a, b, out, product.window, bias, residual, tensor=product.tensor)
        self._wrong = View.dense([1], np.dtype(np.int32))
        # In a network the input has just been written, and the weights were last read long ago.
        # Evicting three times lets the host get ahead of the device.
        evict = [View.dense([_CACHE_FLOATS])] * 3 * (opened.device.kind != "cpu")
        self._refresh = [_random_fill(view, 0) for view in (*evict, a)]
        fills = [
            _random_fill(view, seed) for seed, view in enumerate((a, b, bias, residual)) if view
        ]
        arguments = a, b, bias, residual, self._expected, self._product.layout(out)
        b_layout = b.shape[2:], b.strides[2:]
        plain = Launch(_program(out), "plain_product", out.size // 4, (*arguments, *b_layout))
        self._command_list([*fills, plain, _random_fill(out, 4), *self._refresh]).run(self._queues)
        self._buffer(self._wrong.block)

    def is_correct(self, config: Config) -> bool:
        """Whether a configuration runs here, and writes every output with the expected value."""
        try:
            with self._launches(config) as launches:
                if not launches:
                    return False
                if self._matches_reference(launches, config):
                    return True
            log.warning("the configuration %r gave a wrong result, and is not used", str(config))
        except (BackendError, ExecutionError) as error:
            log.debug("the configuration %r cannot run here: %s", str(config), error)
        return False

    def time_ns(self, config: Config, repeats: int) -> int:
        """Return the median device time, from the first launch's start to the last's end."""
        with self._launches(config) as launches:
            # What products share stays in the cache.
            zeros = {block for x in launches for block in x.blocks if block.lasting}
            before = [*self._refresh, *(_random_fill(View.dense([0], block=x), -1) for x in zeros)]
            commands = self._command_list([*before, *launches])
            spans = [commands.run_timed(self._queues).resolve() for _ in range(repeats)]
        return max(1, int(np.median([end[-1] - start[len(before)] for start, end in spans])))

    @contextlib.contextmanager
    def _launches(self, config: Config) -> Iterator[list[Launch]]:
        """Yield a configuration's launches, and free any split-K partial sums afterwards."""
        kept = dict(self._memory)
        try:
            yield replace(self._product, zeros=Block(0, lasting=True)).launches(
                config, self._opened.device
            )
        finally:
            self._memory = kept

    def _matches_reference(self, launches: Sequence[Launch], config: Config) -> bool:
        """Run the launches, and compare their output with the reference on the device."""
        # Sums of k products of values below 1: about sqrt(k) / 3, with errors to match.
        spread = math.sqrt(self._product.b.shape[2]) + 4
        tolerance = spread * (
            3e-3 if config.tile.tensor or self._product.out.dtype == HALF else 1e-4
        )
        out, wrong = self._product.out, np.zeros(1, np.int32)
        arguments = out, self._expected, self._wrong, out.size, tolerance
        compare = Launch(_program(out), "compare", out.size // 4, arguments)
        # The first comparison only wipes the last candidate's result.
        commands = self._command_list([compare, None, *launches, compare, None])
        flag = self._buffer(self._wrong.block), 0, wrong.nbytes, wrong.ctypes.data
        commands.set_write(1, *flag)
        commands.set_read(len(launches) + 3, *flag)
        commands.run(self._queues)
        return not wrong[0]

    def _command_list(self, launches: Sequence[Launch | None]) -> CommandList:
        arguments = Arguments(launches)
        commands = CommandList(arguments, self._opened.programs)
        places = [(self._buffer(block), 0) for block in arguments.blocks]
        commands.bind(np.array(arguments.tape.registers, np.int64), np.array(places, np.int64))
        return commands

    def _buffer(self, block: Block) -> int:
        """Return the raw handle of a block's buffer, which is allocated on first use."""
        if block not in self._memory:
            self._memory[block] = self._opened.memory.allocate(block.nbytes, "tuning")
        return int(self._memory[block].buffer.int_ptr)


def _scratch_view(view: View) -> View:
    """Return a view with the same shape and strides, over a new block that just holds it."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    offset = -sum(reach for reach in reaches if reach < 0)
    return replace(
        view, block=Block(view.dtype.itemsize * (sum(map(abs, reaches)) + 1)), offset=offset
    )


def _random_fill(view: View, seed: int) -> Launch:
    """Return a launch that fills a view's whole block with pseudo-random values."""
    size = view.block.nbytes // view.dtype.itemsize
    whole = View.dense([size], view.dtype, view.block)
    return Launch(_program(view), "scramble", size // 4, (whole, size, seed))


def _program(view: View) -> Program:
    return Program.of("product", "trial", **type_macros(IN=view.dtype))
