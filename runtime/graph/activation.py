"""The activation functions that a backend may fuse into the layer before them."""

import math
from dataclasses import dataclass
from typing import Literal

from .layer import FUSED_DOMAIN, Layer
from .tensor import Tensors

Kind = Literal[
    "clip",  # min(max(x, alpha), beta): also ReLU, ReLU6 and, with infinite bounds, nothing
    "leaky_relu",  # x if x >= 0 else alpha * x
    "sigmoid",
    "tanh",
    "hard_sigmoid",  # clip(alpha * x + beta, 0, 1)
    "hard_swish",  # x * clip(alpha * x + beta, 0, 1)
    "silu",  # x * sigmoid(alpha * x)
    "gelu",
    "gelu_tanh",
]


@dataclass(frozen=True, slots=True)
class Activation:
    """An activation function with its parameters. The default is the identity."""

    kind: Kind = "clip"
    alpha: float = -math.inf
    beta: float = math.inf

    @staticmethod
    def after(layer: Layer) -> "Activation":
        """The activation that is fused into a layer; the identity if there is none."""
        found: Activation = layer.attributes.get("activation", _IDENTITY)
        return found

    @staticmethod
    def of(layer: Layer, tensors: Tensors) -> "Activation | None":
        """The activation that a layer itself computes; None if it is another kind of layer."""
        get = layer.attributes.get
        match layer.op:
            case "FusedActivation" if layer.domain == FUSED_DOMAIN:
                return Activation.after(layer)
            case _ if layer.domain:
                return None
            case "Relu":
                return Activation("clip", 0.0)
            case "Clip":
                low = _bound(layer, 1, tensors, -math.inf)
                high = _bound(layer, 2, tensors, math.inf)
                return None if low is None or high is None else Activation("clip", low, high)
            case "LeakyRelu":
                return Activation("leaky_relu", get("alpha", 0.01))
            case "Sigmoid":
                return Activation("sigmoid")
            case "Tanh":
                return Activation("tanh")
            case "HardSigmoid":
                return Activation("hard_sigmoid", get("alpha", 0.2), get("beta", 0.5))
            case "HardSwish":
                return Activation("hard_swish", 1 / 6, 0.5)
            case "Swish":
                return Activation("silu", get("alpha", 1.0))
            case "Gelu":
                return Activation("gelu_tanh" if get("approximate") == "tanh" else "gelu")
        return None


_IDENTITY = Activation()


def _bound(layer: Layer, slot: int, tensors: Tensors, absent: float) -> float | None:
    """One of Clip's bounds, or `absent` if it is left out; None unless it is a constant number."""
    if not layer.input(slot):
        return absent
    value = tensors[layer.inputs[slot]].value
    if value is None or value.size != 1 or value.dtype.kind not in "fiu":
        return None
    bound = float(value.item())
    return None if math.isnan(bound) else bound
