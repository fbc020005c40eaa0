"""The public interface for writing a backend."""

from ..graph import (
    Activation,
    Layer,
    PreCompiledDescriptor,
    PreCompiledLayer,
    Strategy,
    Tensor,
    Tensors,
)
from .interface import (
    INTERFACE_VERSION,
    Allocator,
    Backend,
    BackendContext,
    BackendSettings,
    Runner,
    Segment,
    Stage,
    Transfer,
    WorkloadFactory,
)
from .layerwise import LayerwiseFactory, Workload

__all__ = [
    "INTERFACE_VERSION",
    "Activation",
    "Allocator",
    "Backend",
    "BackendContext",
    "BackendSettings",
    "Layer",
    "LayerwiseFactory",
    "PreCompiledDescriptor",
    "PreCompiledLayer",
    "Runner",
    "Segment",
    "Stage",
    "Strategy",
    "Tensor",
    "Tensors",
    "Transfer",
    "Workload",
    "WorkloadFactory",
]
