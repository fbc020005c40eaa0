"""onnxruntime's `SessionOptions` and `RunOptions`, and their enums."""

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from ...errors import ConfigurationError
from ..execution.cancellation import Cancellation
from ..graph import Graph
from .values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False, kw_only=True)
class SessionOptions:
    """The options that change what a program sees are obeyed. Those that only tune onnxruntime's
    own insides are kept, to be read back, and have no effect."""

    intra_op_num_threads: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    """Gets a copy of the model as it was given, so that a program can load it from there."""

    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes: dict[str, int] = field(default_factory=dict, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fix the size that the model's inputs call `dim_name`."""
        self._sizes[dim_name] = dim_value

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Use this value for the model's weight of that name."""
        self._initializers[name] = ort_value

    def register_custom_ops_library(self, library_name: str) -> None:
        raise ConfigurationError(
            f"layertap cannot load onnxruntime's custom operators from {library_name}: "
            "write a backend for them"
        )

    def _applied_to(self, graph: Graph) -> Graph:
        """The graph with the sizes and weights that were given here."""
        if not (self._sizes or self._initializers):
            return graph

        def fixed(size: Any) -> Any:
            return self._sizes.get(size, size)

        inputs = [replace(x, shape=x.shape and tuple(map(fixed, x.shape))) for x in graph.inputs]
        given = {n: np.array(x) for n, x in self._initializers.items() if n in graph.constants}
        return replace(graph, inputs=inputs, constants=graph.constants | given)


class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    def __init__(self) -> None:
        self.log_severity_level, self.log_verbosity_level, self.logid = -1, 0, ""
        self.only_execute_path_to_fetches = False
        self._cancellation = Cancellation()
        self._entries: dict[str, str] = {}

    @property
    def terminate(self) -> bool:
        return self._cancellation.requested

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._cancellation.request(bool(value))

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"there is no configuration entry {key!r}")  # as onnxruntime raises
    return entries[key]
