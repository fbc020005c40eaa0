"""Compiles kernels with llvmlite, and keeps them loaded for the life of the process."""

import logging
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding

from ....fork_barrier import delaying_forks
from ....stopwatch import count_lookup, timed
from . import disk_cache
from .isa import InstructionSet, host_processor
from .kernel import Kernel

_log = logging.getLogger(__name__)
_addresses: dict[tuple[Any, ...], int] = {}
_announced: set[str] = set()
_lock = threading.RLock()


def address_of(kernel: Kernel, isa: InstructionSet, variant: Mapping[str, Any]) -> int:
    """The address of a variant's machine code, loaded from disk or compiled on first use."""
    key = (kernel, isa.name, *variant.items())
    if key not in _addresses:
        with timed("compiling"), compiler_lock():
            if key not in _addresses:
                _addresses[key] = _load(kernel, isa, variant)
    return _addresses[key]


@contextmanager
def compiler_lock() -> Iterator[None]:
    """Hold the lock that serialises the use of LLVM.

    A fork waits for it, so that no child inherits half a compile.
    """
    with delaying_forks(), _lock:
        yield


def show_progress(compiling: str | None) -> None:
    """Tell a user at a terminal why the first run is slow. None clears the line."""
    if compiling and compiling not in _announced:
        _announced.add(compiling)
        _log.info("compiling %s", compiling)
    if sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty():
        line = f"Compiling {compiling} (first use only)" if compiling else ""
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def optimised(text: str, machine: Any) -> Any:
    """Parse and optimise LLVM text for `machine`.

    LLVM's loop passes are off, as kernels unroll and vectorise for themselves.
    """
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def host_machine() -> Any:
    """LLVM's target machine for this processor."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    name, features = host_processor()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=name, features=features, opt=2, jit=True)


@cache
def _engine() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), host_machine())


def _load(kernel: Kernel, isa: InstructionSet, variant: Mapping[str, Any]) -> int:
    """Read a variant from the disk cache, or compile and cache it, and return its address."""
    facts = (kernel.body, isa, *variant.items(), *host_processor(), binding.llvm_version_info)
    symbol = f"{kernel.body.__name__}_{disk_cache.fingerprint(facts)}"
    code = disk_cache.read(symbol)
    count_lookup("cpu_kernels", symbol, hit=code is not None)
    if code is None:
        show_progress(f"the {kernel.body.__name__} kernel")
        try:
            machine = host_machine()
            code = machine.emit_object(optimised(kernel.emit(symbol, isa, variant), machine))
        finally:
            show_progress(None)
        disk_cache.write(symbol, code)
    _engine().add_object_file(binding.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return int(_engine().get_function_address(symbol))
