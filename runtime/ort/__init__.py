"""Stands in for the `onnxruntime` module: `from layertap.runtime import ort`."""

import logging
from pathlib import Path

from ... import __version__ as _layertap_version
from ..graph.metadata import ModelMetadata
from ..session_parts.io_binding import IOBinding
from ..session_parts.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from ..session_parts.providers import CPU, ON_A_GPU, ON_THE_CPU
from ..session_parts.values import OrtValue
from . import capi
from .session import InferenceSession, NodeArg

__version__ = "1.23.0"
"""The release of onnxruntime whose interface this follows, for programs that compare versions."""

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

_DRIVERS = {"CUDAExecutionProvider": "/dev/nvidiactl", "ROCMExecutionProvider": "/dev/kfd"}
_LEVELS = logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL


def get_available_providers() -> list[str]:
    """The CPU's provider, after that of a GPU whose driver is loaded.

    No device is opened, since a process that has opened one cannot use it after a fork.
    """
    return [*(name for name, device in _DRIVERS.items() if Path(device).exists()), CPU]


def get_all_providers() -> list[str]:
    """Every provider that a backend stands for."""
    return [*ON_A_GPU, *reversed(ON_THE_CPU)]


def get_device() -> str:
    """Say "GPU" if a GPU's provider is available, or else "CPU"."""
    return "CPU" if get_available_providers() == [CPU] else "GPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"layertap {_layertap_version}, in place of onnxruntime {__version__}"


def set_default_logger_severity(severity: int) -> None:
    """Set the level of the logger `layertap`: from 0 for everything to 4 for fatal errors only."""
    if severity not in range(len(_LEVELS)):
        raise RuntimeError(f"a severity is from 0 to 4, not {severity!r}")  # as onnxruntime raises
    logging.getLogger("layertap").setLevel(_LEVELS[severity])


def set_default_logger_verbosity(verbosity: int) -> None:
    """Do nothing: layertap's log has levels, but no verbosity within one."""


def disable_telemetry_events() -> None:
    """Do nothing: layertap reports no usage to anyone."""


def enable_telemetry_events() -> None:
    """Do nothing, likewise."""


def preload_dlls(*libraries: object, **options: object) -> None:
    """Do nothing: GpuAcc needs neither CUDA's libraries nor cuDNN."""
