"""Describes PyTorch's modules as rows: their names, operators, FLOPs and bytes."""

import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...pipe.model import Shape
from ...pipe.model.polynomial import Size
from ...pipe.model.structure import SymbolicShape
from ..recording.costs import OperatorCost

COMPILED_CHILD = "_orig_mod"
_CALLERS_SEARCHED = 6

_OPERATORS = {
    name: op
    for op, names in {
        "MatMul": "Linear",
        "Conv": "Conv1d Conv2d Conv3d",
        "ConvTranspose": "ConvTranspose1d ConvTranspose2d ConvTranspose3d",
        "Gather": "Embedding",
        "LayerNormalization": "LayerNorm GroupNorm RMSNorm",
        "BatchNormalization": "BatchNorm1d BatchNorm2d BatchNorm3d",
        "GlobalAveragePool": "AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d",
        "Softmax": "Softmax LogSoftmax",
        "Relu": "ELU GELU Hardsigmoid Hardswish Hardtanh LeakyReLU ReLU ReLU6 SiLU Sigmoid Tanh",
        "Identity": "Flatten Identity",
    }.items()
    for name in names.split()
}
_BY_FORWARD = {getattr(nn, name).forward: op for name, op in _OPERATORS.items()}
"""By the function that runs, so that a subclass counts only if it does the same work."""
_TRANSFORMERS_LINEAR = "transformers.pytorch_utils", "Conv1D"


@dataclass(frozen=True, slots=True)
class ModuleCost:
    """The `Cost` of a module that does what an ONNX operator does, with weights of its own."""

    op: str
    weight_shape: Shape | None
    item_bytes: int

    def __call__(
        self, inputs: Sequence[SymbolicShape], outputs: Sequence[SymbolicShape]
    ) -> tuple["Size | None", "Size | None"]:
        if not inputs:
            return None, None
        shapes = [*inputs, *filter(None, [self.weight_shape])]
        widths = (self.item_bytes,) * (len(shapes) + len(outputs))
        return OperatorCost(self.op, widths)(shapes, outputs)


@dataclass(frozen=True, slots=True)
class ModuleEntry:
    """What is known of a module before it runs. It does not keep the module alive."""

    reference: "weakref.ref[nn.Module]"
    path: str
    op: str
    onnx_op: str | None
    weight_shape: Shape | None
    is_compiled: bool
    """Whether it runs as one piece, in which no child can be timed."""

    def cost(self, dtype: torch.dtype | None) -> ModuleCost | None:
        if self.onnx_op is None or dtype is None:
            return None
        return ModuleCost(self.onnx_op, self.weight_shape, dtype.itemsize)


def entry_of(module: nn.Module, path: str) -> ModuleEntry:
    kind, original = type(module), original_of(module)
    is_compiled = original is not module or module._compiled_call_impl is not None
    op, onnx_op = class_name(original), _BY_FORWARD.get(getattr(kind, "forward", None))
    if (kind.__module__, kind.__name__) == _TRANSFORMERS_LINEAR:
        onnx_op = "MatMul"
    if is_compiled or isinstance(module, torch.jit.ScriptModule):
        op, onnx_op = f"{op} ({'compiled' if is_compiled else 'TorchScript'})", None
    weight = module._parameters.get("weight") if onnx_op else None
    if nn.parameter.is_lazy(weight):
        weight = onnx_op = None
    shape = None if weight is None else tuple(weight.shape)
    return ModuleEntry(weakref.ref(module), path, op, onnx_op, shape, is_compiled)


def entries_of(root: nn.Module) -> dict[int, ModuleEntry]:
    """An entry for a model and each module in it, by its `id`. The model's path is empty."""
    return {
        id(module): entry_of(module, path.replace(f"{COMPILED_CHILD}.", ""))
        for path, module in root.named_modules()
    }


def original_of(module: nn.Module) -> nn.Module:
    """The module that was given to `torch.compile`, if this is its result."""
    children: Any = module._modules
    return children.get(COMPILED_CHILD, module) if isinstance(children, dict) else module


def class_name(module: nn.Module) -> str:
    name = type(module).__name__
    is_script = isinstance(module, torch.jit.ScriptModule)
    return str(getattr(module, "original_name", name)) if is_script else name


def name_by_caller(module: nn.Module) -> str:
    """A model's name: its class, or its path in a module whose method has called it directly.

    So `generate()` has a `T5Model.encoder`, and `net.forward(x)` a `Net.conv1` and a `Net.conv2`.
    """
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    for _ in range(_CALLERS_SEARCHED):
        if frame is None:
            break
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if issubclass(type(owner), nn.Module) and owner is not module:
                for path, child in owner.named_modules():
                    if child is module:
                        return f"{class_name(owner)}.{path}"
        frame = frame.f_back
    return class_name(original_of(module))
