"""The options for creating a runtime and for loading a network."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ..pipe import ProfilingOptions
from ..pipe.arguments import check_count, check_kind
from .backends import Allocator, Backend

MAX_THREADS = 1024


class MemorySource(Enum):
    """Where a caller's buffer lives."""

    UNDEFINED = "undefined"
    """Anywhere: it is converted or copied if need be."""
    MALLOC = "malloc"
    """In this process: a numpy array, or an object with the buffer protocol or DLPack."""
    DMA_BUF = "dma_buf"
    """Behind a file descriptor that can be mapped: a dma-buf, a memfd, shared memory, a file."""


@dataclass(frozen=True, kw_only=True)
class CreationOptions:
    """The options of a whole runtime. Backend names are case-insensitive."""

    profiling: ProfilingOptions = field(default_factory=ProfilingOptions)
    threads: int | None = None
    """The threads of one inference. None means as many as the process may use."""
    backend_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    custom_allocators: Mapping[str, Allocator] = field(default_factory=dict)
    dynamic_backends: Sequence[type[Backend]] = ()
    """Backends to add, beside those that installed packages offer."""
    dynamic_backends_path: str | os.PathLike[str] | None = None
    """A folder of Python files with backends, which win over installed ones of the same name."""

    def __post_init__(self) -> None:
        check_kind("profiling", self.profiling, ProfilingOptions)
        check_kind("backend_options", self.backend_options, Mapping)
        check_kind("custom_allocators", self.custom_allocators, Mapping)
        for name, options in self.backend_options.items():
            check_kind(f"backend_options[{name!r}]", options, Mapping)
        if self.threads is not None:
            check_count("threads", self.threads, MAX_THREADS)


@dataclass(frozen=True, kw_only=True)
class NetworkProperties:
    """The options of one loaded network."""

    name: str | None = None
    """The network's name in telemetry. None means the graph's name."""
    async_enabled: bool = True
    """Whether working-memory handles may be made, to run inferences in parallel."""
    input_source: MemorySource = MemorySource.UNDEFINED
    """Unless UNDEFINED, each call's inputs are imported: one that needs a copy is refused."""
    output_source: MemorySource = MemorySource.UNDEFINED
    profiling_enabled: bool = True
    """Whether the network's profiler starts enabled."""
    max_plans: int = 64
    """How many plans are cached. The least recently used is evicted."""

    def __post_init__(self) -> None:
        check_kind("name", self.name or "", str)
        check_kind("input_source", self.input_source, MemorySource)
        check_kind("output_source", self.output_source, MemorySource)
        check_count("max_plans", self.max_plans)
