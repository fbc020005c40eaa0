"""Load a network, run it, and know what each layer cost."""

from . import ort
from .device_spec import DeviceSpec
from .execution.working_memory import WorkingMemHandle
from .graph import Graph, Quantization, TensorInfo
from .importers import load_model
from .options import CreationOptions, MemorySource, NetworkProperties
from .passes import OptimizedNetwork, optimize
from .profiler import Capture, Profiler
from .runtime import Runtime
from .session import InferenceSession

__all__ = [
    "Capture",
    "CreationOptions",
    "DeviceSpec",
    "Graph",
    "InferenceSession",
    "MemorySource",
    "NetworkProperties",
    "OptimizedNetwork",
    "Profiler",
    "Quantization",
    "Runtime",
    "TensorInfo",
    "WorkingMemHandle",
    "load_model",
    "optimize",
    "ort",
]
