"""A network as data: layers in ONNX's vocabulary, the tensors between them, and their shapes."""

from .activation import Activation
from .graph import Graph
from .layer import FUSED_DOMAIN, OPSET, Layer, PreCompiledDescriptor, PreCompiledLayer, Strategy
from .tensor import Dim, Quantization, Shape, Tensor, TensorInfo, Tensors
from .window import Window

__all__ = [
    "FUSED_DOMAIN",
    "OPSET",
    "Activation",
    "Dim",
    "Graph",
    "Layer",
    "PreCompiledDescriptor",
    "PreCompiledLayer",
    "Quantization",
    "Shape",
    "Strategy",
    "Tensor",
    "TensorInfo",
    "Tensors",
    "Window",
]
