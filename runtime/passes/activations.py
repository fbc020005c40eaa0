"""Recognises the activations that exporters spell out in arithmetic."""

import math

import numpy as np

from ..graph import Activation
from .editor import Editor
from .patterns import Match, Pattern, matches, product

_ROOT_2, _GAIN, _CUBIC = math.sqrt(2), math.sqrt(2 / math.pi), 0.044715

_ERF: Pattern = ("Erf", [("Div", "x", _ROOT_2), ("Mul", "x", 1 / _ROOT_2)])
_CUBE: Pattern = [("Pow", "x", 3.0), ("Mul", "x", ("Mul", "x", "x"))]
_TANH: Pattern = (
    "Tanh",
    [
        ("Mul", _GAIN, ("Add", "x", ("Mul", _CUBIC, _CUBE))),
        product(_GAIN, "x", ("Add", 1.0, product(_CUBIC, "x", "x"))),
    ],
)
_RAMP: Pattern = ("Clip", ("Add", "x", 3.0), 0.0, 6.0)

_SPELLINGS: list[tuple[str, Activation, Pattern]] = [
    ("Gelu", Activation("gelu"), product("x", 0.5, ("Add", _ERF, 1.0))),
    ("Gelu", Activation("gelu_tanh"), product("x", 0.5, ("Add", _TANH, 1.0))),
    ("Swish", Activation("silu", 1.0), ("Mul", "x", ("Sigmoid", "x"))),
    ("Swish", Activation("silu", 1.702), ("Mul", "x", ("Sigmoid", ("Mul", "x", 1.702)))),
    ("HardSwish", Activation("hard_swish", 1 / 6, 0.5), ("Mul", "x", ("HardSigmoid", "x"))),
    (
        "HardSwish",
        Activation("hard_swish", 1 / 6, 0.5),
        [
            ("Div", ("Mul", "x", _RAMP), 6.0),
            ("Mul", "x", ("Div", _RAMP, 6.0)),
            product("x", _RAMP, 1 / 6),
        ],
    ),
]


def recognise_activations(editor: Editor) -> None:
    """Replace each decomposed Gelu, Swish and HardSwish with a FusedActivation."""
    for last in editor.layers("Div", "Mul"):
        result = last.outputs[0]
        if editor.tensors[result].dtype != np.float32:
            continue
        for shown_op, activation, pattern in _SPELLINGS:
            if match := next(matches(editor, result, pattern), None):
                editor.fuse(
                    match.layers,
                    "FusedActivation",
                    [match.tensors["x"]],
                    [result],
                    {"activation": _with_gate(activation, match, editor)},
                    main=editor.in_order(match.layers)[0],
                    shown_op=last.source_op or shown_op,
                )
                break


def _with_gate(activation: Activation, match: Match, editor: Editor) -> Activation:
    """The activation with the slope and offset of the matched HardSigmoid, if there is one."""
    for layer in match.layers_of("HardSigmoid"):
        if gate := Activation.of(layer, editor.tensors):
            return Activation("hard_swish", gate.alpha, gate.beta)
    return activation
