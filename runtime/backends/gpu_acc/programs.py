"""Assembles OpenCL programs from the `.cl` files, builds them and caches them."""

import functools
import logging
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any, Self, get_args

import numpy as np
import platformdirs

from ....errors import BackendError
from ...graph.activation import Activation, Kind
from ...stopwatch import count_lookup, timed
from . import hopper
from .devices import Device
from .views import MAX_RANK

log = logging.getLogger(__name__)

ACTIVATIONS: tuple[str, ...] = get_args(Kind)

_C_TYPES = {
    "float32": "float",
    "float16": "ushort",
    "int32": "int",
    "int64": "long",
    "bool": "uchar",
}


@dataclass(frozen=True, slots=True)
class Program:
    """The names of `.cl` files, and the macros that they are compiled with.

    Shapes are arguments and never macros, so a few programs serve every network.
    """

    files: tuple[str, ...]
    macros: tuple[tuple[str, int | str], ...]
    hopper_local_bytes: int = 0
    """For a program that `hopper` must edit, the local memory that it really has."""

    @classmethod
    def of(cls, *files: str, **macros: int | str) -> Self:
        """Describe a program. Raises NumberNeeded if a macro is a symbolic size."""
        return cls(
            files, tuple((k, x if isinstance(x, str) else int(x)) for k, x in macros.items())
        )

    @property
    def source(self) -> str:
        macros = {"RANK": MAX_RANK, **enum_macros("ACTIVATION", ACTIVATIONS)}
        lines = [f"#define {name} {value}" for name, value in (*macros.items(), *self.macros)]
        files = "prelude", "warp", *self.files
        lines += [f'#line 1 "{name}.cl"\n{_read(name)}' for name in files]
        return "\n".join(lines)


def enum_macros(prefix: str, names: Iterable[str]) -> dict[str, int | str]:
    """Return macros `PREFIX_NAME` that number `names`, so host and kernels share one enum."""
    return {f"{prefix}_{name.upper()}": number for number, name in enumerate(names)}


def type_macros(**dtypes: np.dtype[Any]) -> dict[str, int | str]:
    """Return macros that name the C types in which tensors are stored."""
    return {name: _C_TYPES[dtype.name] for name, dtype in dtypes.items()}


def curved(activation: Activation) -> int:
    """Return the macro CURVED of prelude.cl. A program that only clips compiles faster."""
    return {"clip": 0, "gelu": 2}.get(activation.kind, 1)


@functools.cache
def _read(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cl").read_text("utf-8")


class ProgramCache:
    """The built programs of one context.

    On disk, NVIDIA's driver and PoCL cache by source themselves; pyopencl does it for the rest.
    """

    def __init__(self, cl_context: Any, device: Device, fast_math: bool) -> None:
        self._cl_context, self._device = cl_context, device
        # Not -cl-fast-relaxed-math: masks and open bounds are infinite.
        self._options = [
            "-cl-std=CL1.2",
            "-w",
            *["-cl-mad-enable", "-cl-denorms-are-zero"] * fast_math,
            *["-cl-fp32-correctly-rounded-divide-sqrt", "-DROUNDS_CORRECTLY"]
            * device.rounds_correctly,
            *["-DAMPERE"] * device.ampere,
        ]
        self._lock = threading.Lock()
        self._largest_groups: dict[tuple[Program, str], int] = {}
        self.built: dict[Program, Any] = {}
        self.launched: set[tuple[Program, str]] = set()
        """The kernels that have run. Drivers finish compiling a kernel at its first launch."""

    def get(self, program: Program) -> Any:
        with self._lock:
            count_lookup("gpu_programs", program, hit=program in self.built)
            if program not in self.built:
                self.built[program] = self._build(program)
            return self.built[program]

    def largest_group(self, program: Program, name: str) -> int:
        """Return the largest work-group size at which the device runs a kernel.

        That is 0 for an edited program that the driver refuses, as a later driver may.
        """
        if (program, name) not in self._largest_groups:
            try:
                built = self.get(program)
                # NVIDIA's driver reports 256 at most, even for a kernel compiled for more.
                edited = program.hopper_local_bytes and self._device.largest_group
                size = edited or self._query_largest_group(built, name)
            except BackendError as error:
                if not program.hopper_local_bytes:
                    raise
                log.warning("a slower kernel stands in for wgmma: %s", error)
                size = 0
            self._largest_groups[program, name] = min(size, self._device.largest_group)
        return self._largest_groups[program, name]

    def _query_largest_group(self, built: Any, name: str) -> int:
        import pyopencl as cl

        what = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return int(cl.Kernel(built, name).get_work_group_info(what, self._device.handle))

    def clear(self) -> None:
        with self._lock:
            self.built.clear()
            self.launched.clear()

    @timed("compiling")
    def _build(self, program: Program) -> Any:
        import pyopencl as cl

        folder = platformdirs.user_cache_path("layertap") / "opencl"
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                unbuilt = cl.Program(self._cl_context, program.source)
                built = unbuilt.build(self._options, cache_dir=str(folder))
                if not program.hopper_local_bytes:
                    return built
                ptx = hopper.retargeted(built.binaries[0], program.hopper_local_bytes)
                return cl.Program(self._cl_context, [self._device.handle], [ptx]).build()
        except (cl.Error, ValueError) as error:
            told = str(error).partition("\n\n")[2] or error  # after pyopencl's own preamble
            raise BackendError(
                f"GpuAcc could not build {program.files[-1]}.cl; the compiler's log:\n{told}"
            ) from None
