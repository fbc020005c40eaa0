"""Checks and times configurations of one product, on random operands that stay on the device."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .....errors import BackendError, ExecutionError
from ....graph import Activation
from ..commands import CommandList, Queues
from ..launch import Launch
from ..memory import Allocation
from ..product import Product
from ..programs import Program
from ..tiles import Config
from ..views import Block, View

if TYPE_CHECKING:
    from ..context import ClBackendContext

log = logging.getLogger(__name__)

_TRIAL = Program.of("product", "trial")
_CACHE_FLOATS = 16 << 20
"""More than a GPU's last cache holds."""


class Trial:
    """The operands of one product, and the result that every candidate must give."""

    def __init__(self, context: "ClBackendContext", product: Product) -> None:
        self._context, self._queues = context, Queues(context.cl_context)
        self._memory: dict[Block, Allocation] = {}
        _, inner, _, n = shape = product.out.shape
        a, b = _stand_in(product.a), _stand_in(product.b)
        bias, residual = View.dense([inner * n]), product.residual and View.dense((1, *shape[1:]))
        out, self._expected = View.dense(shape), View.dense(shape)
        self._product = Product(a, b, out, product.window, bias, residual, Activation())
        self._wrong = View.dense([1], np.dtype(np.int32))
        # In a network the input has just been written, and the weights were last read long ago.
        evict = [View.dense([_CACHE_FLOATS])] * (context.device.kind != "cpu")
        self._refresh = [_scramble(view, 0) for view in (*evict, a)]
        fills = [_scramble(view, seed) for seed, view in enumerate((a, b, bias, residual)) if view]
        arguments = a, b, bias, residual, self._expected, self._product.layout(out)
        plain = Launch(_TRIAL, "plain_product", out.size // 4, arguments)
        self._bound([*fills, plain, _scramble(out, 4), *self._refresh]).run(self._queues)
        self._place(self._wrong.block)

    def is_right(self, config: Config) -> bool:
        """Whether a configuration runs here, and writes every output with the expected value."""
        try:
            with self._launches(config) as launches:
                if self._agrees(launches, config):
                    return True
            log.warning("the configuration %r gave a wrong result, and is not used", str(config))
        except (BackendError, ExecutionError) as error:
            log.debug("the configuration %r cannot run here: %s", str(config), error)
        return False

    def time_ns(self, config: Config, repeats: int) -> int:
        """The median time on the device, from the first launch's start to the last one's end."""
        with self._launches(config) as launches:
            commands = self._bound([*self._refresh, *launches])
            spans = [commands.run_timed(self._queues).resolve() for _ in range(repeats)]
        return max(1, int(np.median([end[-1] - start[len(self._refresh)] for start, end in spans])))

    @contextlib.contextmanager
    def _launches(self, config: Config) -> Iterator[list[Launch]]:
        """A split product's partial sums are freed afterwards."""
        kept = dict(self._memory)
        try:
            yield self._product.launches(config, self._context.device)
        finally:
            self._memory = kept

    def _agrees(self, launches: Sequence[Launch], config: Config) -> bool:
        # Sums of k products of values below 1: about sqrt(k) / 3, with errors to match.
        spread = math.sqrt(self._product.b.shape[2]) + 4
        tolerance = spread * (3e-3 if config.tile.tensor else 1e-4)
        out, wrong = self._product.out, np.zeros(1, np.int32)
        arguments = out, self._expected, self._wrong, out.size, tolerance
        compare = Launch(_TRIAL, "compare", out.size // 4, arguments)
        # The first comparison only wipes the last candidate's result.
        commands = self._bound([compare, None, *launches, compare, None])
        flag = self._place(self._wrong.block)[0].int_ptr, 0, wrong.nbytes, wrong.ctypes.data
        commands.set_write(1, *flag)
        commands.set_read(len(launches) + 3, *flag)
        commands.run(self._queues)
        return not wrong[0]

    def _bound(self, launches: Sequence[Launch | None]) -> CommandList:
        return CommandList(launches, self._context.programs, self._place)

    def _place(self, block: Block) -> tuple[Any, int]:
        if block not in self._memory:
            self._memory[block] = self._context.memory.allocate(block.nbytes, "tuning")
        return self._memory[block].buffer, 0


def _stand_in(view: View) -> View:
    """The same strides over a block that is just large enough."""
    reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    offset = -sum(reach for reach in reaches if reach < 0)
    return replace(view, block=Block(4 * (sum(map(abs, reaches)) + 1)), offset=offset)


def _scramble(view: View, seed: int) -> Launch:
    size = view.block.nbytes // 4
    return Launch(_TRIAL, "scramble", size // 4, (View.dense([size], block=view.block), size, seed))
