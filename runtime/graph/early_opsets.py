"""Rewrites the operators of opsets 1 to 6 as those of opset 7, which broadcasts as numpy does."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from .upgrade import Upgrade

FIRST_MODERN_OPSET = 7


def _align_second_input(x: Upgrade, axis: int) -> None:
    """Add axes at the end of the second input, so that it starts at `axis` of the first."""
    whole, part = x.first.rank, x.tensors[x.inputs[1]].rank
    if whole is None or part is None:
        raise ValueError(f"opset {x.layer.version} needs its inputs' ranks; convert it to opset 7")
    if part and (added := whole - axis % whole - part) > 0:
        x.adapt_input(1, "Unsqueeze", list(range(-added, 0)))


def _broadcast(x: Upgrade) -> None:
    axis = x.attributes.pop("axis", None)
    if x.attributes.pop("broadcast", 0) and axis is not None:
        _align_second_input(x, axis)


def _prelu(x: Upgrade) -> None:
    """A list of slopes had one for each channel, not for each place along the last axis."""
    if x.tensors[x.inputs[1]].rank in (1, None) and x.first.rank not in (0, 1):
        _align_second_input(x, 1)


def _cast(x: Upgrade) -> None:
    if isinstance(to := x.attributes.get("to"), str):
        x.attributes["to"] = TensorProto.DataType.Value(to.upper())


def _pad(x: Upgrade) -> None:
    if "paddings" in x.attributes:
        x.attributes["pads"] = x.attributes.pop("paddings")


def _selu(x: Upgrade) -> None:
    if x.layer.version < 6:
        x.attributes = {"alpha": 1.6732, "gamma": 1.0507} | x.attributes


def _upsample(x: Upgrade) -> None:
    if "height_scale" in x.attributes:
        sides = (x.attributes.pop(f"{side}_scale") for side in ("height", "width"))
        x.attributes["scales"] = [1, 1, *sides]


def _concat(x: Upgrade) -> None:
    x.attributes.setdefault("axis", 1)


_BROADCASTING = "Add And Div Equal Gemm Greater Less Mul Or Pow Sub Xor"

_CHANGES: dict[str, Callable[[Upgrade], None]] = {
    **dict.fromkeys(_BROADCASTING.split(), _broadcast),
    "Cast": _cast,
    "Concat": _concat,
    "Pad": _pad,
    "PRelu": _prelu,
    "Reshape": lambda x: x.to_input("shape", 1, np.int64),
    "Selu": _selu,
    "Upsample": _upsample,
}


def modernise(x: Upgrade) -> None:
    """Change a layer of an early opset. What is left of the old form is refused later, by name."""
    for name in ("consumed_inputs", "is_test", "output_sequence"):
        x.attributes.pop(name, None)
    if change := _CHANGES.get(x.op):
        change(x)
