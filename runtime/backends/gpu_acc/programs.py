"""Assembles OpenCL programs from the `.cl` files, builds them and caches them."""

import functools
import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any, Self, get_args

import platformdirs

from ....errors import BackendError
from ...graph.activation import Kind
from ...stopwatch import count_lookup, timed
from .devices import GROUP_SIZE, Device
from .views import MAX_RANK

ACTIVATIONS: tuple[str, ...] = get_args(Kind)


@dataclass(frozen=True, slots=True)
class Program:
    """The names of `.cl` files, and the macros that they are compiled with.

    Shapes are arguments and never macros, so a few programs serve every network.
    """

    files: tuple[str, ...]
    macros: tuple[tuple[str, int | str], ...]

    @classmethod
    def of(cls, *files: str, **macros: int | str) -> Self:
        return cls(files, tuple(macros.items()))

    @property
    def source(self) -> str:
        macros = {"GROUP": GROUP_SIZE, "RANK": MAX_RANK, **enum_macros("ACTIVATION", ACTIVATIONS)}
        lines = [f"#define {name} {value}" for name, value in (*macros.items(), *self.macros)]
        lines += [f'#line 1 "{name}.cl"\n{_read(name)}' for name in ("prelude", *self.files)]
        return "\n".join(lines)


def enum_macros(prefix: str, names: Iterable[str]) -> dict[str, int]:
    """Return macros `PREFIX_NAME` that number `names`, so host and kernels share one enum."""
    return {f"{prefix}_{name.upper()}": number for number, name in enumerate(names)}


@functools.cache
def _read(name: str) -> str:
    return (resources.files(__package__) / "kernels" / f"{name}.cl").read_text("utf-8")


class ProgramCache:
    """The built programs of one context.

    On disk, NVIDIA's driver and PoCL cache by source themselves; pyopencl does it for the rest.
    """

    def __init__(self, cl_context: Any, device: Device, fast_math: bool) -> None:
        self._cl_context = cl_context
        # Not -cl-fast-relaxed-math: masks and open bounds are infinite.
        self._options = [
            "-cl-std=CL1.2",
            "-w",
            *["-cl-mad-enable", "-cl-denorms-are-zero"] * fast_math,
            *["-cl-fp32-correctly-rounded-divide-sqrt", "-DROUNDS_CORRECTLY"]
            * device.rounds_correctly,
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
        """Return the largest work-group size at which the device runs a kernel."""
        import pyopencl as cl

        if (program, name) not in self._largest_groups:
            kernel, (device,) = cl.Kernel(self.get(program), name), self._cl_context.devices
            size = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
            self._largest_groups[program, name] = size
        return self._largest_groups[program, name]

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
                return unbuilt.build(self._options, cache_dir=str(folder))
        except cl.Error as error:
            log = str(error).partition("\n\n")[2] or error  # after pyopencl's own preamble
            raise BackendError(
                f"GpuAcc could not build {program.files[-1]}.cl; the compiler's log:\n{log}"
            ) from None
