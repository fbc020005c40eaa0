"""What an application decides when it makes a runtime, and when it loads a network."""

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
    """For a whole runtime. Backend names may be written in any case."""

    profiling: ProfilingOptions = field(default_factory=ProfilingOptions)
    threads: int | None = None
    """For one inference. None is as many as the process may use."""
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
    """For one loaded network."""

    name: str | None = None
    """In place of the graph's."""
    async_enabled: bool = True
    """Whether working-memory handles may be made, to run inferences in parallel."""
    input_source: MemorySource = MemorySource.UNDEFINED
    """Any other than UNDEFINED imports each call's inputs: what needs a copy is refused."""
    output_source: MemorySource = MemorySource.UNDEFINED
    profiling_enabled: bool = True
    """The first state of the network's profiler."""
    max_plans: int = 64
    """How many sets of input shapes stay prepared. The least recently used one makes way."""

    def __post_init__(self) -> None:
        check_kind("name", self.name or "", str)
        check_kind("input_source", self.input_source, MemorySource)
        check_kind("output_source", self.output_source, MemorySource)
        check_count("max_plans", self.max_plans)
