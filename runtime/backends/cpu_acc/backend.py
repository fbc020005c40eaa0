"""The CpuAcc backend: checks its options, owns the thread pool, and compiles segments."""

from functools import cached_property

from ....errors import ConfigurationError
from ....pipe.cgroups import usable_cores
from ...graph import Layer, Tensors
from ..interface import Backend, BackendSettings, Segment, Stage, WorkloadFactory
from ..resizable import SymbolicSegment
from .jit import EXTENDED_SETS, host_instruction_set
from .jit.compiler import compiler_lock
from .lowerings import decline
from .program import CpuConfig, Program
from .stage import CpuStage, SymbolicStage
from .thread_pool import ThreadPool
from .weights import WeightCache

MAX_THREADS = 1024
_SWITCHES = {"winograd": True, "slice_batches": True, "fast_math": False, "split_products": False}


class CpuAcc(Backend):
    """The native CPU backend.

    Its options are `instruction_set` and the switches `winograd`, `slice_batches`, `fast_math` and
    `split_products`.
    """

    name = "CpuAcc"
    takes_fused_layers = _takes_symbols = True
    option_names = frozenset({"instruction_set", *_SWITCHES})

    def __init__(self, settings: BackendSettings | None = None) -> None:
        super().__init__(settings)
        options, threads = self.settings.options, self.settings.threads
        for switch in _SWITCHES:
            if not isinstance(options.get(switch, True), bool):
                raise ConfigurationError(f"CpuAcc's option {switch!r} must be True or False")
        if options.get("instruction_set", "portable") not in list(EXTENDED_SETS):
            known = ", ".join(EXTENDED_SETS)
            raise ConfigurationError(f"CpuAcc's option 'instruction_set' must be one of {known}")
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise ConfigurationError(f"CpuAcc takes 1 to {MAX_THREADS} threads, not {threads}")
        self._pool: ThreadPool | None = None

    @cached_property
    def config(self) -> CpuConfig:
        """The options, with the defaults for this machine filled in."""
        options = self.settings.options
        isa = EXTENDED_SETS.get(options.get("instruction_set", "")) or host_instruction_set()
        switches = {switch: options.get(switch, default) for switch, default in _SWITCHES.items()}
        return CpuConfig(isa, self.settings.threads or usable_cores(), **switches)

    def describe(self) -> str:
        threads = self.config.threads
        return f"{self.config.isa.name} kernels on {threads} thread{'s' * (threads > 1)}"

    def decline(self, layer: Layer, tensors: Tensors) -> str | None:
        return decline(layer, tensors)

    def create_workload_factory(self, network_id: int) -> WorkloadFactory:
        return _Factory(self)

    def pool(self) -> ThreadPool:
        """The thread pool that all of the runtime's networks share, made on first use."""
        with compiler_lock():
            self._pool = self._pool or ThreadPool(self.config.threads)
            return self._pool

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()


class _Factory(WorkloadFactory):
    """Compiles the segments of one network, whose plans share their packed weights."""

    def __init__(self, backend: CpuAcc) -> None:
        self._backend, self._weights = backend, WeightCache()

    @property
    def weight_bytes(self) -> int:
        return self._weights.nbytes

    def compile(self, segment: Segment) -> Stage:
        backend = self._backend
        program = Program(segment, backend.config, self._weights)
        kind = SymbolicStage if isinstance(segment, SymbolicSegment) else CpuStage
        return kind(segment, program, backend.pool(), backend.settings)

    def close(self) -> None:
        self._weights = WeightCache()
