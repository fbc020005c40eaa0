"""The layers that read and assign TFLite's variables, which last between inferences."""

from collections.abc import Sequence

from .layer import Layer
from .tensor import Tensor, Tensors

DOMAIN = "tflite"
READ, ASSIGN = f"{DOMAIN}.ReadVariables", f"{DOMAIN}.AssignVariables"

CELL_CLIP = "__cell_clip"
"""The attribute with which an LSTM bounds its cell's state. ONNX lets such names pass."""


def reading_layer(name: str, initial: Sequence[str], outputs: Sequence[str]) -> Layer:
    """The layer that gives what the network last assigned, or at first the `initial` values."""
    return Layer(name, "ReadVariables", tuple(initial), tuple(outputs), {}, DOMAIN, 1, (name,))


def assignment_layer(name: str, values: Sequence[str], passed: str, output: str) -> Layer:
    """The layer that keeps `values` for the next inference, and copies `passed` to `output`."""
    return Layer(name, "AssignVariables", (passed, *values), (output,), {}, DOMAIN, 1, (name,))


def variable_outputs(layer: Layer, tensors: Tensors) -> dict[str, Tensor]:
    """Infer the outputs of either layer: each has the shape and type of the input in its slot."""
    pairs = zip(layer.outputs, layer.inputs, strict=layer.qualified_op == READ)
    return {name: Tensor(tensors[like].shape, tensors[like].dtype) for name, like in pairs}
